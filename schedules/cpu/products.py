"""The loops around the register tile, shared by matrix products and direct convolutions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

from ...targets.cpu import Cpu
from ..symbolic import Extent, ceil_div, estimate, minimum, unravel
from .kernel import CACHE_LINE, Kernel, Lanes
from .memory import Memory
from .tiles import UNROLL, MultiplyAdd, Sums, Tile, for_height, register_tiles
from .values import Value, item_bytes

# Past this depth the epilogue is so small a part that a loop serves, and builds quicker.
_DEEPEST_UNROLLED_EPILOGUE = 512
# Fewer tasks than this leave threads idle while the last ones finish.
_FEWEST_TASKS = 16
# A panel that is used for this many rows arrives from memory in less time than they take.
_ROWS_TO_HIDE_MEMORY = 48


@dataclass(frozen=True)
class Product:
    """`batches` results of `rows` by `columns`, each element a sum of `depth` terms."""

    batches: Extent
    rows: Extent
    columns: Extent
    depth: Extent
    dtype: str
    row_bytes: Extent  # how much of the left operand each further row brings into the cache
    multiply_add: MultiplyAdd = Value.fma

    @property
    def flops(self) -> Extent:
        return 2 * self.batches * self.rows * self.columns * self.depth

    def cycles(self, cpu: Cpu) -> Extent:
        """With few rows, reading the weights takes as long as two more."""
        width = cpu.vector_bytes // item_bytes(self.dtype)
        return self.batches * (self.rows + 2) * ceil_div(self.columns * (self.depth + 4), 2 * width)


@dataclass(frozen=True)
class Blocking:
    """A task is up to `tiles` tiles of rows, against one panel or against all of them."""

    tile: Tile
    tiles: int
    all_panels: bool

    def __str__(self) -> str:
        return f"{self.tile} block {self.tiles * self.tile.rows}x{'all' if self.all_panels else 1}"


@dataclass(frozen=True)
class Segment:
    """A stretch of the reduction over which `read(row of the tile, step)` is a plain load."""

    start: Extent
    depth: Extent
    read: Callable[[int, Extent], Value]


# Given the rows of a tile, yields each segment from inside the loops that repeat it.
Feed: TypeAlias = Callable[[Sequence[Extent]], Iterator[Segment]]


def blockings(product: Product, cpu: Cpu) -> Iterator[Blocking]:
    """Keep the weights in L2 and stream the rows if they fit, or else the other way round."""
    rows = estimate(product.rows)
    weight_bytes = estimate(product.columns * product.depth) * item_bytes(product.dtype)
    for tile in register_tiles(cpu, product.dtype, product.rows, product.columns):
        count = max(-(-rows // tile.rows), 1)
        fitting = cpu.l2_bytes // 2 // max(estimate(product.row_bytes), 1)
        most = max(fitting, _ROWS_TO_HIDE_MEMORY) // tile.rows
        if isinstance(product.rows, int):
            most = -(-count // -(-count // most))
        by_panel, by_rows = Blocking(tile, most, False), Blocking(tile, 1, True)
        fits = weight_bytes <= cpu.l2_bytes // 2
        if fits and count * estimate(product.batches) >= _FEWEST_TASKS:
            yield from (by_rows, by_panel)
        else:
            yield from (by_panel, by_rows)


@dataclass(frozen=True)
class Multiplication:
    """Writes a product's tasks.

    `panels` is `[matrices, panels, depth, columns]`, and `matrix(batch)` says which a batch uses.
    `left(batch, first row, rows)` readies a task's rows. `finish(batch, row, column, sums, lanes)`
    takes the results.
    """

    kernel: Kernel
    product: Product
    blocking: Blocking
    panels: Memory
    matrix: Callable[[Extent], Extent]
    left: Callable[[Extent, Extent, Extent], Feed]
    finish: Callable[[Extent, Extent, Extent, Value, Lanes], None]

    def write(self) -> None:
        k, product, blocking, tile = self.kernel, self.product, self.blocking, self.blocking.tile
        tiles, panels = ceil_div(product.rows, tile.rows), self.panels.shape[1]
        grid = (
            product.batches,
            ceil_div(tiles, blocking.tiles),
            1 if blocking.all_panels else panels,
        )
        spill = Memory.scratch(k, product.dtype, (tile.rows, tile.columns))
        with k.tasks(grid[0] * grid[1] * grid[2]) as task:
            batch, block, chosen = map(k.let, unravel(task, grid), (n - 1 for n in grid))
            first = block * blocking.tiles
            count = k.let(minimum(tiles - first, blocking.tiles), blocking.tiles)
            if tiles % blocking.tiles == 0:
                count = blocking.tiles
            height = minimum(product.rows - first * tile.rows, blocking.tiles * tile.rows)
            feed = self.left(batch, first * tile.rows, height)

            def columns(panel: Extent, width: Extent) -> None:
                with k.loop(count) as position:
                    place = _Place(batch, panel, width, first + position, position, count)
                    self._rows(place, feed, spill)

            if blocking.all_panels:
                self._all_panels(columns)
            else:
                self._one_panel(chosen, columns)

    def _all_panels(self, columns: Callable[[Extent, Extent], None]) -> None:
        k, total, size = self.kernel, self.product.columns, self.blocking.tile.columns
        if not isinstance(total, int):
            with k.loop(ceil_div(total, size)) as panel:
                self._one_panel(panel, columns)
            return
        if total >= size:
            with k.loop(total // size) as panel:
                columns(panel, size)
        if total % size:
            columns(total // size, total % size)

    def _one_panel(self, panel: Extent, columns: Callable[[Extent, Extent], None]) -> None:
        k, total, size = self.kernel, self.product.columns, self.blocking.tile.columns
        if not isinstance(total, int):
            columns(panel, k.let(minimum(total - panel * size, size), size))
            return
        k.branch(
            k.less(panel, total // size),
            lambda: columns(k.let(panel, total // size - 1), size),
            lambda: columns(total // size, total % size),
        )

    def _rows(self, place: _Place, feed: Feed, spill: Memory) -> None:
        """Compute one tile, with code of its own for each height that the last one may have."""
        k, product, tile = self.kernel, self.product, self.blocking.tile
        rows, first = product.rows, place.tile * tile.rows
        if isinstance(place.width, int):
            tile = replace(tile, vectors=-(-place.width // tile.width))
        is_static = isinstance(rows, int) and isinstance(place.width, int)
        is_direct = is_static and estimate(product.depth) <= _DEEPEST_UNROLLED_EPILOGUE

        def write(tile: Tile) -> None:
            start = k.let(first, rows - tile.rows)
            indices = [start + r for r in range(tile.rows)]
            self._fetch_results(place, indices)
            sums = self._sums(place, tile, feed(indices))
            if not is_direct:
                sums.store(spill, lambda r, column: (r, column))
                return
            for row, vectors in zip(indices, sums.totals(), strict=True):
                self._finish_row(place, row, partial(_vector_at, vectors))

        for_height(k, tile, rows, rows - first, write)
        if not is_direct:
            with k.loop(minimum(rows - first, tile.rows), last=tile.rows - 1) as r:
                row = k.let(first + r, rows - 1)
                self._finish_row(place, row, lambda column, lanes: spill.read((r, column), lanes))

    def _sums(self, place: _Place, tile: Tile, segments: Iterator[Segment]) -> Sums:
        product, panels = self.product, self.panels
        sums = Sums(self.kernel, product.dtype, tile, product.multiply_add)
        matrix = self.matrix(place.batch)
        following = panels.position((matrix, place.panel + 1, 0, 0))
        for segment in segments:

            def right(
                step: Extent, column: Extent, lanes: Lanes, at: Extent = segment.start
            ) -> Value:
                return panels.read((matrix, place.panel, at + step, column), lanes)

            def fetch(step: Extent, at: Extent = segment.start) -> None:
                if not self.blocking.all_panels:
                    fetch_share(panels, following, place.position, place.count, at + step)

            sums.add(segment.depth, segment.read, right, fetch)
        return sums

    def _fetch_results(self, place: _Place, rows: Sequence[Extent]) -> None:
        """Ask for what the epilogue will touch: rows this far apart defeat the CPU's prefetcher."""
        k, tile = self.kernel, self.blocking.tile
        if self.blocking.all_panels:
            return
        per_line = CACHE_LINE // item_bytes(self.product.dtype)
        for row in rows:
            for offset in range(0, tile.columns, per_line):
                column = place.panel * tile.columns + offset
                zero = k.constant(0, self.product.dtype)
                k.prefetch_for(
                    partial(self.finish, place.batch, row, column, zero, k.lanes(1)), row
                )

    def _finish_row(
        self, place: _Place, row: Extent, sums: Callable[[Extent, Lanes], Value]
    ) -> None:
        k, tile = self.kernel, self.blocking.tile

        def body(column: Extent, lanes: Lanes) -> None:
            at = place.panel * tile.columns + column
            self.finish(place.batch, row, at, sums(column, lanes), lanes)

        if not isinstance(place.width, int):
            k.vectors(place.width, tile.width, body)
            return
        for start in range(0, place.width, tile.width):
            lanes = k.lanes(tile.width, min(place.width - start, tile.width))
            body(start + lanes.index, lanes)


@dataclass(frozen=True)
class _Place:
    batch: Extent
    panel: Extent
    width: Extent  # of the panel, in columns
    tile: Extent
    position: Extent  # of the tile in its block
    count: Extent  # of tiles in the block


def _vector_at(vectors: Sequence[Value], column: Extent, lanes: Lanes) -> Value:
    start = column - lanes.index
    assert isinstance(start, int)
    return vectors[start // lanes.width]


def fetch_share(
    panels: Memory, start: Extent, position: Extent, count: Extent, step: Extent
) -> None:
    """Prefetch the panel at `start` evenly while `count` tiles go over the present one.

    Weights come from main memory. This way they arrive while the arithmetic goes on.
    """
    *_, depth, columns = panels.shape
    assert isinstance(columns, int)
    turn_bytes = UNROLL * columns * item_bytes(panels.dtype)
    # When the count is not known, two tiles are assumed; the CPU's prefetcher fills any gaps.
    requests = -(-turn_bytes // (CACHE_LINE * (count if isinstance(count, int) else 2)))
    stride = ceil_div(columns, count)
    for request in range(requests):
        ahead = (position * depth + step) * stride + request * UNROLL * stride // requests
        panels.prefetch(start + ahead, level=2)
