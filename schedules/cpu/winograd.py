"""Winograd's convolution, for 3x3, 1x3 and 3x1 windows: up to four times fewer multiplications.

Each tile of the input is transformed into points; at each point there is a GEMM over the
channels; and its results are transformed back into a tile of the output. The pixels of a tile lie
as far apart as the taps of a dilated window.

Transformed filters are up to four times as large. So they may be stored as a direct convolution
packs them, and transformed on the fly. Then that convolution can take over for small images.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from ...ir.symbolic import (
    Extent,
    Shape,
    ceil_div,
    estimate,
    is_at_most,
    maximum,
    minimum,
    product,
    round_up,
    unravel,
)
from ...targets.cpu import Cpu
from ..choices import Choices
from ..emit.builder import Algorithm, Argument, KernelBuilder
from ..emit.evaluator import Evaluator
from ..emit.kernel import CACHE_LINE, Lanes, both
from ..emit.memory import Memory
from ..emit.values import Value, item_bytes
from . import direct
from .arithmetic import FLOAT32
from .blocking import choose_block
from .conv_geometry import Geometry, PaddedInput, store_channels_last
from .microkernel import Accumulators, Tile, choose_tile, for_height
from .prefetching import Prefetch, next_panel
from .shared_microkernel import Operands, Sums, call_microkernel, can_share
from .winograd_transforms import (
    INTEGER_SCALE,
    MAX_INTEGER_CHANNELS,
    TransformedFilters,
    both_axes,
    filter_transform,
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
# To make one vector of a transformed filter, which is bound by its store to L2.
_FILTER_CYCLES = 3.5
# Filters that are transformed into the arena go out to the shared cache, and take so much longer.
_IN_ARENA_PASSES = 3
# With fewer channels in a chunk, storing the sums between chunks would cost over a tenth.
_MIN_CHUNK = 32
# Transformed filters of this size are stored only if they are quicker by so much: at fixed sizes,
# and at dynamic ones, where a small image would wait for all of them.
_LARGE_FILTER_BYTES = 1 << 20
_SIZE_HANDICAP, _DYNAMIC_HANDICAP = 1.05, 2
# Up to this many pixels, a direct convolution is done before the filters would be transformed.
_SMALL_IMAGE = 64
# Tiles can be so empty, in a tiny image or with a wide dilation, that they hardly save a product.
_MAX_PERCENT_OF_PRODUCTS = 70
# With this, a tile spans 24 pixels, which is much of a deep layer's feature map.
_WIDE_DILATION = 6


@dataclass(frozen=True)
class _Plan:
    geometry: Geometry
    side: int  # of a tile of the output
    tile: Tile  # in registers: Winograd tiles by output channels
    block: int  # Winograd tiles in a task
    is_private: bool  # whether a task transforms its own input, or an earlier kernel does all
    fetches_panels: bool = True
    chunk: int = 0  # how many channels of the filters are transformed at a time, if on the fly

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
        stored = self.geometry.taps if self.chunk else self.points
        weights = stored * inputs * outputs * 4 / (_MEMORY_BYTES_PER_CYCLE * cpu.vector_passes)
        if self.chunk:
            passes = _IN_ARENA_PASSES if self.is_private else -(-tiles // self.block)
            vectors = passes * self.points * inputs * -(-outputs // self.tile.width)
            gemms += vectors * _FILTER_CYCLES / cpu.vector_passes
        vectors = -(-inputs // self.tile.width) + -(-outputs // self.tile.width)
        return max(gemms, weights) + tiles * self.points * vectors * _TRANSFORM_CYCLES


def candidates(geometry: Geometry, builder: KernelBuilder) -> Iterator[tuple[Algorithm, float]]:
    """Yield each variant, the best first, with its cost as a share of a direct convolution's."""
    problem, window, cpu = geometry.problem, geometry.window, builder.cpu
    is_plain = window.size in ((3, 3), (1, 3), (3, 1)) and window.strides == (1, 1)
    arithmetic, inputs = geometry.arithmetic, geometry.inputs
    is_words = arithmetic.operand == "int16" and inputs % 2 == 0 and inputs <= MAX_INTEGER_CHANNELS
    if not is_plain or problem.groups != 1 or not (arithmetic == FLOAT32 or is_words):
        return
    ways = [False] * (not builder.computation.options.smallest)
    ways += [True] * (not is_words and problem.weight.dtype == "float32")
    sides = (2,) if is_words else (4, 2)
    plans = [
        _plan(geometry, side, on_the_fly, cpu, Choices()) for side in sides for on_the_fly in ways
    ]

    def cost(plan: _Plan) -> float:
        size = plan.points * plan.steps * geometry.outputs * 4
        is_fixed = isinstance(product(geometry.pixels[1:]), int) or geometry.taps == 3
        # Only plain filters allow a direct variant, for an image that the dilation outgrows.
        is_at_risk = not is_fixed and max(window.dilations) >= _WIDE_DILATION
        if plan.chunk or (size < _LARGE_FILTER_BYTES and not is_at_risk) or True not in ways:
            return plan.cycles(cpu)
        # With no small image in sight, the filters would still have to be read for one.
        return plan.cycles(cpu) * (_SIZE_HANDICAP if is_fixed else _DYNAMIC_HANDICAP)

    for plan in sorted(plans, key=cost):
        name = f"winograd{plan.side}{arithmetic}{' on the fly' * bool(plan.chunk)}"
        emit = partial(_emit, geometry, plan.side, bool(plan.chunk))
        # A small gain is not worth the lost digits.
        yield (name, emit), cost(plan) / max(0.9 * direct.cycles(geometry, cpu), 1)


def _plan(geometry: Geometry, side: int, on_the_fly: bool, cpu: Cpu, choices: Choices) -> _Plan:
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
    is_dynamic = not isinstance(plan.tiles, int)
    if is_dynamic and filter_bytes < _LARGE_FILTER_BYTES:  # so that a small image has several too
        most = min(most, _TILES_TO_HIDE_MEMORY // 2 // tile.rows)
    # Only a large image would repay transforming large filters into the arena.
    is_at_risk = on_the_fly and is_dynamic and filter_bytes >= _LARGE_FILTER_BYTES
    is_private = choices.flag("private", count >= most * _MIN_PRIVATE_BLOCKS and not is_at_risk)
    if not is_private:
        # A block's results must stay in L2 until the output transform, as its inputs stream by.
        in_l2 = cpu.l2_bytes // 4 // (plan.points * tile.columns * 4)
        most = min(most * _MIN_PRIVATE_BLOCKS, max(in_l2, _TILES_TO_HIDE_MEMORY) // tile.rows)
    if isinstance(plan.tiles, int):
        most = -(-count // -(-count // most))
    shares = (-(-count // blocks) for blocks in (1, 2, 4, 8, 16))
    most = choose_block(choices, most, [n for n in (*shares, 1, 2) if n <= min(count, 4 * most)])
    fetches = choices.flag("fetch panels", True)
    chunk = 0
    if on_the_fly:
        room = max(cpu.l2_bytes // 4 // (plan.points * tile.columns * 4), _MIN_CHUNK)
        chunk = next((n for n in range(room, room // 2, -1) if plan.steps % n == 0), plan.steps)
    return _Plan(geometry, side, tile, most * tile.rows, is_private, fetches, chunk)


def _emit(geometry: Geometry, side: int, on_the_fly: bool, builder: KernelBuilder) -> None:
    plan = _plan(geometry, side, on_the_fly, builder.cpu, builder.choices)
    store_channels_last(builder, geometry.x)
    pixels = product(geometry.pixels)
    is_small: Extent = 0
    # Along one axis the filters only double, which no small input has to wait long for.
    if on_the_fly and geometry.taps > 3 and not isinstance(product(geometry.pixels[1:]), int):
        is_small = is_at_most(pixels, _SMALL_IMAGE * (_IN_ARENA_PASSES if plan.is_private else 1))
        direct_share = _MAX_PERCENT_OF_PRODUCTS * geometry.taps * product(geometry.pixels[1:])
        is_wasteful = is_at_most(direct_share, 100 * plan.points * product(plan.grid[1:]))
        is_small = maximum(is_small, is_wasteful)
        with builder.only_if(is_small), builder.untuned(tile=str(plan.tile)):
            direct.emit_in_place(geometry, builder, is_small=True)
    with builder.only_if(1 - is_small):
        _emit_kernels(plan, builder)


def _filters(plan: _Plan, builder: KernelBuilder) -> Argument:
    """Return the filters, which are transformed unless each task is to do that for itself."""
    geometry, columns = plan.geometry, plan.tile.columns
    panels = ceil_div(geometry.outputs, columns)
    shape = (panels, plan.points, plan.steps, columns)
    if not plan.chunk:
        packing = TransformedFilters(geometry.arithmetic, plan.sides, columns)
        return builder.packed(geometry.problem.weight, packing, geometry.arithmetic.dtype, shape)
    packed = direct.packed_filters(builder, geometry, columns, (1, 2, 3), geometry.taps)
    packed = replace(packed, shape=(panels, geometry.taps, plan.steps, columns))
    if not plan.is_private:
        return packed
    # Each of the many tasks reads all the filters, so one kernel transforms them for all.
    transformed = builder.temporary("float32", shape)
    with builder.kernel(f"winograd{plan.side} filters") as evaluator:
        source, target = builder.memory(packed), builder.memory(transformed)
        with evaluator.kernel.tasks(panels * plan.steps) as task:
            panel, step = unravel(task, (panels, plan.steps))
            _transform_filters(plan, source, (panel, step), target, lambda p: (panel, p, step))
    return transformed


def _transform_filters(
    plan: _Plan, source: Memory, at: Shape, target: Memory, place: Callable[[int], Shape]
) -> None:
    """Transform one input channel of a panel. `place` gives the row of `target` for each point."""
    (panel, step), size = at, plan.geometry.window.size

    def vector(column: Extent, lanes: Lanes) -> None:
        both_axes(
            partial(filter_transform, plan.side),
            size,
            lambda p, q: source.read((panel, p * size[1] + q, step, column), lanes),
            lambda i, j, value: target.write(
                (*place(i * plan.across[1] + j), column), value, lanes
            ),
        )

    source.kernel.vectors(plan.tile.columns, plan.tile.width, vector)


def _emit_kernels(plan: _Plan, builder: KernelBuilder) -> None:
    geometry, tile, arithmetic = plan.geometry, plan.tile, plan.geometry.arithmetic
    panels, blocks = ceil_div(geometry.outputs, tile.columns), ceil_div(plan.tiles, plan.block)
    filters = _filters(plan, builder)
    name = f"winograd{plan.side}{arithmetic} {tile} block {plan.block}"
    name += " on the fly" * bool(plan.chunk)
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
        self._length, self._chunk = plan.steps, None
        if plan.chunk and not plan.is_private:
            self._length = plan.chunk  # with a spare channel, for the cache's sets
            self._chunk = Memory.scratch(
                k, "float32", (plan.points, plan.chunk + 1, plan.tile.columns)
            )

    def emit(self, block: Extent, stored_as: Extent, panel: Extent) -> None:
        k, plan, tile = self._kernel, self._plan, self._plan.tile
        count = k.let(_tiles_in(plan, block), plan.block)
        groups = ceil_div(count, tile.rows)
        with k.loop(plan.steps // self._length) as part:
            if chunk := self._chunk:
                with k.loop(self._length) as step:
                    source = panel, part * self._length + step
                    _transform_filters(plan, self._filters, source, chunk, lambda p: (p, step))
            with (
                k.loop(plan.points) as point,
                k.loop(groups, last=plan.block // tile.rows - 1) as group,
            ):
                at, remaining = (panel, point, part), count - group * tile.rows
                prefetch = self._prefetch(at, group, groups) if plan.fetches_panels else None
                filters = self._chunk or self._filters
                if can_share(plan.geometry.arithmetic, filters, plan.tiles, self._length):
                    self._call_microkernel(stored_as, at, group, prefetch, remaining)
                else:
                    emit = partial(self._multiply, stored_as, at, group, prefetch)
                    for_height(k, tile, plan.tiles, remaining, emit, max(tile.rows // 2, 1))
        with k.loop(count, last=plan.block - 1) as slot:
            self._transform_back(block * plan.block + slot, slot, panel)

    def _call_microkernel(
        self, block: Extent, at: Shape, group: Extent, prefetch: Prefetch | None, height: Extent
    ) -> None:
        (panel, point, part), plan, steps = at, self._plan, self._length
        first, filters = group * plan.tile.rows, self._chunk or self._filters
        rows = [
            self._inputs.position((block, point, (first + r) * plan.geometry.inputs + part * steps))
            for r in range(plan.tile.rows)
        ]
        start = filters.position((point, 0, 0) if self._chunk else (panel, point, 0, 0))
        results, row_stride = self._results, product(self._results.shape[1:])
        sums = Sums(results, results.position((first, point, 0)), row_stride, height, part)
        operands = Operands(steps, self._inputs, rows, start, prefetch)
        call_microkernel(filters, plan.tile, [operands], 1, sums)

    def _multiply(
        self, block: Extent, at: Shape, group: Extent, prefetch: Prefetch | None, tile: Tile
    ) -> None:
        (panel, point, part), steps = at, self._length
        first, channels = group * self._plan.tile.rows, self._plan.geometry.inputs
        k, arithmetic = self._kernel, self._plan.geometry.arithmetic

        def read(r: int, channel: Extent, lanes: Lanes) -> Value:
            position = (first + r) * channels + part * steps + channel
            return self._inputs.read((block, point, position), lanes)

        def right(step: Extent, column: Extent, lanes: Lanes) -> Value:
            if self._chunk:
                return self._chunk.read((point, step, column), lanes)
            return self._filters.read((panel, point, step, column), lanes)

        acc = Accumulators(k, arithmetic, tile, steps)
        with k.when(k.less(0, part)):
            acc.add_tile(lambda r, j, lanes: self._results.read((first + r, point, j), lanes))
        fetch = prefetch.start() if prefetch else None
        acc.add(steps, lambda r, step: arithmetic.read(k, partial(read, r), step), right, fetch)
        acc.store(self._results, lambda r, column: (first + r, point, column))

    def _prefetch(self, at: Shape, group: Extent, groups: Extent) -> Prefetch:
        """Fetch the next point's filters, or on the fly a share of the next chunk's."""
        (panel, point, part), plan, steps = at, self._plan, self._length
        if not self._chunk:
            following = self._filters.position((panel, point + 1, 0, 0))
            return next_panel(self._filters, following, steps, group, groups, plan.tile)
        taps = plan.geometry.taps
        share = plan.points // taps  # the points that fetch one tap between them
        panel, part = unravel(panel * (plan.steps // steps) + part + 1, (2, plan.steps // steps))
        following = self._filters.position(
            (panel, minimum(point // share, taps - 1), part * steps, 0)
        )
        position = point % share * groups + group
        return next_panel(self._filters, following, steps, position, share * groups, plan.tile)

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
