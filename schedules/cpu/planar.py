"""Convolution with vectors along the width, for few channels or for channels first.

The register tile's rows are output channels, whose weights are broadcast. Its columns are pixels,
from a padded band of the input's planes that each task copies into scratch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from ...ir.problems import POINTWISE
from ...ir.symbolic import Extent, Shape, ceil_div, estimate, maximum, minimum, product, unravel
from ...targets.cpu import Cpu
from ..emit.builder import Algorithm, KernelBuilder
from ..emit.evaluator import Evaluator
from ..emit.kernel import SCALAR, Lanes
from ..emit.memory import Memory
from ..emit.values import Value
from .arithmetic import FLOAT32
from .conv_geometry import Geometry
from .microkernel import Accumulators, Tile, tallest
from .transposes import MAX_SHUFFLED, copy_transposed

# Of pixels in a tile, and of filters. Each needs an address register.
_MAX_VECTORS = 8
# Of a row in a task, unless the band would then overflow its share of L2.
_MAX_BAND_VECTORS = 32
_MIN_TASKS = 8
# With fewer, a row's loads would wait for its unaligned stores, so all rows are copied first.
_MIN_PLANES_TO_SPLIT_AT_ONCE = 8
# The cycles to move one vector: as it lies, through a transpose, and lane by lane.
_COPY_CYCLES, _TRANSPOSE_CYCLES, _SCATTER_CYCLES = 3, 9, 24


@dataclass(frozen=True)
class _Plan:
    geometry: Geometry
    tile: Tile
    rows: int  # of the result in a task
    vectors: int  # across it
    is_transposed: bool  # whether the input has many channels, which are last

    @property
    def band(self) -> tuple[int, int]:
        """The rows and columns of the input that a task reads."""
        window, outputs = self.geometry.window, (self.rows, self.vectors * self.tile.width)
        height, width = (
            (n - 1) * s + k for n, s, k in zip(outputs, window.strides, window.spans, strict=True)
        )
        return height, width

    @property
    def is_joined(self) -> bool:
        return self.geometry.pixels != self.geometry.problem.result.shape[:-1]

    def place(self, indices: Shape) -> Shape:
        """Return an element's indices in a feature map, whose rows may have been joined."""
        n, _, x, channel = indices
        image = self.geometry.problem.result.shape[1:3]
        return (n, *unravel(x, image), channel) if self.is_joined else indices


def candidates(
    geometry: Geometry, builder: KernelBuilder, rival_cycles: float
) -> Iterator[tuple[Algorithm, bool]]:
    """Say too whether it beats a channels-last schedule, whose arithmetic takes `rival_cycles`."""
    problem, cpu, stride = geometry.problem, builder.cpu, geometry.window.strides[1]
    if geometry.arithmetic != FLOAT32 or problem.weight.dtype != "float32" or stride > MAX_SHUFFLED:
        return
    width, strides = cpu.vector_bytes // 4, builder.strides(problem.x)
    is_transposed = strides[-1] == 1 and geometry.inputs > MAX_SHUFFLED
    if _rows_join(geometry, builder):
        geometry = replace(geometry, pixels=(geometry.pixels[0], 1, product(geometry.pixels[1:])))
    plan = _plan(geometry, cpu, is_transposed)
    if geometry.inputs * math.prod(plan.band) * 4 > cpu.l2_bytes:
        return
    samples, rows, columns = map(estimate, geometry.pixels)
    inputs, outputs = (n * problem.groups for n in (geometry.inputs, geometry.outputs))
    pixels, read = samples * rows * columns, estimate(product(problem.x.shape))
    writes_planes = builder.output_strides()[2] == 1
    # For each vector of pixels. Its loads are not aligned.
    tiles = -(-geometry.outputs // plan.tile.rows) * problem.groups
    step = tiles * max(plan.tile.rows * cpu.vector_passes * 1.1, 2.5) / 2
    fill = _COPY_CYCLES if strides[2] == 1 else _TRANSPOSE_CYCLES
    each = step * geometry.taps * geometry.inputs
    each += outputs * (_COPY_CYCLES if writes_planes else _SCATTER_CYCLES)
    each += inputs * fill * stride**0.5 * math.prod(plan.band) / (plan.rows * plan.vectors * width)
    is_read_across = strides[-1] != 1 and inputs > 1
    moved = read * is_read_across + pixels * outputs * (writes_planes and outputs > 1)
    # A kernel that only transposes waits for memory, unless its tensor fits in L2.
    transposing = _TRANSPOSE_CYCLES * (2 if moved * 8 > cpu.l2_bytes else 1)
    rival_cycles += (moved * transposing + pixels * max(outputs, width) * _COPY_CYCLES) / width
    cycles = each * samples * rows * -(-columns // width)
    # A dynamic row may be a few pixels long, whereas so many channels are sure to fill the lanes.
    # Half as many outputs do, if a window spreads the cost of transposing many inputs.
    is_deep = geometry.taps > 1 and inputs >= 4 * width
    is_full = min(inputs, outputs) >= (width if is_deep else 2 * width)
    is_full &= geometry.outputs == geometry.inputs or geometry.outputs >= width  # in each group
    is_at_risk = not isinstance(geometry.pixels[2], int) and is_full
    yield ("planar", partial(_emit, plan, cycles)), cycles < 0.9 * rival_cycles and not is_at_risk


def _rows_join(geometry: Geometry, builder: KernelBuilder) -> bool:
    """Say whether an image can be taken as one row, so that short rows waste no lanes."""
    return geometry.window == POINTWISE and all(
        across is not None and down == across * geometry.pixels[2]
        for _, down, across, _ in (builder.strides(geometry.x), builder.output_strides())
    )


def _plan(geometry: Geometry, cpu: Cpu, is_transposed: bool) -> _Plan:
    width, outputs = cpu.vector_bytes // 4, geometry.outputs
    most = min(tallest(cpu, FLOAT32, 3), _MAX_VECTORS)
    height = -(-outputs // -(-outputs // most))
    fitting = (n for n in range(_MAX_VECTORS, 0, -1) if tallest(cpu, FLOAT32, n) >= height)
    tile = Tile(height, next(fitting), width)
    samples, rows, columns = (max(estimate(n), 1) for n in geometry.pixels)
    across = -(-columns // width) if isinstance(geometry.pixels[2], int) else _MAX_BAND_VECTORS
    plan = _Plan(geometry, tile, rows, -(-across // -(-across // _MAX_BAND_VECTORS)), is_transposed)
    while True:
        tasks = (
            samples * geometry.problem.groups * -(-rows // plan.rows) * -(-across // plan.vectors)
        )
        fits = geometry.inputs * math.prod(plan.band) * 4 <= cpu.l2_bytes // 8
        if (fits and tasks >= _MIN_TASKS) or plan.rows * plan.vectors <= 2 * tile.vectors:
            return _in_whole_tiles(plan) if plan.rows == 1 and plan.vectors < across else plan
        # Short rows waste less on the halo of a tall window than few rows do.
        if plan.rows > geometry.window.spans[0] or plan.vectors <= tile.vectors:
            plan = _Plan(geometry, tile, -(-plan.rows // 2), plan.vectors, is_transposed)
        else:
            plan = _Plan(geometry, tile, plan.rows, -(-plan.vectors // 2), is_transposed)


def _in_whole_tiles(plan: _Plan) -> _Plan:
    """A last tile takes as long however few of its vectors are left."""
    size = plan.tile.vectors
    return replace(plan, vectors=max(plan.vectors // size, 1) * size)


def _emit(plan: _Plan, cycles: float, builder: KernelBuilder) -> None:
    geometry, span = plan.geometry, plan.vectors * plan.tile.width
    samples, rows, columns = geometry.pixels
    grid = (samples, geometry.problem.groups, ceil_div(rows, plan.rows), ceil_div(columns, span))
    name = "conv{}x{} {} planar".format(*geometry.window.size, plan.tile)
    pixels = product(geometry.pixels)
    each = round(cycles / max(estimate(pixels), 1)) + 1
    with builder.kernel(name, geometry.flops, pixels * each) as evaluator:
        k = evaluator.kernel
        with k.tasks(product(grid)) as task:
            n, group, down, across = k.unravel(task, grid)
            block = _Block(plan, evaluator, (n, down * plan.rows, across * span), group)
            block.fill()
            finish = builder.epilogue(evaluator)
            block.convolve(lambda at, value, lanes: finish(plan.place(at), value, lanes))


class _Block:
    """The outputs of one task, from the sample, row and column of `corner`."""

    def __init__(self, plan: _Plan, evaluator: Evaluator, corner: Shape, group: Extent) -> None:
        self._plan, self._evaluator, self._corner, self._group = plan, evaluator, corner, group
        height, length = plan.band
        width, planes = plan.tile.width, plan.geometry.inputs
        # Rows have room for what whole vectors write past their ends. An odd number of vectors
        # in a plane keeps the planes in different cache sets.
        stride = plan.geometry.window.strides[1]
        self._phase = (-(-length // (stride * width)) + 1) * width
        self._pitch, planes = stride * self._phase, planes + (-planes % width) * plan.is_transposed
        self._band = Memory.scratch(
            evaluator.kernel, "float32", (planes, height * self._pitch | width)
        )
        # With a stride, rows are copied here, and then split into the phases that each tap reads.
        self._unsplit = self._band
        self._holds_one_row = stride > 1 and planes >= _MIN_PLANES_TO_SPLIT_AT_ONCE
        if stride > 1:
            shape = (planes, self._pitch | width) if self._holds_one_row else self._band.shape
            self._unsplit = Memory.scratch(evaluator.kernel, "float32", shape)

    def fill(self) -> None:
        k, geometry, band = self._evaluator.kernel, self._plan.geometry, self._unsplit
        (n, top, first), x, width = self._corner, geometry.x, self._plan.tile.width
        length, whole = self._plan.band[1], k.lanes(width)
        left = geometry.input_index(1, first, 0)
        start = k.let(minimum(maximum(-left, 0), length), length)
        columns = geometry.pixels[2] if self._plan.is_joined else x.shape[2]
        stop = k.let(minimum(maximum(columns - left, start), length), length)
        origin, count = k.let(maximum(left, 0)), k.let(stop - start, length)
        # Only so far do outputs that exist read.
        used = geometry.input_index(1, geometry.pixels[2], geometry.window.size[1] - 1) - left
        end = k.let(minimum(used, length), signed=True)
        with self._lines() as line:
            y = geometry.input_index(0, top, 0) + line
            row = 0 if self._holds_one_row else line * self._pitch

            def clear(begin: Extent, until: Extent) -> None:
                with k.loop(geometry.inputs) as c, k.loop(ceil_div(until - begin, width)) as i:
                    at = (c, row + begin + i * width + whole.index)
                    band.write(at, k.constant(0, "float32"), whole)

            def read(c: Extent, i: Extent, lanes: Lanes) -> Value:
                at = (n, y, origin + i, self._group * geometry.inputs + c)
                return self._evaluator.read(x, self._plan.place(at), lanes)

            def copy_plane(c: Extent, i: Extent, lanes: Lanes) -> None:
                band.write(
                    (c, row + start + i - lanes.index + whole.index), read(c, i, lanes), whole
                )

            def copy() -> None:
                clear(0, start)
                if self._plan.is_transposed:
                    copy_transposed(
                        band, geometry.inputs, count, read, lambda c, i: (c, row + start + i)
                    )
                else:
                    with k.loop(geometry.inputs) as c:
                        k.vectors(count, width, partial(copy_plane, c))
                clear(stop, end)

            k.branch(geometry.is_inside(k, 0, y), copy, lambda: clear(0, end), 0.9)
            if self._holds_one_row:
                self._split(0, line, end)
        if geometry.window.strides[1] > 1 and not self._holds_one_row:
            with self._lines() as line:
                self._split(line * self._pitch, line, end)

    @contextmanager
    def _lines(self) -> Iterator[Extent]:
        """Loop over the rows of the band, but for those that a window of one row steps over."""
        k, window = self._evaluator.kernel, self._plan.geometry.window
        apart = window.strides[0] if window.size[0] == 1 else 1
        count = k.let(self._rows - 1) * (window.strides[0] // apart) + window.spans[0]
        with k.loop(count, last=(self._plan.band[0] - 1) // apart) as line:
            yield line * apart

    def _split(self, start: Extent, line: Extent, length: Extent) -> None:
        k, geometry = self._evaluator.kernel, self._plan.geometry
        stride, lanes = geometry.window.strides[1], k.lanes(self._plan.tile.width)
        with k.loop(geometry.inputs) as c, k.loop(ceil_div(length, stride * lanes.width)) as i:
            x = i * lanes.width + lanes.index
            for phase in range(min(stride, geometry.window.spans[1])):
                value = self._unsplit.read((c, start + x * stride + phase), lanes)
                self._band.write((c, line * self._pitch + phase * self._phase + x), value, lanes)

    @property
    def _rows(self) -> Extent:
        return minimum(self._plan.geometry.pixels[1] - self._corner[1], self._plan.rows)

    def convolve(self, finish: Callable[[Shape, Value, Lanes], None]) -> None:
        """A tile takes the block's next vectors, whichever rows they are in."""
        k, plan, tile = self._evaluator.kernel, self._plan, self._plan.tile
        geometry, (n, top, first) = plan.geometry, self._corner
        columns, down = geometry.pixels[2], geometry.window.strides[0]
        across = k.let(minimum(ceil_div(columns - first, tile.width), plan.vectors), plan.vectors)
        count = k.let(self._rows * across)
        places = Memory.scratch(k, "int64", (plan.rows * plan.vectors, 3))
        with k.loop(self._rows) as y, k.loop(across) as v:
            x = v * tile.width
            for field, value in enumerate((y * down * self._pitch + x, top + y, first + x)):
                places.write((y * across + v, field), k.index_value(value))
        sums = Memory.scratch(k, "float32", (tile.rows, tile.columns))
        with (
            k.loop(ceil_div(geometry.outputs, tile.rows)) as panel,
            k.loop(ceil_div(count, tile.vectors)) as t,
        ):
            vector, channel = t * tile.vectors, panel * tile.rows
            chosen = (minimum(vector + v, count - 1) for v in range(tile.vectors))
            # The planes of the result lie too far apart for the processor's prefetcher.
            with k.loop(minimum(count - vector, tile.vectors)) as v, k.loop(tile.rows) as r:
                y, x = (k.let(places.read((vector + v, field))) for field in (1, 2))
                at = (n, y, x, self._group * geometry.outputs + channel + r)
                k.prefetch_for(partial(finish, at, k.constant(0, "float32"), SCALAR), x)
            acc = self._accumulate(channel, [k.let(places.read((v, 0))) for v in chosen])
            acc.store(sums, lambda r, column: (r, column))
            with k.loop(minimum(count - vector, tile.vectors), last=tile.vectors - 1) as v:
                y = k.let(places.read((vector + v, 1)), geometry.pixels[1] - 1)
                x = k.let(places.read((vector + v, 2)), columns - 1)

                def store(pixels: Extent) -> None:
                    lanes, whole = k.lanes(tile.width, pixels), k.lanes(tile.width)
                    with k.loop(minimum(geometry.outputs - channel, tile.rows)) as r:
                        at = (n, y, x + lanes.index, self._group * geometry.outputs + channel + r)
                        finish(at, sums.read((r, v * tile.width + whole.index), whole), lanes)

                rest = columns % tile.width
                is_whole = rest == 0 or k.less(x + tile.width - 1, columns)
                k.branch(
                    is_whole, partial(store, tile.width), lambda: store(k.let(rest, tile.width - 1))
                )

    def _accumulate(self, channel: Extent, starts: list[Extent]) -> Accumulators:
        k, geometry, tile = self._evaluator.kernel, self._plan.geometry, self._plan.tile
        window, last = geometry.window, geometry.outputs - 1
        chosen = [channel + r for r in range(tile.rows)]
        if geometry.outputs % tile.rows:
            chosen = [k.let(minimum(output, last), last) for output in chosen]
        filters = [self._group * geometry.outputs + output for output in chosen]
        acc = Accumulators(k, FLOAT32, tile, geometry.taps * geometry.inputs)

        def weight(p: Extent, q: Extent, c: Extent, r: int, lanes: Lanes) -> Value:
            return self._evaluator.read(geometry.problem.weight, (filters[r], p, q, c), lanes)

        def pixels(p: Extent, q: Extent, c: Extent, column: Extent, lanes: Lanes) -> Value:
            vector = (column - lanes.index) // tile.width
            assert isinstance(vector, int)
            offset, stride = q * window.dilations[1], window.strides[1]
            tap = (
                p * window.dilations[0] * self._pitch
                + offset % stride * self._phase
                + offset // stride
            )
            return self._band.read((c, starts[vector] + tap + lanes.index), lanes)

        is_along_taps = window.size[1] > geometry.inputs
        with (
            k.loop(window.size[0]) as p,
            k.loop(geometry.inputs if is_along_taps else window.size[1]) as outer,
        ):

            def at(step: Extent) -> tuple[Extent, Extent, Extent]:
                return (p, step, outer) if is_along_taps else (p, outer, step)

            acc.add(
                max(window.size[1], geometry.inputs),
                lambda r, step: weight(*at(step), r, k.lanes_of(step)),
                lambda step, column, lanes: pixels(*at(step), column, lanes),
            )
        return acc
