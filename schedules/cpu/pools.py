"""Separable pools: down the columns into a padded line in scratch, and then along that line."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np

from ...ir.problems import Pool
from ...ir.symbolic import Extent, Shape, ceil_div, estimate, maximum, minimum, product, round_up
from ..emit.builder import Algorithm, KernelBuilder
from ..emit.evaluator import Evaluator
from ..emit.kernel import SCALAR, Condition, Kernel, Lanes
from ..emit.memory import Memory
from ..emit.sums import BlockedSum
from ..emit.values import Value, item_bytes

# A task fills lines of this many elements before it reads any, so that its stores have landed.
_TASK_ELEMENTS = 2048
# Registers that are reduced side by side, since each waits for its last comparison.
_REGISTERS = 2
_MAX_UNROLLED_TAPS = 5
# With channels in the lanes, a smaller window reads the feature map as quickly as it would a line.
_MIN_TAPS = 9
# Combining the lanes of a vector of taps takes as long as this many more of them.
_FOLD_STEPS = 4


def candidates(problem: Pool, builder: KernelBuilder) -> Iterator[Algorithm]:
    x = problem.x
    if not problem.window.size or str(x.tensor.dtype) == "bfloat16":
        return
    if x.shape[-2] == 1 and builder.strides(x)[-1] != 1:  # lines of one element
        return
    has_few_channels = estimate(x.shape[-1]) * item_bytes(x.dtype) * 4 <= builder.cpu.vector_bytes
    if builder.strides(x)[-2] == 1 or has_few_channels:
        yield "planar pool", partial(_emit, problem, True)
    elif math.prod(problem.window.size) >= _MIN_TAPS and len(problem.window.size) > 1:
        yield "separable pool", partial(_emit, problem, False)


def _emit(problem: Pool, is_planar: bool, builder: KernelBuilder) -> None:
    size = "x".join(map(str, problem.window.size))
    with builder.kernel(f"pool{size}{' planar' * is_planar}") as evaluator:
        emitter = _Lines(problem, evaluator, builder.epilogue(evaluator))
        (emitter.along_width if is_planar else emitter.along_channels)()


@contextmanager
def _counting(
    k: Kernel, count: Extent, first: Sequence[Extent], grid: Shape
) -> Iterator[tuple[Extent, Shape]]:
    """Loop over `count` places of a grid. A short line takes less time than dividing would."""
    digits = [k.variable("int64", 1, k.index_value(index)) for index in first]
    with k.loop(count) as step:
        yield step, tuple(k.let(x.value, n - 1) for x, n in zip(digits, grid, strict=True))
        with ExitStack() as carries:
            for digit, extent in zip(reversed(digits), reversed(grid), strict=True):
                digit.set(digit.value + 1)
                carries.enter_context(k.when(digit.value.equals(k.index_value(extent))))
                digit.set(0)


class _Lines:
    def __init__(
        self, problem: Pool, evaluator: Evaluator, finish: Callable[[Shape, Value, Lanes], None]
    ) -> None:
        self._problem, self._evaluator, self._finish = problem, evaluator, finish
        self._kernel, self._window = evaluator.kernel, problem.window
        self._dtype = "float32" if problem.x.dtype == "float16" else problem.x.dtype
        lowest = -math.inf if "float" in self._dtype else np.iinfo(self._dtype).min
        self._identity = self._kernel.constant(0 if problem.is_sum else lowest, self._dtype)

    def along_width(self) -> None:
        k, window = self._kernel, self._window
        samples, *outer, outputs, channels = self._problem.result.shape
        inputs, before, stride = self._problem.x.shape[-2], window.before[-1], window.strides[-1]
        wide = self._fitting(inputs, _REGISTERS)
        width = self._fitting(outputs, _REGISTERS if stride == 1 else 1)
        end = maximum(round_up(outputs, width) * stride + window.spans[-1], before + inputs)
        most = max(_TASK_ELEMENTS // max(estimate(end), 1), 1)
        lines = Memory.scratch(k, self._dtype, (most, end + max(wide, k.width(self._dtype))))
        grid, whole = (samples, channels, *outer), k.lanes(wide)

        def pad(line: Extent, start: Extent, stop: Extent) -> None:
            with k.loop(ceil_div(stop - start, wide)) as i:
                lines.write((line, start + i * wide + whole.index), self._identity, whole)

        with k.tasks(ceil_div(product(grid), most)) as task:
            count = k.let(minimum(product(grid) - task * most, most), most)
            first = k.unravel(k.let(task * most, product(grid) - 1), grid)
            with _counting(k, count, first, grid) as (line, (n, c, *at)):
                taps = self._valid_taps(at)

                def column(x: Extent, lanes: Lanes) -> None:
                    total = self._down(taps, at, lambda rows: (n, *rows, x, c), lanes)
                    lines.write((line, before + x - lanes.index + whole.index), total, whole)

                # Each of the three may write on past its end.
                pad(line, 0, before)
                k.vectors(inputs, wide, column)
                if window.after[-1] != 0:  # or else no result that is kept reads that far
                    pad(line, before + inputs, end)
            with _counting(k, count, first, grid) as (line, (n, c, *at)):

                def row(x: Extent, lanes: Lanes) -> None:
                    full = k.lanes(width)
                    start = (x - lanes.index + full.index) * stride
                    total = self._across(lambda i: lines.read((line, start + i), full), width)
                    self._finish((n, *at, x, c), total, lanes)

                def one_by_one() -> None:
                    with k.loop(outputs) as x:
                        total = self._folded(lambda i, on: lines.read((line, x * stride + i), on))
                        self._finish((n, *at, x, c), total, SCALAR)

                by_rows = partial(k.vectors, outputs, width, row)
                k.branch(self._has_few(outputs, width), one_by_one, by_rows)

    def _has_few(self, outputs: Extent, width: int) -> Condition:
        """Say whether vectors along the taps beat vectors of `width` outputs."""
        taps, stride = self._window.size[-1], self._window.strides[-1]
        if taps <= _MAX_UNROLLED_TAPS or self._window.dilations[-1] != 1:
            return False
        each = -(-taps // self._fitting(taps, 1)) + _FOLD_STEPS
        # Each tap of a strided vector takes several loads, or a gather.
        return self._kernel.less(outputs * each, taps * min(stride, width))

    def _folded(self, read: Callable[[Extent, Lanes], Value]) -> Value:
        k, taps = self._kernel, self._window.size[-1]
        width = self._fitting(taps, 1)
        total = k.variable(self._dtype, width, self._identity)
        blocks = BlockedSum(k, [total], taps // width * self._problem.is_sum)

        def some(i: Extent, lanes: Lanes) -> None:
            whole = k.lanes(width)  # a line has a vector to spare
            value, mask = read(i - lanes.index + whole.index, whole), k.mask(lanes)
            value = value if mask is None else mask.select(value, self._identity)
            total.set(self._combined(total.value, value))
            blocks.count()

        k.vectors(taps, width, some)
        blocks.finish()
        return total.value.fold(self._combined).cast(self._problem.result.dtype)

    def along_channels(self) -> None:
        k, window = self._kernel, self._window
        samples, *outer, outputs, channels = self._problem.result.shape
        inputs, before, stride = self._problem.x.shape[-2], window.before[-1], window.strides[-1]
        width, end = self._fitting(channels, 2 * _REGISTERS), before + inputs + window.after[-1]
        line, whole = Memory.scratch(k, self._dtype, (end, width)), k.lanes(width)
        with k.tasks(samples * product(outer)) as task:
            n, *at = k.unravel(task, (samples, *outer))
            taps = self._valid_taps(at)
            for start, stop in (0, before), (before + inputs, end):
                with k.loop(stop, start) as x:
                    line.write((x, whole.index), self._identity, whole)

            def some(c: Extent, lanes: Lanes) -> None:
                with k.loop(inputs) as x:
                    total = self._down(taps, at, lambda rows: (n, *rows, x, c), lanes)
                    line.write((before + x, whole.index), total, whole)
                with k.loop(outputs) as x:
                    start = x * stride
                    total = self._across(
                        lambda i: line.read((start + i, whole.index), whole), width
                    )
                    self._finish((n, *at, x, c), total, lanes)

            k.vectors(channels, width, some)

    def _fitting(self, extent: Extent, registers: int) -> int:
        most = registers * self._kernel.width(self._dtype)
        return min(most, 1 << (extent - 1).bit_length()) if isinstance(extent, int) else most

    def _valid_taps(self, at: Sequence[Extent]) -> list[tuple[Extent, Extent]]:
        """Return, for each axis but the last, the end and start of the taps in the input."""
        k, window, found = self._kernel, self._window, []
        for axis, position in enumerate(at):
            top = position * window.strides[axis] - window.before[axis]
            below, apart = self._problem.x.shape[axis + 1] - top, window.dilations[axis]
            end: Extent = window.size[axis]
            if window.after[axis] != 0:
                end = k.let(minimum(ceil_div(below, apart), end), signed=True)
            found.append((end, k.let(maximum(ceil_div(-top, apart), 0))))
        return found

    def _down(
        self,
        taps: Sequence[tuple[Extent, Extent]],
        at: Sequence[Extent],
        indices: Callable[[Sequence[Extent]], Shape],
        lanes: Lanes,
    ) -> Value:
        k, window = self._kernel, self._window
        total = k.variable(self._dtype, lanes.width, self._identity)
        blocks = BlockedSum(k, [total], math.prod(window.size[:-1]) * self._problem.is_sum)
        with ExitStack() as loops:
            rows = []
            for axis, (end, first) in enumerate(taps):
                tap = loops.enter_context(k.loop(end, first, last=window.size[axis] - 1))
                offset = tap * window.dilations[axis] - window.before[axis]
                rows.append(at[axis] * window.strides[axis] + offset)
            value = self._evaluator.read(self._problem.x, indices(rows), lanes).cast(self._dtype)
            total.set(self._combined(total.value, value) if taps else value)
            blocks.count()
        blocks.finish()
        return total.value

    def _across(self, read: Callable[[Extent], Value], width: int) -> Value:
        k, taps, apart = self._kernel, self._window.size[-1], self._window.dilations[-1]
        total = k.variable(self._dtype, width, read(0))
        if taps <= _MAX_UNROLLED_TAPS:
            for tap in range(1, taps):
                total.set(self._combined(total.value, read(tap * apart)))
        else:
            blocks = BlockedSum(k, [total], taps * self._problem.is_sum)
            with k.loop(taps, 1) as index:
                total.set(self._combined(total.value, read(index * apart)))
                blocks.count()
            blocks.finish()
        return total.value.cast(self._problem.result.dtype)

    def _combined(self, total: Value, value: Value) -> Value:
        if self._problem.is_sum:
            return total + value
        larger = (total < value).select(value, total)
        return value.equals(value).select(larger, value) if value.is_float else larger
