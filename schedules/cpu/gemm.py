"""The loops around the microkernel, shared by matmuls and direct convolutions."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

from ...ir.symbolic import Extent, Shape, ceil_div, estimate, minimum
from ..emit.kernel import CACHE_LINE, Kernel, Lanes
from ..emit.memory import Memory
from ..emit.values import Value, item_bytes
from .arm_tiles import AnyAccumulators, accumulators
from .blocking import Blocking, Gemm
from .microkernel import Tile, for_height
from .prefetching import Prefetch, next_panel
from .shared_microkernel import Operands, Sums, call_microkernel, can_share

# Past this K the epilogue is so small a part that a loop serves, and builds quicker.
_MAX_K_FOR_UNROLLED_EPILOGUE = 512
# So many tiles share a narrow panel that is widened beforehand. Fewer wait for memory anyway.
_MIN_TILES_TO_SHARE_WIDENING = 3
# In an iteration of the K loop. More would be for rows with wide gaps, which no one reads.
_MAX_ROW_REQUESTS = 4


@dataclass(frozen=True)
class KRange:
    """A range of K over which `read(row of the tile, step)` is a plain load."""

    start: Extent
    k_size: Extent
    read: Callable[[int, Extent], Value]
    memory: Memory | None = None  # of the rows, if they are in one
    positions: Sequence[Extent] = ()  # at which they start there
    stride: Extent | None = None  # between them, if they are evenly spaced


# Given the rows of a tile, yields each range of K from inside the loops that repeat it.
Feed: TypeAlias = Callable[[Sequence[Extent]], Iterator[KRange]]
# Reads a sum by its row and column in the tile.
_Stored: TypeAlias = Callable[[Extent, Extent, Lanes], Value]


@dataclass(frozen=True)
class GemmEmitter:
    """Emits a GEMM's tasks.

    `panels` is `[matrices, panels, K, columns]`, and `matrix(batch)` says which a batch uses.
    `left(batch, first row)` readies a task's rows. `finish(batch, row, column, acc, lanes)`
    takes the results. Panels may be stored in a narrower dtype.
    """

    kernel: Kernel
    gemm: Gemm
    blocking: Blocking
    panels: Memory
    matrix: Callable[[Extent], Extent]
    left: Callable[[Extent, Extent], Feed]
    finish: Callable[[Extent, Extent, Extent, Value, Lanes], None]
    zero: Value | None  # the left operand's zero point
    dense_ranges: int = 0  # how many ranges of K there are, if each is a plain run of its `memory`
    # Fills scratch from a matrix, panel and step on. Then `panels` gives only their shape.
    pack: Callable[[Memory, Shape], None] | None = None

    def emit(self) -> None:
        k, blocking = self.kernel, self.blocking
        blocks = ceil_div(self.gemm.rows, blocking.tile.rows * blocking.tiles)
        grid = (self.gemm.batches, blocks, 1 if blocking.all_panels else self.panels.shape[1])
        with k.tasks(grid[0] * grid[1] * grid[2]) as task:
            if blocking.is_panel_major:
                batch, panel, block = k.unravel(task, (grid[0], grid[2], grid[1]))
            else:
                batch, block, panel = k.unravel(task, grid)
            self.emit_task(batch, block, panel)

    def emit_task(self, batch: Extent, block: Extent, chosen: Extent) -> None:
        k, gemm, blocking, tile = self.kernel, self.gemm, self.blocking, self.blocking.tile
        kept = blocking.tiles if blocking.slices > 1 else 1
        spill = Memory.scratch(k, gemm.dtype, (kept, tile.rows, tile.columns))
        tiles, first = ceil_div(gemm.rows, tile.rows), block * blocking.tiles
        count: Extent = blocking.tiles
        if tiles % blocking.tiles != 0:
            count = k.let(minimum(tiles - first, blocking.tiles), blocking.tiles)
        feed = self.left(batch, first * tile.rows)

        def columns(panel: Extent, width: Extent) -> None:
            with k.loop(blocking.slices) as part:
                wide = self._in_scratch(self.matrix(batch), panel, part)
                with k.loop(count) as position:
                    tile = first + position
                    place = Place(batch, panel, width, tile, position, count, part, wide)
                    self._rows(place, feed, spill)

        if blocking.all_panels:
            self._all_panels(columns)
        else:
            self._one_panel(chosen, columns)

    def _in_scratch(self, matrix: Extent, panel: Extent, part: Extent) -> Memory | None:
        """Pack a slice of a panel, or widen it once, since that takes the units that multiply."""
        k, panels, tile = self.kernel, self.panels, self.blocking.tile
        if self.pack:
            packed = Memory.scratch(k, self.gemm.dtype, (self._slice_steps, tile.columns))
            self.pack(packed, (matrix, panel, part * self._slice_steps))
            return packed
        if panels.dtype == self.gemm.dtype or self.blocking.tiles < _MIN_TILES_TO_SHARE_WIDENING:
            return None
        length, lanes = self._slice_steps, k.lanes(tile.width)
        wide = Memory.scratch(k, self.gemm.dtype, (length, tile.columns))
        with k.loop(length) as step:
            for offset in range(0, tile.columns, tile.width):
                column = offset + lanes.index
                stored = panels.read((matrix, panel, part * length + step, column), lanes)
                wide.write((step, column), self.gemm.arithmetic.widened(stored), lanes)
        return wide

    def _all_panels(self, columns: Callable[[Extent, Extent], None]) -> None:
        k, total, size = self.kernel, self.gemm.columns, self.blocking.tile.columns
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
        k, total, size = self.kernel, self.gemm.columns, self.blocking.tile.columns
        if not isinstance(total, int):
            columns(panel, k.let(minimum(total - panel * size, size), size))
            return
        k.branch(
            k.less(panel, total // size),
            lambda: columns(k.let(panel, total // size - 1), size),
            lambda: columns(total // size, total % size),
        )

    def _rows(self, place: Place, feed: Feed, spill: Memory) -> None:
        """Compute one tile, with code of its own for each height that the last one may have."""
        k, gemm, tile = self.kernel, self.gemm, self.blocking.tile
        rows, first = gemm.rows, place.tile * tile.rows
        if isinstance(place.width, int):
            tile = replace(tile, vectors=-(-place.width // tile.width))
        is_static = isinstance(rows, int) and isinstance(place.width, int)
        slices = self.blocking.slices
        slot = place.position if slices > 1 else 0
        is_last = k.less(slices - 2, place.slice)
        is_short_k = estimate(gemm.steps) <= _MAX_K_FOR_UNROLLED_EPILOGUE
        is_direct = slices == 1 and is_static and is_short_k and not self.blocking.finishes_in_loop

        spacing = max(tile.rows // 2, 1) if gemm.has_many_rows else 2

        def emit(tile: Tile) -> None:
            sure = tile.rows if isinstance(rows, int) else max(tile.rows - spacing + 1, 1)
            start = k.let(first, rows - sure)
            indices = [start + r for r in range(tile.rows)]
            indices[sure:] = [k.let(minimum(row, rows - 1), rows - 1) for row in indices[sure:]]
            if isinstance(rows, int):
                with k.when(is_last):
                    self._fetch_results(place, indices)
            acc = self._accumulate(place, tile, feed(indices))
            with k.when(k.less(0, place.slice)):
                acc.add_tile(lambda r, column, lanes: spill.read((slot, r, column), lanes))
            if not is_direct:
                acc.store(spill, lambda r, column: (slot, r, column))
                return
            readers = [partial(_vector_at, vectors) for vectors in acc.totals()]
            self._finish_rows(place, indices, readers)

        height = k.let(minimum(rows - first, tile.rows), tile.rows)
        if not isinstance(rows, int) and self.blocking.fetches_results:
            with k.when(is_last), k.loop(height) as r:
                self._fetch_results(place, [k.let(first + r, rows - 1)])
        if self._shares_microkernel:
            self._call_microkernel(place, tile, height, feed, spill, slot)
        else:
            for_height(k, tile, rows, rows - first, emit, spacing)
        if is_direct:
            return
        with k.when(is_last):
            self._finish_in_loop(place, tile, height, partial(_spilled, spill, slot))

    @property
    def _shares_microkernel(self) -> bool:
        gemm, blocking = self.gemm, self.blocking
        if not self.dense_ranges or blocking.lookahead or self.pack:
            return False
        steps = gemm.steps // blocking.slices
        return can_share(gemm.arithmetic, self.panels, gemm.rows, steps, self.dense_ranges)

    def _call_microkernel(
        self, place: Place, tile: Tile, height: Extent, feed: Feed, spill: Memory, slot: Extent
    ) -> None:
        k, rows, slices = self.kernel, self.gemm.rows, self.blocking.slices
        first = k.let(place.tile * tile.rows, rows - 1)
        others = (k.let(minimum(first + r, rows - 1), rows - 1) for r in range(1, tile.rows))
        skipped, ahead = place.slice * self._slice_steps, self._panel_prefetch(place, tile)

        def operands(k_range: KRange) -> Operands:
            assert k_range.memory
            panel = self.matrix(place.batch), place.panel, k_range.start + skipped, 0
            return Operands(
                k_range.k_size // slices,
                k_range.memory,
                [position + skipped for position in k_range.positions],
                self.panels.position(panel),
                ahead.after(k_range.start // tile.unroll)
                if ahead
                else self._row_prefetch(place, k_range),
            )

        start, columns = spill.position((slot, 0, 0)), self.blocking.tile.columns
        ranges = map(operands, feed([first, *others]))
        sums = Sums(spill, start, columns, height, adds=place.slice, columns=place.width)
        call_microkernel(self.panels, tile, ranges, self.dense_ranges, sums)

    def _finish_in_loop(self, place: Place, tile: Tile, height: Extent, read: _Stored) -> None:
        """Run the epilogue on the first `height` rows of a tile whose sums are in memory."""
        k, rows, first = self.kernel, self.gemm.rows, place.tile * tile.rows
        # Narrow rows go in pairs, to have enough to interleave. An odd last row is done twice.
        together = 2 if tile.vectors <= 2 and tile.rows % 2 == 0 and rows != 1 else 1
        with k.loop(ceil_div(height, together)) as iteration:
            chosen = [k.let(minimum(iteration * together + i, height - 1)) for i in range(together)]
            self._finish_rows(
                place,
                [k.let(first + r, rows - 1) for r in chosen],
                [partial(read, r) for r in chosen],
            )

    def _accumulate(self, place: Place, tile: Tile, k_ranges: Iterator[KRange]) -> AnyAccumulators:
        gemm, panels = self.gemm, self.panels
        matrix = self.matrix(place.batch)
        slices = self.blocking.slices
        acc = accumulators(self.kernel, gemm.arithmetic, tile, gemm.steps // slices)
        skipped, ahead = place.slice * self._slice_steps, self._panel_prefetch(place, tile)
        fetch = ahead.start() if ahead else None
        if gemm.arithmetic.is_bytes:
            assert self.zero is not None
            share = self.zero.cast("int32") * -1 + gemm.arithmetic.origin
            totals = (matrix, place.panel, panels.shape[2] - 1)
            with self.kernel.when(self.kernel.less(place.slice, 1)):
                acc.add_tile(lambda r, j, lanes: panels.read((*totals, j), lanes) * share)
        for k_range in k_ranges:

            def right(
                step: Extent, column: Extent, lanes: Lanes, at: Extent = k_range.start + skipped
            ) -> Value:
                if place.wide:
                    return place.wide.read((at - skipped + step, column), lanes)
                offset, ahead = column - lanes.index, self.blocking.lookahead
                if ahead and offset * item_bytes(panels.dtype) % CACHE_LINE == 0:
                    later = panels.position((matrix, place.panel, at + step + ahead, offset))
                    panels.prefetch(later, level=1)
                stored = panels.read((matrix, place.panel, at + step, column), lanes)
                return gemm.arithmetic.widened(stored)

            def left(r: int, step: Extent, k_range: KRange = k_range) -> Value:
                return k_range.read(r, skipped + step)

            rows = None if fetch else self._row_prefetch(place, k_range)
            acc.add(k_range.k_size // slices, left, right, rows.start() if rows else fetch)
        return acc

    @property
    def _slice_steps(self) -> Extent:
        slices = self.blocking.slices
        return self.gemm.steps // slices if slices > 1 else self.panels.shape[2]

    def _panel_prefetch(self, place: Place, tile: Tile) -> Prefetch | None:
        if not self.blocking.fetches_panels:
            return None
        steps = self._slice_steps
        following = self.matrix(place.batch), place.panel, (place.slice + 1) * steps, 0
        start = self.panels.position(following)
        return next_panel(self.panels, start, steps, place.position, place.count, tile)

    def _row_prefetch(self, place: Place, k_range: KRange) -> Prefetch | None:
        """Each panel's K loop fetches its share of the next tile's rows."""
        tile, memory, stride = self.blocking.tile, k_range.memory, k_range.stride
        is_wanted = self.blocking.fetches_rows and isinstance(k_range.k_size, int)
        if not (is_wanted and memory and isinstance(stride, int)):
            return None
        length, iterations = tile.rows * stride, k_range.k_size // tile.unroll
        chances = estimate(self.panels.shape[1] * iterations)
        requests = -(-length * item_bytes(memory.dtype) // (CACHE_LINE * max(chances, 1)))
        if requests > _MAX_ROW_REQUESTS:
            return None
        step = -(-length // max(chances * requests, 1))
        whole = Prefetch(memory, k_range.positions[0] + length, step, requests)
        return whole.after(place.panel * iterations)

    def _fetch_results(self, place: Place, rows: Sequence[Extent]) -> None:
        """Ask for what the epilogue will touch: rows this far apart defeat the CPU's prefetcher."""
        k, tile = self.kernel, self.blocking.tile
        if not self.blocking.fetches_results:
            return
        per_line = CACHE_LINE // item_bytes(self.gemm.dtype)
        zero = k.constant(0, self.gemm.dtype)
        # Rows that are no whole number of lines start anywhere in one, and so reach into one more.
        last = [tile.columns - 1] if self.gemm.columns % per_line != 0 else []
        for row in rows:
            for offset in [*range(0, tile.columns, per_line), *last]:
                column = place.panel * tile.columns + offset
                epilogue = partial(self.finish, place.batch, row, column, zero, k.lanes(1))
                k.prefetch_for(epilogue, row)

    def _finish_rows(
        self,
        place: Place,
        rows: Sequence[Extent],
        acc: Sequence[Callable[[Extent, Lanes], Value]],
    ) -> None:
        k, tile = self.kernel, self.blocking.tile

        def finish(r: int, column: Extent, lanes: Lanes) -> None:
            at = place.panel * tile.columns + column
            self.finish(place.batch, rows[r], at, acc[r](column, lanes), lanes)

        if not isinstance(place.width, int):
            for r in range(len(rows)):
                k.vectors(place.width, tile.width, partial(finish, r))
            return
        starts = range(0, place.width, tile.width)
        vectors = [(i, k.lanes(tile.width, min(place.width - i, tile.width))) for i in starts]
        pieces = itertools.product(range(len(rows)), vectors)
        k.interleave([partial(finish, r, i + lanes.index, lanes) for r, (i, lanes) in pieces])


@dataclass(frozen=True)
class Place:
    batch: Extent
    panel: Extent
    width: Extent  # of the panel, in columns
    tile: Extent
    position: Extent  # of the tile in its block
    count: Extent  # of tiles in the block
    slice: Extent
    wide: Memory | None  # the slice of the panel, if it is in scratch


def _spilled(spill: Memory, slot: Extent, r: Extent, column: Extent, lanes: Lanes) -> Value:
    return spill.read((slot, r, column), lanes)


def _vector_at(vectors: Sequence[Value], column: Extent, lanes: Lanes) -> Value:
    start = column - lanes.index
    assert isinstance(start, int)
    return vectors[start // lanes.width]
