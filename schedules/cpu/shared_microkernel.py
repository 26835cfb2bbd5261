"""The float32 microkernel as a subroutine, for GEMMs with dynamic rows.

Such a GEMM needs code for several heights of its last tile, which is most of the time to build it.
Here that code takes its sizes as arguments, and its operands from an indirection buffer.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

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
    is_ragged: bool  # a range of K may end in steps that make no whole iteration
    is_long: bool  # K may be too long to add up in one chain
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
        return heights * tile.rows * tile.unroll * tile.columns * 4 if self.is_long else 0

    def emit(self, kernel: Kernel, *arguments: Extent) -> None:
        k, (address, *addresses) = kernel, map(kernel.index, arguments[:5])
        ranges, length, height, row_stride, fetch_stride, adds = arguments[5:]
        unroll = self.tile.unroll
        k_size = length if self.is_ragged else k.let(length // unroll) * unroll
        steps = ranges * k_size if self.is_long else GEMM_BLOCKS.plain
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


@dataclass(frozen=True)
class Operands:
    """One range of K for one tile. `rows` and `panel` are the positions at which they start."""

    k_size: Extent
    left: Memory
    rows: Sequence[Extent]
    panel: Extent
    prefetch: Prefetch | None


@dataclass(frozen=True)
class Sums:
    """Where `height` rows of sums are stored, or added if `adds` is above 0."""

    memory: Memory
    first: Extent
    row_stride: Extent
    height: Extent
    adds: Extent
    columns: Extent | None = None  # that are wanted. Few get a tile of one vector


def call_microkernel(
    panels: Memory, tile: Tile, ranges: Iterable[Operands], most: int, sums: Sums
) -> None:
    """`ranges` yields once, from inside loops that repeat it up to `most` times."""
    k, columns = panels.kernel, panels.shape[-1]
    assert isinstance(columns, int)
    table, count = Memory.scratch(k, "int64", (most, _ROWS + tile.rows)), k.variable("int64", 1, 0)
    for operands in ranges:
        prefetch = operands.prefetch
        if prefetch is None or not prefetch.requests:  # one idle request spares a second subroutine
            prefetch = Prefetch(panels, operands.panel, 0, 1)
        entry = k.let(count.value)
        for field, position in enumerate((operands.panel, prefetch.first, *operands.rows)):
            table.write((entry, field), k.index_value(position))
        count.set(count.value + 1)
    assert prefetch is not None
    length, memories = operands.k_size, (table, operands.left, panels, prefetch.memory)
    is_long = not at_most(most * length, GEMM_BLOCKS.plain)
    is_ragged = is_long or length % tile.unroll != 0  # long ones are too rare for two subroutines
    addresses = [*(x.address(0) for x in memories), sums.memory.address(sums.first)]
    sizes = count.value, length, sums.height, sums.row_stride, prefetch.stride, sums.adds
    wide = _Microkernel(tile, columns, is_ragged, is_long, prefetch.requests)
    narrow = replace(wide, tile=replace(tile, vectors=1))
    is_narrow = sums.columns is not None and wide != narrow and k.less(sums.columns, tile.width + 1)
    arguments = [*addresses, *sizes]
    k.branch(is_narrow, partial(narrow.call, k, arguments), partial(wide.call, k, arguments), 0)
