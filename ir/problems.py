"""What a schedule is asked to compute, and what it answers with."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Protocol, TypeAlias

from numpy.typing import NDArray

from .symbolic import Extent, Shape, Symbol
from .te import Scalar, TensorRef

# Two products of a uint8 and a weight of up to this size fit in an int16.
NARROW_WEIGHT = 64
# A word of 4-bit codes lies in one block.
MIN_BLOCK = 8
# The dtypes in which a float32 convolution may keep its filters.
NARROW_FILTERS = ("float16", "int8")
# With fewer channels than this, finding the pixels of each tap takes as long as the arithmetic.
MIN_CHANNELS_IN_PLACE = 16


@dataclass(frozen=True)
class Window:
    """The geometry of a convolution or a pool, with one entry for each spatial axis."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    after: Shape

    @property
    def spans(self) -> tuple[int, ...]:
        return tuple((k - 1) * d + 1 for k, d in zip(self.size, self.dilations, strict=True))

    def output_shape(self, image: Shape) -> Shape:
        geometry = zip(image, self.before, self.after, self.spans, self.strides, strict=True)
        return tuple((n + lo + hi - span) // step + 1 for n, lo, hi, span, step in geometry)


POINTWISE = Window((1, 1), (1, 1), (1, 1), (0, 0), (0, 0))


@dataclass(frozen=True)
class Matmul:
    """`a [..., M, K]` times `b [..., K, N]`. The leading axes broadcast.

    With `zero`, `a` is uint8 with that scalar zero point, `b` is int8 and the result int32.
    `is_narrow` says that no element of `b` is beyond `NARROW_WEIGHT` either way.
    """

    result: TensorRef
    a: TensorRef
    b: TensorRef
    zero: TensorRef | None = None
    is_narrow: bool = False


@dataclass(frozen=True)
class WeightFormat:
    """How a matrix `[N, K]` is stored; see `compiler/ops/narrow.py`."""

    shape: tuple[int, int]
    bits: int  # 4 or 8 for integer codes, and 16 or 32 for floats
    block: int = 0  # how many codes along K share a scale; a multiple of `MIN_BLOCK`
    codebook: tuple[float, ...] = ()  # what each 4-bit code stands for, if not an integer
    allows_integer_activations: bool = False  # rounded with a scale for each 32, or fewer

    @property
    def codes_per_word(self) -> int:
        return 32 // self.bits if self.bits <= 8 else 1

    @property
    def midpoint(self) -> int:
        return 1 << self.bits - 1


@dataclass(frozen=True, kw_only=True)
class NarrowMatmul(Matmul):
    """`b` is decoded from `stored`, so a schedule for any matmul also computes this one."""

    stored: tuple[TensorRef, ...]
    format: WeightFormat


@dataclass(frozen=True)
class Convolution:
    """`x [N, ..., C]` with `weight [O, ..., C / groups]`. The rest is as in `Matmul`."""

    result: TensorRef
    x: TensorRef
    weight: TensorRef
    zero: TensorRef | None = None
    _: KW_ONLY
    window: Window
    groups: int
    is_narrow: bool = False


@dataclass(frozen=True)
class Pool:
    """The largest element of each window of `x [N, ..., C]`, or their sum."""

    result: TensorRef
    x: TensorRef
    window: Window
    is_sum: bool = False


@dataclass(frozen=True)
class Attention:
    """`softmax(scores) @ value`. The scores depend on `products = query @ key` one by one."""

    result: TensorRef
    query: TensorRef
    key: TensorRef
    value: TensorRef
    products: TensorRef
    scores: TensorRef
    zero_nans: bool  # whether a row of weights that are NaN counts as zeros
    sinks: TensorRef | None = None  # for each row, a score that only takes its share of the weight


@dataclass(frozen=True)
class CacheAppend:
    """Writes `key` and `value` into the two tiled caches; see `compiler/ops/caches.py`."""

    result: TensorRef
    key: TensorRef
    value: TensorRef
    starts: TensorRef | None
    past: Extent
    length: Extent


@dataclass(frozen=True)
class DecoderAttention:
    """As `Attention` over tiled caches, where a query sees the keys from `first` up to `end`."""

    result: TensorRef
    query: TensorRef
    keys: TensorRef
    values: TensorRef
    first: TensorRef
    end: TensorRef
    _: KW_ONLY
    products: TensorRef
    scores: TensorRef
    sinks: TensorRef | None
    group: int  # how many consecutive query heads share a key head
    zero_nans: bool


class Unit(Protocol):
    """One unit of one sequence at one step, in a recurrence's arrays. `y` is the result."""

    def get(self, name: str, gate: int = 0) -> Scalar: ...
    def set(self, name: str, gate: int, value: Scalar) -> None: ...
    def let(self, value: Scalar) -> Scalar: ...


@dataclass(frozen=True)
class Pass:
    """Applies `rule` to each unit. With more `gates`, units run on into the gates that follow.

    A `product` comes first. It names a state, a weight, and the sums that the two make.
    """

    rule: Callable[[Unit], None]
    gates: int = 1
    product: tuple[str, str, str] | None = None


@dataclass(frozen=True)
class Recurrence:
    """The steps of a recurrent layer: `result` is `[T, B, D * H]`, then come the last two states.

    `gates [T, B, D * G * H]` is the inputs' part of each gate. The `operands` are those gates, the
    first `hidden` and `cell` states `[D, B, H]` and a `weight [D, H, ...]`, and perhaps a
    `late_weight`, `vectors [D, ...]` and `running [T, B]`. There are one or two directions.
    """

    result: TensorRef
    gates: TensorRef
    operands: Mapping[str, TensorRef]
    backwards: tuple[bool, ...]  # by direction
    name: str
    passes: tuple[Pass, ...]  # of one step


def unit_index(
    name: str, time: Any, direction: Any, row: Any, column: Any, width: Any
) -> tuple[Any, ...]:
    """Return the indices into a recurrence's array, of which each direction has `width` columns."""
    if name in ("gates", "y"):
        return time, row, direction * width + column
    others = {"running": (time, row), "vectors": (direction, column)}
    return others.get(name, (direction, row, column))


Problem: TypeAlias = (
    Matmul | Convolution | Pool | Attention | CacheAppend | DecoderAttention | Recurrence
)


def is_empty(problem: Problem) -> bool:
    return any(isinstance(x, TensorRef) and 0 in x.shape for x in vars(problem).values())


@dataclass(frozen=True)
class Region:
    """Where a tensor starts in the larger dense one that it is stored in."""

    whole: Shape
    start: Shape


@dataclass(frozen=True)
class ScheduleOptions:
    """The part of `CompileOptions` that schedules must follow, and that keys a kernel."""

    winograd: bool = True
    precision: str = "float32"  # "float16" lets tensor cores round the operands of products
    smallest: bool = False  # whether weights must be stored no larger than they are


@dataclass(frozen=True)
class Computation:
    """A fused group as tensor expressions.

    If there is a `problem`, the one output depends on its result element by element, and `place`
    says which element of the output each element of the result ends up in. Each of `feeders`
    leads in the same way to the input of the next, and the last to the problem's.
    """

    inputs: tuple[TensorRef, ...]
    outputs: tuple[TensorRef, ...]
    constants: frozenset[TensorRef]  # the inputs that can be packed at compile time
    symbols: tuple[Symbol, ...]  # in the order of the kernel's `extents` argument
    options: ScheduleOptions
    regions: Mapping[TensorRef, Region]  # of the inputs and outputs that are not dense
    problem: Problem | None = None
    feeders: tuple[Convolution, ...] = ()
    place: Callable[[Shape], Shape] = lambda indices: indices


class Packing(Protocol):
    """Rearranges a constant at compile time. It must be plain data, as it is cached."""

    def __call__(self, weight: NDArray[Any], /) -> NDArray[Any]: ...


@dataclass(frozen=True)
class Grid:
    """How a kernel is launched on a GPU: a line of `Launch.tasks` blocks, each a line of threads.

    The kernel takes a pointer to each buffer that it reads, then to each that it writes, and then
    each symbol that it uses, as an int64. Its shared memory is static.
    """

    threads: int
    reads: tuple[int, ...]  # positions among the plan's buffers
    writes: tuple[int, ...]  # it may read these too
    symbols: tuple[Symbol, ...]


@dataclass(frozen=True)
class Launch:
    """How to run one kernel. `cycles` is a rough cost of all its tasks together."""

    schedule: str
    tasks: Extent
    cycles: Extent
    scratch_bytes: Extent
    flops: Extent = 0
    grid: Grid | None = None  # None on a CPU
    uses_amx: bool = False


@dataclass(frozen=True)
class Temporary:
    dtype: str
    shape: Shape
    fill: int | None = None  # if given, it is read-only and holds this throughout


@dataclass(frozen=True)
class Plan:
    """Kernels to run in order. Each takes the inputs, the outputs and then the temporaries."""

    launches: tuple[Launch, ...]
    packings: Mapping[int, Packing] = field(default_factory=dict)  # by input
    temporaries: tuple[Temporary, ...] = ()
