"""What the convolution schedules share: the sizes of a problem, and reading a padded image."""

from __future__ import annotations

from dataclasses import dataclass

from ..problems import Convolution, Window
from ..symbolic import Extent, Shape
from . import generic
from .draft import Draft
from .evaluator import Evaluator
from .kernel import Condition, Kernel, both
from .memory import Memory


@dataclass(frozen=True)
class Geometry:
    """A two-dimensional convolution with constant weights. `inputs` and `outputs` are per group."""

    problem: Convolution
    window: Window
    pixels: Shape  # of the result: images, rows, columns
    inputs: int
    outputs: int

    @staticmethod
    def of(problem: Convolution) -> Geometry:
        filters, *_, inputs = problem.weight.shape
        assert isinstance(filters, int) and isinstance(inputs, int)
        pixels = problem.result.shape[:-1]
        return Geometry(problem, problem.window, pixels, inputs, filters // problem.groups)

    @property
    def taps(self) -> int:
        return self.window.size[0] * self.window.size[1]

    @property
    def flops(self) -> Extent:
        images, rows, columns = self.pixels
        channels = self.problem.groups * self.inputs * self.outputs
        return 2 * images * rows * columns * self.taps * channels

    def cell(self, axis: int, position: Extent, tap: Extent) -> Extent:
        """Return the input index that a tap of an output position reads, along axis 0 or 1."""
        window = self.window
        return position * window.strides[axis] + tap * window.dilations[axis] - window.before[axis]

    def is_inside(self, kernel: Kernel, axis: int, cell: Extent) -> Condition:
        extent = self.problem.x.shape[axis + 1]
        above = self.window.before[axis] == 0 or kernel.less(-1, cell)
        return both(above, self.window.after[axis] == 0 or kernel.less(cell, extent))


def store_channels_last(draft: Draft, problem: Convolution) -> None:
    """See to it that the channels of each input pixel lie together in memory."""
    stride = draft.strides(problem.x)[-1]
    if stride is None or (stride != 1 and problem.x.shape[-1] != 1):
        generic.materialize(draft, problem.x)


class PaddedImage:
    """Finds the channels of a pixel. A pixel outside the image is a row of zeros elsewhere."""

    def __init__(self, draft: Draft, evaluator: Evaluator, problem: Convolution) -> None:
        self._evaluator, self._x = evaluator, problem.x
        self.memory = self._locate((0, 0, 0))[0]
        zeros = draft.zeros(problem.x.dtype, problem.weight.shape[-1] * problem.groups)
        self._zeros = self.memory.distance_to(draft.memory(zeros))

    def start(self, pixel: Shape, inside: Condition) -> Extent:
        k, position = self._evaluator.kernel, self._locate(pixel)[1]
        if isinstance(inside, bool):
            return position if inside else self._zeros
        chosen = inside.select(k.index_value(position), k.index_value(self._zeros))
        return k.let(chosen, signed=True)

    def _locate(self, pixel: Shape) -> tuple[Memory, Extent]:
        found = self._evaluator.locate(self._x, (*pixel, 0))
        assert found is not None
        return found
