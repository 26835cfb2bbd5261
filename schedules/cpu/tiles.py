"""The register tile: the inner loop of every matrix product and dense convolution."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from ...targets.cpu import Cpu
from ..symbolic import Extent, Shape, estimate
from .arithmetic import Arithmetic
from .kernel import Kernel, Lanes
from .memory import Memory
from .values import Value, item_bytes

# Two multiply-adds start in each cycle and take four to finish, so eight sums must be in flight.
_INDEPENDENT_SUMS = 8
# Steps of the reduction in each turn of its loop: enough to hide the loop's own instructions.
UNROLL = 4
# A reduction this short is unrolled whole.
_SHORT_DEPTH = 9
# More rows than this need more address registers than x86-64 has to spare.
_MOST_ROWS = 8


@dataclass(frozen=True)
class Tile:
    """`rows` by `vectors` registers of sums, each `width` lanes wide."""

    rows: int
    vectors: int
    width: int

    @property
    def columns(self) -> int:
        return self.vectors * self.width

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}"

    def cycles(self, rows: int, columns: int) -> float:
        """Estimate one step of the reduction for a whole matrix, with its ragged edges."""
        return sum(
            tall * wide * _step_cycles(height, vectors)
            for height, tall in _pieces(rows, self.rows)
            for vectors, wide in _pieces(-(-columns // self.width), self.vectors)
        )


def _pieces(total: int, size: int) -> list[tuple[int, int]]:
    return [(size, total // size), (total % size, int(total % size > 0))]


def _step_cycles(rows: int, vectors: int) -> float:
    """Two multiply-adds or two loads in each cycle. The right operand comes from L2, at a price."""
    return max(rows * vectors, rows + vectors) / 2 + 0.05 * rows + 0.2 * vectors


def register_tiles(cpu: Cpu, arithmetic: Arithmetic, rows: Extent, columns: Extent) -> list[Tile]:
    """Return the tiles that fit in the registers, quickest first for this size of result."""
    dtype, tiles = arithmetic.dtype, []
    for vectors in (2, 3, 4, 1):
        # Besides the sums: a row of the right operand and a broadcast of the left.
        # With no register at all to spare, LLVM spills.
        spare = vectors + 1 + max(arithmetic.spare_registers(cpu), 1)
        height = min((cpu.vector_registers - spare) // vectors, _MOST_ROWS)
        tiles.append(Tile(height, vectors, cpu.vector_bytes // item_bytes(dtype)))
    return sorted(tiles, key=lambda tile: tile.cycles(estimate(rows), estimate(columns)))


def for_height(
    kernel: Kernel, tile: Tile, rows: Extent, remaining: Extent, write: Callable[[Tile], None]
) -> None:
    """Write a tile's code for each height that it may have, when `remaining` of `rows` are left."""

    def choose(tallest: int, *others: int) -> None:
        is_shorter = bool(others) and kernel.less(remaining, tallest)
        kernel.branch(
            is_shorter, lambda: choose(*others), lambda: write(replace(tile, rows=tallest))
        )

    if isinstance(rows, int):
        choose(*(n for n in (tile.rows * (rows >= tile.rows), rows % tile.rows) if n))
    else:
        choose(*range(tile.rows, 0, -1))


class Sums:
    """A tile of sums in registers. A small one keeps several copies, to stay busy."""

    def __init__(self, kernel: Kernel, arithmetic: Arithmetic, tile: Tile) -> None:
        self._kernel, self._tile, self._arithmetic = kernel, tile, arithmetic
        dtype = arithmetic.dtype
        size, copies = tile.rows * tile.vectors, 1
        while size * copies * 1.5 <= _INDEPENDENT_SUMS and copies < UNROLL:
            copies *= 2
        self._copies = [
            [
                [kernel.variable(dtype, tile.width, 0) for _ in range(tile.vectors)]
                for _ in range(tile.rows)
            ]
            for _ in range(copies)
        ]

    def add(
        self,
        depth: Extent,
        left: Callable[[int, Extent], Value],
        right: Callable[[Extent, Extent, Lanes], Value],
        each_turn: Callable[[], None] | None = None,
    ) -> None:
        """Add `left(row, step) * right(step, column, lanes)` for each step up to `depth`."""
        k, tile = self._kernel, self._tile
        lanes = k.lanes(tile.width)

        def steps(first: Extent, count: int, apart: Extent = 1) -> None:
            for offset in range(count):
                step, sums = first + offset * apart, self._copies[offset % len(self._copies)]
                row = [
                    right(step, v * tile.width + lanes.index, lanes) for v in range(tile.vectors)
                ]
                for r, totals in enumerate(sums):
                    factor = left(r, step)
                    for total, vector in zip(totals, row, strict=True):
                        total.set(self._arithmetic.multiply_add(factor, vector, total.value))

        if isinstance(depth, int) and depth <= _SHORT_DEPTH:
            steps(0, depth)
            return
        with k.loop(depth // UNROLL) as turn:
            if each_turn:
                each_turn()
            if len(self._copies) > 1:
                # Few rows are bound by memory, which delivers several streams quicker than one.
                steps(turn, UNROLL, depth // UNROLL)
            else:
                steps(turn * UNROLL, UNROLL)
        if depth % UNROLL != 0:
            with k.loop(depth % UNROLL) as rest:
                steps(depth // UNROLL * UNROLL + rest, 1)

    def add_tile(self, read: Callable[[int, Extent, Lanes], Value]) -> None:
        """Add `read(row, column, lanes)` to each sum."""
        lanes = self._kernel.lanes(self._tile.width)
        for r, totals in enumerate(self._copies[0]):
            for v, total in enumerate(totals):
                total.set(total.value + read(r, v * lanes.width + lanes.index, lanes))

    def store(self, memory: Memory, at: Callable[[int, Extent], Shape]) -> None:
        """Write each sum to `memory[at(row, column)]`."""
        lanes = self._kernel.lanes(self._tile.width)
        for r, vectors in enumerate(self.totals()):
            for v, total in enumerate(vectors):
                memory.write(at(r, v * lanes.width + lanes.index), total, lanes)

    def totals(self) -> list[list[Value]]:
        first, *others = self._copies
        return [
            [sum((copy[r][v].value for copy in others), total.value) for v, total in enumerate(row)]
            for r, row in enumerate(first)
        ]
