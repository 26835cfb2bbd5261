"""The float32 microkernel as a subroutine, for GEMMs with dynamic rows.

Such a GEMM needs code for several heights of its last tile, which is most of the time to build it.
Here that code takes its sizes as arguments, and its operands from an indirection buffer.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...ir.symbolic import Extent, Symbol, at_most, estimate
from ..emit.kernel import Kernel, Lanes
from ..emit.memory import Memory
from ..emit.subroutines import Subroutine
from ..emit.sums import GEMM_BLOCKS
from ..emit.values import Value
from .arithmetic import FLOAT32, Arithmetic
from .microkernel import Accumulators, Tile, for_height
from .prefetching import Prefetch

# With fewer steps of K than this in a call, or in one of its ranges, the tables cost over 2%.
_MIN_STEPS, _MIN_RANGE = 128, 64
# Of the heights of a last tile. They are built once, so they can be close.
_SPACING = 2
# An entry of the indirection buffer has these positions, and then each row's.
_PANEL, _PREFETCH, _ROWS = range(3)


def can_share(
    arithmetic: Arithmetic, panels: Memory, rows: Extent, steps: Extent, ranges: int = 1
) -> bool:
    """One call would take so many `steps`, in so many `ranges`."""
    is_plain = arithmetic == FLOAT32 and panels.dtype == "float32"
    is_long = estimate(steps) >= max(_MIN_STEPS, ranges * _MIN_RANGE)
    return is_plain and is_long and not isinstance(rows, int)


@dataclass(frozen=True)
class _Microkernel(Subroutine):
    tile: Tile
    columns: int  # of a panel, which a tile may not fill
    # The steps of a range of K that make no whole iteration. With None, K may be any length.
    rest: int | None
    requests: int  # prefetches in an iteration

    name = "microkernel"
    parameters = (
        *(Symbol(x, signed=True) for x in ("table", "left", "panels", "fetched", "results")),
        *map(Symbol, ("ranges", "length", "height", "row_stride", "fetch_stride", "adds")),
    )

    @property
    def scratch_bytes(self) -> int:
        """For the blocks of a long sum, at each height. A low tile has copies of its sums."""
        tile, heights = self.tile, self.tile.rows // _SPACING + 1
        return 0 if self.rest is not None else heights * tile.rows * tile.unroll * tile.columns * 4

    def emit(self, kernel: Kernel, *arguments: Extent) -> None:
        k, (address, *addresses) = kernel, map(kernel.index, arguments[:5])
        ranges, length, height, row_stride, fetch_stride, adds = arguments[5:]
        k_size = length if self.rest is None else length * self.tile.unroll + self.rest
        steps = ranges * k_size if self.rest is None else GEMM_BLOCKS.plain
        table = Memory.at(k, address, "int64", (ranges, _ROWS + self.tile.rows))
        left, panels, fetched = (Memory.at(k, x, "float32", ()) for x in addresses[:3])
        results = Memory.at(k, addresses[3], "float32", (self.tile.rows, row_stride))

        def add_range(acc: Accumulators, rows: int, entry: Extent) -> None:
            at = [k.let(table.read((entry, i)), signed=True) for i in range(_ROWS + rows)]

            def element(r: int, step: Extent) -> Value:
                return FLOAT32.read(k, lambda i, lanes: left.load(at[_ROWS + r] + i, lanes), step)

            def right(step: Extent, column: Extent, lanes: Lanes) -> Value:
                return panels.load(at[_PANEL] + step * self.columns + column, lanes)

            fetch = Prefetch(fetched, at[_PREFETCH], fetch_stride, self.requests).start()
            acc.add(k_size, element, right, fetch)

        def multiply(tile: Tile) -> None:
            acc = Accumulators(k, FLOAT32, tile, steps)
            with k.loop(ranges) as entry:
                add_range(acc, tile.rows, entry)
            with k.when(k.less(0, adds)):
                acc.add_tile(lambda r, column, lanes: results.read((r, column), lanes))
            acc.store(results, lambda r, column: (r, column))

        for_height(k, self.tile, height, height, multiply, _SPACING)


class SharedMicrokernel:
    """Lists up to `ranges` ranges of K, all of one length, for one tile, and multiplies them."""

    def __init__(self, panels: Memory, tile: Tile, ranges: int) -> None:
        self._panels, self._tile, k = panels, tile, panels.kernel
        self._table = Memory.scratch(k, "int64", (ranges, _ROWS + tile.rows))
        self._count = k.variable("int64", 1, 0)

    def add(
        self,
        k_size: Extent,
        left: Memory,
        rows: Sequence[Extent],
        panel: Extent,
        prefetch: Prefetch | None,
    ) -> None:
        """`rows` and `panel` are the positions at which the operands start."""
        k = left.kernel
        if prefetch is None or not prefetch.requests:  # one idle request spares a second subroutine
            prefetch = Prefetch(self._panels, panel, 0, 1)
        entry = k.let(self._count.value)
        for field, position in enumerate((panel, prefetch.first, *rows)):
            self._table.write((entry, field), k.index_value(position))
        self._count.set(self._count.value + 1)
        self._k_size, self._left, self._prefetch = k_size, left, prefetch

    def multiply(
        self, results: Memory, first: Extent, row_stride: Extent, height: Extent, adds: Extent
    ) -> None:
        """Store the sums of `height` rows from the position `first`, or with `adds` add them."""
        k, columns, prefetch = results.kernel, self._panels.shape[-1], self._prefetch
        assert isinstance(columns, int)
        length, rest = self._k_size, None
        if isinstance(length, int) and at_most(self._table.shape[0] * length, GEMM_BLOCKS.plain):
            length, rest = divmod(length, self._tile.unroll)
        memories = self._table, self._left, self._panels, prefetch.memory
        addresses = [*(x.address(0) for x in memories), results.address(first)]
        sizes = self._count.value, length, height, row_stride, prefetch.stride, adds
        _Microkernel(self._tile, columns, rest, prefetch.requests).call(k, [*addresses, *sizes])
