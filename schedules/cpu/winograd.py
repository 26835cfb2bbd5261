"""Winograd's convolution, for 3x3, 1x3 and 3x1 windows: up to four times fewer multiplications.

Each tile of the input is transformed into points; at each point there is a GEMM over the
channels; and its results are transformed back into a tile of the output. The pixels of a tile lie
as far apart as the taps of a dilated window.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from ...ir.symbolic import Extent, Shape, ceil_div, estimate, minimum, product, round_up, unravel
from ...targets.cpu import Cpu
from ..choices import Choices
from ..emit.builder import Algorithm, KernelBuilder
from ..emit.evaluator import Evaluator
from ..emit.kernel import CACHE_LINE, Lanes, both
from ..emit.memory import Memory
from ..emit.values import Value, item_bytes
from .arithmetic import FLOAT32
from .blocking import choose_block
from .conv_geometry import Geometry, PaddedInput, store_channels_last
from .gemm import panel_fetcher
from .microkernel import Accumulators, Tile, choose_tile, for_height, register_tiles
from .winograd_transforms import (
    INTEGER_SCALE,
    MAX_INTEGER_CHANNELS,
    TransformedFilters,
    both_axes,
    input_transform,
    output_transform,
)

# What one core reads from main memory in a cycle. Large transformed weights are bound by it.
_MEMORY_BYTES_PER_CYCLE = 4
# Both transforms of one point of one vector of channels, with their loads and stores.
_TRANSFORM_CYCLES = 3.5
# With this many blocks, threads can share them out whole and keep their transforms in cache.
_MIN_PRIVATE_BLOCKS = 8
# A panel that is used for this many tiles arrives from the shared cache before they are done.
_MIN_TILES_PER_BLOCK = 12
# And one that is used for this many, from main memory.
_TILES_TO_HIDE_MEMORY = 48


@dataclass(frozen=True)
class _Plan:
    geometry: Geometry
    side: int  # of a tile of the output
    tile: Tile  # in registers: Winograd tiles by output channels
    block: int  # Winograd tiles in a task
    is_private: bool  # whether a task transforms its own input, or an earlier kernel does all
    fetches_panels: bool = True

    @property
    def sides(self) -> tuple[int, ...]:
        return tuple(self.side if taps == 3 else 1 for taps in self.geometry.window.size)

    @property
    def across(self) -> tuple[int, ...]:
        """The input pixels that a tile reads along each axis."""
        return tuple(side + 2 if side > 1 else 1 for side in self.sides)

    @property
    def points(self) -> int:
        return self.across[0] * self.across[1]

    @property
    def grid(self) -> Shape:
        samples, *extents = self.geometry.pixels
        axes = zip(extents, self.sides, self.geometry.window.dilations, strict=True)
        return samples, *(ceil_div(n, side * apart) * apart for n, side, apart in axes)

    def corner(self, axis: int, tile: Extent) -> Extent:
        """Return the first output of a tile along an axis."""
        apart = self.geometry.window.dilations[axis]
        return tile // apart * apart * self.sides[axis] + tile % apart

    @property
    def tiles(self) -> Extent:
        return product(self.grid)

    @property
    def steps(self) -> int:
        return self.geometry.inputs // self.geometry.arithmetic.unit

    @property
    def point_stride(self) -> Extent:
        """An odd number of cache lines, so that a tile's points fall in different cache sets."""
        line = CACHE_LINE // item_bytes(self.geometry.arithmetic.operand)
        return round_up(self.block * self.geometry.inputs, 2 * line) + line

    def cycles(self, cpu: Cpu) -> float:
        """Estimate the time, in the cycles of `Tile.cycles`, which take `vector_passes` each."""
        tiles, inputs, outputs = estimate(self.tiles), self.steps, self.geometry.outputs
        gemms = self.points * inputs * self.tile.cycles(tiles, outputs)
        weights = self.points * inputs * outputs * 4 / (_MEMORY_BYTES_PER_CYCLE * cpu.vector_passes)
        vectors = -(-inputs // self.tile.width) + -(-outputs // self.tile.width)
        return max(gemms, weights) + tiles * self.points * vectors * _TRANSFORM_CYCLES


def candidates(geometry: Geometry, cpu: Cpu) -> Iterator[tuple[Algorithm, bool]]:
    """Yield each variant, and whether the cost model expects it to beat a direct convolution."""
    problem, window = geometry.problem, geometry.window
    is_plain = window.size in ((3, 3), (1, 3), (3, 1)) and window.strides == (1, 1)
    arithmetic, inputs = geometry.arithmetic, geometry.inputs
    is_words = arithmetic.operand == "int16" and inputs % 2 == 0 and inputs <= MAX_INTEGER_CHANNELS
    if not is_plain or problem.groups != 1 or not (arithmetic == FLOAT32 or is_words):
        return
    pixels = estimate(product(geometry.pixels))
    tile = register_tiles(cpu, arithmetic, pixels, geometry.outputs)[0]
    sides = (2,) if is_words else (4, 2)
    direct = geometry.taps * inputs // arithmetic.unit * tile.cycles(pixels, geometry.outputs)
    plans = [_plan(geometry, side, cpu, Choices()) for side in sides]
    for plan in sorted(plans, key=lambda plan: plan.cycles(cpu)):
        algorithm = f"winograd{plan.side}{arithmetic}", partial(_emit, geometry, plan.side)
        # A small gain is not worth the larger weights.
        yield algorithm, plan.cycles(cpu) < 0.9 * direct


def _plan(geometry: Geometry, side: int, cpu: Cpu, choices: Choices) -> _Plan:
    plan = _Plan(geometry, side, Tile(1, 1, 1), block=1, is_private=False)  # only to count tiles
    tile = choose_tile(choices, cpu, geometry.arithmetic, plan.tiles, geometry.outputs)
    count = max(-(-estimate(plan.tiles) // tile.rows), 1)
    fitting = cpu.l2_bytes // 2 // (plan.points * plan.steps * 4)
    most = -(-max(fitting, _MIN_TILES_PER_BLOCK) // tile.rows)
    # Filters that half stay in L2 cost little to read again, so blocks can shrink to be private.
    filter_bytes = plan.points * plan.steps * geometry.outputs * 4
    smaller = count // _MIN_PRIVATE_BLOCKS
    if filter_bytes <= 2 * cpu.l2_bytes and smaller * tile.rows >= _MIN_TILES_PER_BLOCK:
        most = min(most, smaller)
    is_private = choices.flag("private", count >= most * _MIN_PRIVATE_BLOCKS)
    if not is_private:
        # A block's results must stay in L2 until the output transform, as its inputs stream by.
        in_l2 = cpu.l2_bytes // 4 // (plan.points * tile.columns * 4)
        most = min(most * _MIN_PRIVATE_BLOCKS, max(in_l2, _TILES_TO_HIDE_MEMORY) // tile.rows)
    if isinstance(plan.tiles, int):
        most = -(-count // -(-count // most))
    shares = (-(-count // blocks) for blocks in (1, 2, 4, 8, 16))
    most = choose_block(choices, most, [n for n in (*shares, 1, 2) if n <= min(count, 4 * most)])
    fetches = choices.flag("fetch panels", True)
    return _Plan(geometry, side, tile, most * tile.rows, is_private, fetches)


def _emit(geometry: Geometry, side: int, builder: KernelBuilder) -> None:
    plan = _plan(geometry, side, builder.cpu, builder.choices)
    problem, tile = geometry.problem, plan.tile
    arithmetic = geometry.arithmetic
    store_channels_last(builder, geometry.x)
    panels, blocks = ceil_div(geometry.outputs, tile.columns), ceil_div(plan.tiles, plan.block)
    packing = TransformedFilters(arithmetic, plan.sides, tile.columns)
    shape = (panels, plan.points, plan.steps, tile.columns)
    filters = builder.packed(problem.weight, packing, arithmetic.dtype, shape)
    name = f"winograd{plan.side}{arithmetic} {tile} block {plan.block}"
    cycles = plan.tiles * (plan.points * plan.steps * geometry.outputs // (2 * tile.width))

    if plan.is_private:
        with builder.kernel(name, geometry.flops, cycles) as evaluator:
            k, padded = evaluator.kernel, PaddedInput(builder, evaluator, geometry)
            inputs = Memory.scratch(k, arithmetic.operand, (1, plan.points, plan.point_stride))
            emitter = _PointGemms(plan, evaluator, builder, inputs, builder.memory(filters))
            with k.tasks(blocks) as block:
                with k.loop(_tiles_in(plan, block), last=plan.block - 1) as t:
                    _transform_tile(plan, padded, block * plan.block + t, inputs, 0, t)
                with k.loop(panels) as panel:
                    emitter.emit(block, 0, panel)
        return

    shared = builder.temporary(arithmetic.operand, (blocks, plan.points, plan.point_stride))
    with builder.kernel(f"winograd{plan.side} input") as evaluator:
        padded = PaddedInput(builder, evaluator, geometry)
        with evaluator.kernel.tasks(plan.tiles) as t:
            _transform_tile(
                plan, padded, t, builder.memory(shared), t // plan.block, t % plan.block
            )
    with builder.kernel(name, geometry.flops, cycles) as evaluator:
        inputs = builder.memory(shared)
        emitter = _PointGemms(plan, evaluator, builder, inputs, builder.memory(filters))
        with evaluator.kernel.tasks(blocks * panels) as task:
            block, panel = unravel(task, (blocks, panels))
            emitter.emit(block, block, panel)


def _tiles_in(plan: _Plan, block: Extent) -> Extent:
    return minimum(plan.tiles - block * plan.block, plan.block)


def _transform_tile(
    plan: _Plan, padded: PaddedInput, tile: Extent, inputs: Memory, block: Extent, slot: Extent
) -> None:
    k, geometry, across = inputs.kernel, plan.geometry, plan.across
    n, *place = unravel(tile, plan.grid)
    ys, xs = (
        [
            k.let(geometry.input_index(axis, plan.corner(axis, place[axis]), i), signed=True)
            for i in range(across[axis])
        ]
        for axis in (0, 1)
    )
    # The last tile may reach past the padding too, so both ends are always tested.
    rows, columns = (
        [both(k.less(-1, index), k.less(index, extent)) for index in indices]
        for indices, extent in zip((ys, xs), geometry.problem.x.shape[1:3], strict=True)
    )
    starts = [
        [padded.start((n, y, x), both(row, column)) for x, column in zip(xs, columns, strict=True)]
        for y, row in zip(ys, rows, strict=True)
    ]

    def channels(channel: Extent, lanes: Lanes) -> None:
        at = slot * geometry.inputs + channel
        both_axes(
            input_transform,
            across,
            lambda i, j: padded.memory.load(starts[i][j] + channel, lanes),
            lambda i, j, value: inputs.write((block, i * across[1] + j, at), value, lanes),
        )

    k.vectors(geometry.inputs, k.width(inputs.dtype), channels)


class _PointGemms:
    """Takes a block of transformed tiles through one panel of filters, and on to the output."""

    def __init__(
        self,
        plan: _Plan,
        evaluator: Evaluator,
        builder: KernelBuilder,
        inputs: Memory,
        filters: Memory,
    ) -> None:
        self._plan, self._inputs, self._filters = plan, inputs, filters
        self._kernel = k = evaluator.kernel
        self._finish = builder.epilogue(evaluator)
        # One spare point, so that the tiles of a block fall in different cache sets.
        shape = (plan.block, plan.points + 1, plan.tile.columns)
        self._results = Memory.scratch(k, filters.dtype, shape)
        self._pixels = Memory.scratch(k, filters.dtype, (*plan.sides, plan.tile.columns))

    def emit(self, block: Extent, stored_as: Extent, panel: Extent) -> None:
        k, plan, tile = self._kernel, self._plan, self._plan.tile
        count = k.let(_tiles_in(plan, block), plan.block)
        groups = ceil_div(count, tile.rows)
        with (
            k.loop(plan.points) as point,
            k.loop(groups, last=plan.block // tile.rows - 1) as group,
        ):
            emit = partial(self._multiply, stored_as, panel, point, group, groups)
            for_height(k, tile, plan.tiles, count - group * tile.rows, emit)
        with k.loop(count, last=plan.block - 1) as slot:
            self._transform_back(block * plan.block + slot, slot, panel)

    def _multiply(
        self, block: Extent, panel: Extent, point: Extent, group: Extent, groups: Extent, tile: Tile
    ) -> None:
        first, channels = group * self._plan.tile.rows, self._plan.geometry.inputs
        following = self._filters.position((panel, point + 1, 0, 0))
        k, arithmetic = self._kernel, self._plan.geometry.arithmetic

        def read(r: int, channel: Extent, lanes: Lanes) -> Value:
            return self._inputs.read((block, point, (first + r) * channels + channel), lanes)

        def right(step: Extent, column: Extent, lanes: Lanes) -> Value:
            return self._filters.read((panel, point, step, column), lanes)

        steps, fetch = self._plan.steps, None
        acc = Accumulators(k, arithmetic, tile, steps)
        if self._plan.fetches_panels:
            fetch = panel_fetcher(self._filters, following, steps, group, groups, tile)
        acc.add(steps, lambda r, step: arithmetic.read(k, partial(read, r), step), right, fetch)
        acc.store(self._results, lambda r, column: (first + r, point, column))

    def _transform_back(self, tile: Extent, slot: Extent, panel: Extent) -> None:
        k, plan = self._kernel, self._plan
        size, width, outputs = plan.tile.columns, plan.tile.width, plan.geometry.outputs

        def transform(column: Extent, lanes: Lanes) -> None:
            both_axes(
                output_transform,
                plan.across,
                lambda i, j: self._results.read((slot, i * plan.across[1] + j, column), lanes),
                lambda i, j, value: self._pixels.write((i, j, column), value, lanes),
            )

        k.vectors(size, width, transform)
        n, *place = k.unravel(tile, plan.grid)

        @contextmanager
        def along(axis: int) -> Iterator[tuple[Extent, Extent]]:
            """Loop over the tile's outputs that exist: their places in it, and in the result."""
            extent, side = plan.geometry.pixels[axis + 1], plan.sides[axis]
            first, apart = plan.corner(axis, place[axis]), plan.geometry.window.dilations[axis]
            with k.loop(minimum(ceil_div(extent - first, apart), side), last=side - 1) as i:
                yield i, k.let(first + i * apart, extent - 1)

        def finish(panel: Extent, channels: int) -> None:
            with along(0) as (i, y), along(1) as (j, x):
                for start in range(0, channels, width):
                    lanes = k.lanes(width, min(channels - start, width))
                    value = self._pixels.read((i, j, start + lanes.index), lanes)
                    if not value.is_float:
                        value >>= INTEGER_SCALE.bit_length() - 1
                    self._finish((n, y, x, panel * size + start + lanes.index), value, lanes)

        k.branch(
            k.less(panel, outputs // size),
            lambda: finish(k.let(panel, outputs // size - 1), size),
            lambda: finish(outputs // size, outputs % size),
        )
