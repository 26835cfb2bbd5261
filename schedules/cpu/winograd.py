"""Winograd's 3x3 convolution, F(4x4, 3x3) and F(2x2, 3x3): 4 or 2.25 times fewer multiplications.

Each tile of the input is transformed into 36 or 16 points; at each point there is a matrix product
over the channels; and the products are transformed back into a tile of the output.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...targets.cpu import Cpu
from ..symbolic import Extent, Shape, ceil_div, estimate, minimum, product, round_up, unravel
from .arithmetic import FLOAT32, Arithmetic
from .draft import Draft, Schedule
from .evaluator import Evaluator
from .images import Geometry, PaddedImage, store_channels_last
from .kernel import CACHE_LINE, Lanes, both
from .memory import Memory
from .panels import to_panels
from .products import panel_fetcher
from .tiles import Sums, Tile, for_height, register_tiles
from .values import Value, item_bytes

# F(4, 3) interpolates at 0, +-A, +-B and infinity. These lose fewer digits than the usual 1 and 2,
# and with A * B = 1 they need no more operations.
_A, _B = 2 / 3, 3 / 2
# On integers only F(2, 3) is exact. Its filters are scaled to whole numbers, and the sums back.
_INTEGER_SCALE = 4
_MOST_INTEGER_CHANNELS = 2**31 // (_INTEGER_SCALE * 9 * 255 * 128)
# What one core reads from main memory in a cycle. Large transformed weights are bound by it.
_MEMORY_BYTES_PER_CYCLE = 4
# Both transforms of one point of one vector of channels, with their loads and stores.
_TRANSFORM_CYCLES = 3.5
# With this many blocks, threads can share them out whole and keep their transforms in cache.
_FEWEST_PRIVATE_BLOCKS = 8
# A panel that is used for this many tiles arrives from the shared cache before they are done.
_FEWEST_TILES_PER_BLOCK = 12


def _input_transform(d: Sequence[Value]) -> list[Value]:
    if len(d) == 4:
        return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]]
    squares = _A * _A + _B * _B
    result = [d[2].fma(-squares, d[0] + d[4])]
    for point, other in (_A, _B), (_B, _A):
        even, odd = d[2].fma(-other * other, d[4]), d[1].fma(-other * other, d[3])
        result += [odd.fma(point, even), odd.fma(-point, even)]
    return [*result, d[3].fma(-squares, d[1] + d[5])]


def _output_transform(m: Sequence[Value]) -> list[Value]:
    if len(m) == 4:
        return [m[0] + m[1] + m[2], m[1] - m[2] + m[3]]
    even_a, odd_a, even_b, odd_b = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + even_a + even_b,
        odd_a.fma(_A, odd_b * _B),
        even_a.fma(_A**2, even_b * _B**2),
        odd_a.fma(_A**3, odd_b.fma(_B**3, m[5])),
    ]


def _both_axes(
    transform: Callable[[Sequence[Value]], list[Value]],
    points: int,
    read: Callable[[int, int], Value],
    write: Callable[[int, int, Value], None],
) -> None:
    rows = [transform([read(i, j) for j in range(points)]) for i in range(points)]
    for j, column in enumerate(zip(*rows, strict=True)):
        for i, value in enumerate(transform(column)):
            write(i, j, value)


@dataclass(frozen=True)
class TransformedFilters:
    """`weight [O, 3, 3, C]` as `[panels, points, steps over C, columns]`."""

    arithmetic: Arithmetic
    side: int
    columns: int

    def __call__(self, weight: NDArray[Any]) -> NDArray[Any]:
        if self.side == 2:
            g = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
        else:
            points = [0, _A, -_A, _B, -_B]
            scales = [np.prod([p - other for other in points if other != p]) for p in points]
            rows = [[1 / s, p / s, p * p / s] for p, s in zip(points, scales, strict=True)]
            g = np.array([*rows, [0, 0, 1]])
        inputs = weight.shape[-1]
        panels = to_panels(weight.reshape(len(weight), -1).T, self.columns)
        taps = panels.reshape(len(panels), 9, inputs * self.columns)
        scale = _INTEGER_SCALE if self.arithmetic.unit > 1 else 1
        transformed = (scale * np.kron(g, g)) @ taps
        return self.arithmetic.rows(transformed.reshape(len(panels), -1, 1, inputs, self.columns))


@dataclass(frozen=True)
class _Plan:
    geometry: Geometry
    side: int  # of a tile of the output
    tile: Tile  # in registers: image tiles by output channels
    block: int  # image tiles in a task
    is_private: bool  # whether a task transforms its own input, or an earlier kernel does all

    @property
    def points(self) -> int:
        return (self.side + 2) ** 2

    @property
    def grid(self) -> Shape:
        images, rows, columns = self.geometry.pixels
        return images, ceil_div(rows, self.side), ceil_div(columns, self.side)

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

    def cycles(self) -> float:
        tiles, inputs, outputs = estimate(self.tiles), self.steps, self.geometry.outputs
        products = self.points * inputs * self.tile.cycles(tiles, outputs)
        weights = self.points * inputs * outputs * 4 / _MEMORY_BYTES_PER_CYCLE
        vectors = -(-inputs // self.tile.width) + -(-outputs // self.tile.width)
        return max(products, weights) + tiles * self.points * vectors * _TRANSFORM_CYCLES


def candidates(geometry: Geometry, cpu: Cpu) -> Iterator[Schedule]:
    """Yield the variants that the cost model expects to beat a direct convolution."""
    problem, window = geometry.problem, geometry.window
    is_plain = (window.size, window.strides, window.dilations) == ((3, 3), (1, 1), (1, 1))
    arithmetic, inputs = geometry.arithmetic, geometry.inputs
    is_words = arithmetic.unit == 2 and inputs % 2 == 0 and inputs <= _MOST_INTEGER_CHANNELS
    if not is_plain or problem.groups != 1 or not (arithmetic == FLOAT32 or is_words):
        return
    pixels = estimate(product(geometry.pixels))
    tile = register_tiles(cpu, arithmetic, pixels, geometry.outputs)[0]
    sides = (2,) if is_words else (4, 2)
    direct = 9 * inputs // arithmetic.unit * tile.cycles(pixels, geometry.outputs)
    for plan in sorted((_plan(geometry, side, cpu) for side in sides), key=_Plan.cycles):
        if plan.cycles() < 0.9 * direct:  # a small gain is not worth the larger weights
            yield partial(_write, plan)


def _plan(geometry: Geometry, side: int, cpu: Cpu) -> _Plan:
    plan = _Plan(geometry, side, Tile(1, 1, 1), 1, False)
    tile = register_tiles(cpu, geometry.arithmetic, plan.tiles, geometry.outputs)[0]
    count = max(-(-estimate(plan.tiles) // tile.rows), 1)
    fitting = cpu.l2_bytes // 2 // (plan.points * plan.steps * 4)
    most = -(-max(fitting, _FEWEST_TILES_PER_BLOCK) // tile.rows)
    is_private = count >= most * _FEWEST_PRIVATE_BLOCKS
    if not is_private:
        most *= _FEWEST_PRIVATE_BLOCKS
    if isinstance(plan.tiles, int):
        most = -(-count // -(-count // most))
    return replace(plan, tile=tile, block=most * tile.rows, is_private=is_private)


def _write(plan: _Plan, draft: Draft) -> None:
    geometry, problem, tile = plan.geometry, plan.geometry.problem, plan.tile
    arithmetic = geometry.arithmetic
    store_channels_last(draft, geometry.x)
    panels, blocks = ceil_div(geometry.outputs, tile.columns), ceil_div(plan.tiles, plan.block)
    packing = TransformedFilters(arithmetic, plan.side, tile.columns)
    shape = (panels, plan.points, plan.steps, tile.columns)
    filters = draft.packed(problem.weight, packing, arithmetic.dtype, shape)
    name = f"winograd{plan.side}{arithmetic} {tile} block {plan.block}"
    cycles = plan.tiles * (plan.points * plan.steps * geometry.outputs // (2 * tile.width))

    if plan.is_private:
        with draft.kernel(name, geometry.flops, cycles) as evaluator:
            k, image = evaluator.kernel, PaddedImage(draft, evaluator, geometry)
            inputs = Memory.scratch(k, arithmetic.operand, (1, plan.points, plan.point_stride))
            writer = _Products(plan, evaluator, draft, inputs, draft.memory(filters))
            with k.tasks(blocks) as block:
                with k.loop(_tiles_in(plan, block), last=plan.block - 1) as t:
                    _transform_tile(plan, image, block * plan.block + t, inputs, 0, t)
                with k.loop(panels) as panel:
                    writer.write(block, 0, panel)
        return

    shared = draft.temporary(arithmetic.operand, (blocks, plan.points, plan.point_stride))
    with draft.kernel(f"winograd{plan.side} input") as evaluator:
        image = PaddedImage(draft, evaluator, geometry)
        with evaluator.kernel.tasks(plan.tiles) as t:
            _transform_tile(plan, image, t, draft.memory(shared), t // plan.block, t % plan.block)
    with draft.kernel(name, geometry.flops, cycles) as evaluator:
        writer = _Products(plan, evaluator, draft, draft.memory(shared), draft.memory(filters))
        with evaluator.kernel.tasks(blocks * panels) as task:
            block, panel = unravel(task, (blocks, panels))
            writer.write(block, block, panel)


def _tiles_in(plan: _Plan, block: Extent) -> Extent:
    return minimum(plan.tiles - block * plan.block, plan.block)


def _transform_tile(
    plan: _Plan, image: PaddedImage, tile: Extent, inputs: Memory, block: Extent, slot: Extent
) -> None:
    k, geometry, across = inputs.kernel, plan.geometry, plan.side + 2
    n, *corner = unravel(tile, plan.grid)
    ys, xs = (
        [
            k.let(geometry.cell(axis, corner[axis] * plan.side, 0), signed=True) + i
            for i in range(across)
        ]
        for axis in (0, 1)
    )
    # The last tile may reach past the padding too, so both ends are always tested.
    rows, columns = (
        [both(k.less(-1, cell), k.less(cell, extent)) for cell in cells]
        for cells, extent in zip((ys, xs), geometry.problem.x.shape[1:3], strict=True)
    )
    starts = [
        [image.start((n, y, x), both(row, column)) for x, column in zip(xs, columns, strict=True)]
        for y, row in zip(ys, rows, strict=True)
    ]

    def channels(channel: Extent, lanes: Lanes) -> None:
        at = slot * geometry.inputs + channel
        _both_axes(
            _input_transform,
            across,
            lambda i, j: image.memory.load(starts[i][j] + channel, lanes),
            lambda i, j, value: inputs.write((block, i * across + j, at), value, lanes),
        )

    k.vectors(geometry.inputs, k.width(inputs.dtype), channels)


class _Products:
    """Takes a block of transformed tiles through one panel of filters, and on to the output."""

    def __init__(
        self, plan: _Plan, evaluator: Evaluator, draft: Draft, inputs: Memory, filters: Memory
    ) -> None:
        self._plan, self._inputs, self._filters = plan, inputs, filters
        self._kernel = k = evaluator.kernel
        self._finish = draft.epilogue(evaluator)
        # One spare point, so that the tiles of a block fall in different cache sets.
        self._sums = Memory.scratch(
            k, filters.dtype, (plan.block, plan.points + 1, plan.tile.columns)
        )
        self._pixels = Memory.scratch(k, filters.dtype, (plan.side, plan.side, plan.tile.columns))

    def write(self, block: Extent, stored_as: Extent, panel: Extent) -> None:
        k, plan, tile = self._kernel, self._plan, self._plan.tile
        count = k.let(_tiles_in(plan, block), plan.block)
        groups = ceil_div(count, tile.rows)
        with (
            k.loop(plan.points) as point,
            k.loop(groups, last=plan.block // tile.rows - 1) as group,
        ):
            write = partial(self._multiply, stored_as, panel, point, group, groups)
            for_height(k, tile, plan.tiles, count - group * tile.rows, write)
        with k.loop(count, last=plan.block - 1) as slot:
            self._transform_back(block * plan.block + slot, slot, panel)

    def _multiply(
        self, block: Extent, panel: Extent, point: Extent, group: Extent, groups: Extent, tile: Tile
    ) -> None:
        first, depth = group * self._plan.tile.rows, self._plan.geometry.inputs
        following = self._filters.position((panel, point + 1, 0, 0))
        k, arithmetic = self._kernel, self._plan.geometry.arithmetic

        def read(r: int, channel: Extent, lanes: Lanes) -> Value:
            return self._inputs.read((block, point, (first + r) * depth + channel), lanes)

        sums = Sums(k, arithmetic, tile)
        sums.add(
            self._plan.steps,
            lambda r, step: arithmetic.read(k, partial(read, r), step),
            lambda channel, column, lanes: self._filters.read(
                (panel, point, channel, column), lanes
            ),
            panel_fetcher(self._filters, following, self._plan.steps, group, groups),
        )
        sums.store(self._sums, lambda r, column: (first + r, point, column))

    def _transform_back(self, tile: Extent, slot: Extent, panel: Extent) -> None:
        k, plan, side = self._kernel, self._plan, self._plan.side
        size, width, outputs = plan.tile.columns, plan.tile.width, plan.geometry.outputs

        def transform(column: Extent, lanes: Lanes) -> None:
            _both_axes(
                _output_transform,
                side + 2,
                lambda i, j: self._sums.read((slot, i * (side + 2) + j, column), lanes),
                lambda i, j, value: self._pixels.write((i, j, column), value, lanes),
            )

        k.vectors(size, width, transform)
        n, top, left = map(k.let, unravel(tile, plan.grid), (extent - 1 for extent in plan.grid))
        _, rows, columns = plan.geometry.pixels

        def finish(panel: Extent, channels: int) -> None:
            with (
                k.loop(minimum(rows - top * side, side), last=side - 1) as i,
                k.loop(minimum(columns - left * side, side), last=side - 1) as j,
            ):
                y, x = k.let(top * side + i, rows - 1), k.let(left * side + j, columns - 1)
                for start in range(0, channels, width):
                    lanes = k.lanes(width, min(channels - start, width))
                    value = self._pixels.read((i, j, start + lanes.index), lanes)
                    if not value.is_float:
                        value >>= _INTEGER_SCALE.bit_length() - 1
                    self._finish((n, y, x, panel * size + start + lanes.index), value, lanes)

        k.branch(
            k.less(panel, outputs // size),
            lambda: finish(k.let(panel, outputs // size - 1), size),
            lambda: finish(outputs // size, outputs % size),
        )
