"""Primitives that read shapes, make tensors from them, or arrange data in new ones."""

from __future__ import annotations

from collections.abc import Sequence

from .....ir.graph import Tensor, constant
from .....ir.operator import from_known, normalize_axes, normalize_axis, number
from .....ir.symbolic import Shape
from .....runtime.errors import Error
from ....ops import arranging, movement
from ....ops import elementwise as e
from ....ops.broadcasting import stretch, stretched_shapes
from ....ops.convolution import channels_first, channels_last
from ....ops.guards import assertion
from ....ops.requirements import as_scalar, non_negative, require_rank
from ...common.indices import counts, extents, integer, integers
from ...common.operands import exactly, known_number
from ...common.ranges import arithmetic_range
from ..model import Operation
from ..registry import chosen, converter
from ..schema import DTYPES, NCHW, NHWC
from .elementwise import alike

_LAYOUT_CHANGES = ((0, 2, 3, 1), (0, 3, 1, 2))
_PAD_MODES: tuple[movement.PadMode, ...] = ("constant", "reflect", "symmetric")


@converter("Shape")
def shape_of(x: Tensor) -> Tensor:
    return arranging.shape_as_int32(x)


@converter("Rank")
def rank(x: Tensor) -> Tensor:
    return from_known([x.rank], "int32")


@converter("Size")
def size(x: Tensor) -> Tensor:
    return e.cast(from_known(x.size, "int64"), dtype="int32")


@converter("Depend")
def depend(x: Tensor, after: Tensor) -> Tensor:
    return x


@converter("Assert")
def assert_(condition: Tensor, *data: Tensor, summarize: int) -> Tensor:
    shown = data[0] if data else condition
    return assertion(as_scalar(condition, "the condition"), shown, max(summarize, 0))


@converter("Fill")
def fill(value: Tensor, shape: Tensor) -> Tensor:
    return movement.broadcast_to(as_scalar(value, "the value"), shape=counts(shape, "the shape"))


@converter("FillV2")
def fill_v2(shape: Tensor, value: Tensor) -> Tensor:
    return fill(value, shape)


@converter("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, data_type: int, value: Sequence[float]) -> Tensor:
    dtype = chosen(data_type, DTYPES, "data_type")
    if len(value) > 1:
        raise Error(f"value holds {len(value)} numbers; it must hold one")
    return fill(number(sum(value), "float32" if dtype == "float16" else dtype), shape)


@converter("ZerosLike")
def zeros_like(x: Tensor) -> Tensor:
    return movement.broadcast_to(number(0, x.dtype), shape=x.shape)


@converter("OnesLike")
def ones_like(x: Tensor) -> Tensor:
    return movement.broadcast_to(number(1, x.dtype), shape=x.shape)


@converter("Range")
def range_(
    first: Tensor | None = None,
    end: Tensor | None = None,
    step: Tensor | None = None,
    *,
    start: int,
    limit: int,
    delta: int,
) -> Tensor:
    """With fewer than three inputs, the attributes count."""
    if not (first and end and step):
        first, end, step = (number(n, "int32") for n in (start, limit, delta))
    end, first = alike(end, first)
    return arithmetic_range(first, end, alike(end, step)[1])


@converter("Reshape")
def reshape(x: Tensor, shape: Tensor) -> Tensor:
    """A 0 copies an extent, unless the tensor is empty."""
    wanted = extents(shape, "the shape") if shape.size != 0 else ()
    return movement.reshape(x, shape=movement.resolve_shape(x, wanted, zero_copies=x.size != 0))


@converter("Flatten")
def flatten(x: Tensor, *, axis: int) -> Tensor:
    return arranging.flatten(x, axis)


@converter("ExpandDims")
def expand_dims(x: Tensor, axis: Tensor) -> Tensor:
    return movement.expand_dims(x, [integer(axis, "the axis")])


@converter("Unsqueeze")
def unsqueeze(x: Tensor, axes: Tensor | None = None, *, axis: Sequence[int]) -> Tensor:
    return movement.expand_dims(x, integers(axes, "the axes") if axes else axis)


@converter("Squeeze")
def squeeze(x: Tensor, axes: Tensor | None = None, *, axis: Sequence[int]) -> Tensor:
    given = integers(axes, "the axes") if axes and axes.size != 0 else axis
    return movement.squeeze(x, given) if given else arranging.squeeze_all(x)


@converter("Transpose")
def transpose(x: Tensor, order: Tensor) -> Tensor:
    axes = integers(order, "the order") if order.size != 0 else range(x.rank)[::-1]
    if axes in _LAYOUT_CHANGES and x.rank < 4:  # put in by a converter that did not know the rank
        axes = (0, 2, 1) if x.rank == 3 else range(x.rank)
    return movement.transpose(x, order=normalize_axes(axes, x.rank, "the order"))


@converter("FormatTranspose")
def format_transpose(x: Tensor, *, src_format: int, dst_format: int) -> Tensor:
    require_rank(x, 4, exact=True)
    orders = {NCHW: channels_first(x), NHWC: channels_last(x)}
    old, new = chosen(src_format, orders, "src_format"), chosen(dst_format, orders, "dst_format")
    return x if old == new else movement.transpose(x, order=new)


@converter("BroadcastTo")
def broadcast_to(x: Tensor, sides: Tensor | None = None, *, shape: Shape) -> Tensor:
    """It broadcasts both ways, and -1 keeps an extent."""
    given = extents(sides, "the shape") if sides else shape
    sizes = non_negative(tuple(1 if n == -1 else n for n in given), "the shape")
    own, wanted = stretched_shapes([x.shape, sizes])
    return movement.broadcast_to(stretch(x, shape=own), shape=e.broadcast_shapes(own, wanted))


@converter("TileFusion")
def tile(x: Tensor, multiples: Tensor, *, dims: Sequence[int]) -> Tensor:
    """The multiples are for the axes `dims`, or else for the first ones."""
    given = counts(multiples, "the multiples")
    axes = normalize_axes(dims or range(len(given)), x.rank, "dims")
    by_axis = dict(zip(axes, exactly(len(axes), given, "the multiples"), strict=True))
    return arranging.tile(x, [by_axis.get(axis, 1) for axis in range(x.rank)])


@converter("ReverseV2")
def reverse(x: Tensor, axes: Tensor | None = None, *, axis: Sequence[int]) -> Tensor:
    for along in normalize_axes(integers(axes, "the axes") if axes else axis, x.rank):
        x = movement.slice_axis(x, along, None, None, -1)
    return x


@converter("Concat")
def concat(*xs: Tensor, axis: int) -> Tensor:
    parts = _of_one_dtype(xs)
    return movement.concat(*parts, axis=normalize_axis(axis, parts[0].rank))


@converter("Stack")
def stack(*xs: Tensor, axis: int) -> Tensor:
    return movement.stack(_of_one_dtype(xs), axis)


def _of_one_dtype(xs: Sequence[Tensor]) -> list[Tensor]:
    leader = next((x for x in xs if x.data is None), xs[0])
    return [alike(leader, x)[1] for x in xs]


@converter("Unstack")
def unstack(x: Tensor, *, axis: int, operation: Operation) -> list[Tensor]:
    axis = normalize_axis(axis, x.rank)
    parts = arranging.split(x, axis, (1,) * len(operation.outputs), "the outputs")
    return [movement.squeeze(part, [axis]) for part in parts]


@converter("Split")
def split(
    x: Tensor, sizes: Tensor | None = None, *, size_splits: Shape, axis: int, operation: Operation
) -> list[Tensor]:
    """With no sizes the parts are equal, and one size of -1 takes what is left."""
    along, count = normalize_axis(axis, x.rank), len(operation.outputs)
    parts = list(extents(sizes, "the sizes") if sizes else size_splits)
    if not parts:
        return arranging.split_evenly(x, along, count)
    if parts.count(-1) == 1:
        parts[parts.index(-1)] = x.shape[along] - sum(parts) - 1
    return arranging.split(x, along, exactly(count, parts, "the sizes"))


@converter("PadFusion")
def pad(
    x: Tensor,
    margins: Tensor | None = None,
    filler: Tensor | None = None,
    *,
    paddings: Shape,
    padding_mode: int,
    constant_value: float,
) -> Tensor:
    """The margins are a pair of numbers for each axis."""
    given = counts(margins, "the paddings") if margins else non_negative(paddings, "the paddings")
    amounts = exactly(2 * x.rank, given, "the paddings")
    mode = chosen(padding_mode, _PAD_MODES, "padding_mode")

    def padded(tensor: Tensor, value: float) -> Tensor:
        value = known_number(number(value, tensor.dtype), "the value to pad with")
        return movement.pad(
            tensor, before=amounts[::2], after=amounts[1::2], mode=mode, value=value
        )

    if mode != "constant":
        return padded(x, 0)
    if filler is None or filler.size == 0:
        return padded(x, constant_value)
    if (value := as_scalar(filler, "the value to pad with")).data is not None:
        return padded(x, value.data.item())
    inside = padded(movement.broadcast_to(constant(True), shape=x.shape), False)
    return e.where(inside, padded(x, 0), value)
