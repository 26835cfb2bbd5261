"""What the convolution schedules share: the sizes of a problem, and reading a padded input."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from tvm import te, tirx

from ...ir.problems import Convolution, Window
from ...ir.symbolic import Extent, Shape, estimate, product
from ...ir.te import Scalar, TensorRef, to_tir
from ..emit.builder import Argument, KernelBuilder
from ..emit.evaluator import Evaluator
from ..emit.kernel import Condition, Kernel, both
from ..emit.memory import Memory
from . import generic
from .arithmetic import Arithmetic


@dataclass(frozen=True)
class Geometry:
    """A two-dimensional convolution of a fixed size. `inputs` and `outputs` are per group."""

    problem: Convolution
    arithmetic: Arithmetic
    window: Window
    pixels: Shape  # of the result: batch, rows, columns
    inputs: int
    outputs: int

    @staticmethod
    def of(problem: Convolution, arithmetic: Arithmetic) -> Geometry:
        filters, *_, inputs = problem.weight.shape
        assert isinstance(filters, int) and isinstance(inputs, int)
        pixels, outputs = problem.result.shape[:-1], filters // problem.groups
        return Geometry(problem, arithmetic, problem.window, pixels, inputs, outputs)

    @cached_property
    def x(self) -> TensorRef:
        """The input feature map as the arithmetic reads it."""
        return self.arithmetic.left(self.problem.x, self.problem.zero)

    @property
    def padding(self) -> int | None:
        """What `x` holds in the padding, or None if that is known only at run time."""
        if not self.arithmetic.is_bytes:
            return 0
        assert self.problem.zero is not None
        body = self.problem.zero.body
        return int(body.value) - self.arithmetic.origin if isinstance(body, tirx.IntImm) else None

    @property
    def taps(self) -> int:
        return self.window.size[0] * self.window.size[1]

    @property
    def flops(self) -> Extent:
        channels = self.problem.groups * self.inputs * self.outputs
        return 2 * product(self.pixels) * self.taps * channels

    @property
    def share_inside(self) -> float:
        """Estimate how many of the taps meet the input, and not its padding."""
        share = 1.0
        for axis, taps in enumerate(self.window.size):
            outputs, extent = (
                estimate(self.pixels[axis + 1]),
                estimate(self.problem.x.shape[axis + 1]),
            )
            stride, inside = self.window.strides[axis], 0
            for tap in range(taps):
                start = estimate(self.input_index(axis, 0, tap))
                inside += max(
                    min(-((start - extent) // stride), outputs) - max(-(start // stride), 0), 0
                )
            share *= inside / max(taps * outputs, 1)
        return share

    def input_index(self, axis: int, position: Extent, tap: Extent) -> Extent:
        """Return the input index that a tap of an output position reads, along axis 0 or 1."""
        window = self.window
        return position * window.strides[axis] + tap * window.dilations[axis] - window.before[axis]

    def is_inside(self, kernel: Kernel, axis: int, index: Extent) -> Condition:
        extent = self.problem.x.shape[axis + 1]
        above = self.window.before[axis] == 0 or kernel.less(-1, index)
        return both(above, self.window.after[axis] == 0 or kernel.less(index, extent))


def store_channels_last(builder: KernelBuilder, x: TensorRef) -> None:
    """See to it that a feature map is in memory, with the channels of each pixel together."""
    if builder.strides(x)[-1] != (0 if x.shape[-1] == 1 else 1) and x not in builder.stored:
        generic.materialize(builder, x)


def packed_in_run(builder: KernelBuilder, shape: Shape, element: Callable[..., Scalar]) -> Argument:
    """Emit a kernel that packs weights which are not constant."""
    packed = TensorRef(te.compute([*map(to_tir, shape)], lambda *at: element(*at)))
    generic.materialize(builder, packed)
    return builder.stored[packed]


class PaddedInput:
    """Finds the channels of a pixel. One outside the feature map is a row of padding elsewhere."""

    def __init__(self, builder: KernelBuilder, evaluator: Evaluator, geometry: Geometry) -> None:
        self._evaluator, self._x = evaluator, geometry.x
        self.memory = self._locate((0, 0, 0))[0]
        assert geometry.padding is not None
        channels = geometry.inputs * geometry.problem.groups
        padding = builder.filled(geometry.x.dtype, channels, geometry.padding)
        self._padding = self.memory.distance_to(builder.memory(padding))

    def start(self, pixel: Shape, inside: Condition) -> Extent:
        k, position = self._evaluator.kernel, self._locate(pixel)[1]
        if isinstance(inside, bool):
            return position if inside else self._padding
        chosen = inside.select(k.index_value(position), k.index_value(self._padding))
        return k.let(chosen, signed=True)

    def _locate(self, pixel: Shape) -> tuple[Memory, Extent]:
        found = self._evaluator.locate(self._x, (*pixel, 0))
        assert found is not None
        return found
