"""Register tiles whose accumulators are not one 32-bit lane for each result: `smmla` and float16.

Each has the interface of `Accumulators`, and reads panels that `Arithmetic.rows` has interleaved.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeAlias

from ...ir.symbolic import Extent, Shape
from ..emit.kernel import Kernel, Lanes
from ..emit.memory import Memory
from ..emit.values import Value, intrinsic_call, vector_type
from .arithmetic import Arithmetic
from .microkernel import Accumulators, Tile

Left: TypeAlias = Callable[[int, Extent], Value]
Right: TypeAlias = Callable[[Extent, Extent, Lanes], Value]
Reader: TypeAlias = Callable[[int, Extent, Lanes], Value]
AnyAccumulators: TypeAlias = "Accumulators | _Tile"

# 64 products are summed in float16, for an error near 1e-3, and widening them takes a twentieth.
_HALF_STEPS = 32


def accumulators(
    kernel: Kernel, arithmetic: Arithmetic, tile: Tile, steps: Extent
) -> AnyAccumulators:
    if arithmetic.is_matrix:
        return _MatrixTile(kernel, tile, arithmetic.intrinsics[0])
    if arithmetic.operand == "float16":
        return _HalfTile(kernel, tile)
    return Accumulators(kernel, arithmetic, tile, steps)


class _Tile(ABC):
    def __init__(self, kernel: Kernel, tile: Tile) -> None:
        self._kernel, self._tile, self._lanes = kernel, tile, kernel.lanes(tile.width)

    def add(
        self, k_size: Extent, left: Left, right: Right, each_iteration: Callable[[], None] | None
    ) -> None:
        k, unroll = self._kernel, self._tile.unroll
        with k.loop(k_size // unroll) as iteration:
            if each_iteration:
                each_iteration()
            self._steps(iteration * unroll, unroll, left, right)
        if k_size % unroll != 0:
            with k.loop(k_size % unroll) as rest:
                self._steps(k_size // unroll * unroll + rest, 1, left, right)

    @abstractmethod
    def _steps(self, first: Extent, count: int, left: Left, right: Right) -> None: ...

    @abstractmethod
    def add_tile(self, read: Reader) -> None: ...

    @abstractmethod
    def totals(self) -> list[list[Value]]: ...

    def store(self, memory: Memory, at: Callable[[int, Extent], Shape]) -> None:
        for r, vectors in enumerate(self.totals()):
            for v, total in enumerate(vectors):
                memory.write(at(r, self._column(v)), total, self._lanes)

    def _column(self, vector: int) -> Extent:
        return vector * self._lanes.width + self._lanes.index


class _MatrixTile(_Tile):
    """An accumulator is 2x2 results, and takes two steps at once. An odd last row is done twice."""

    def __init__(self, kernel: Kernel, tile: Tile, intrinsic: str) -> None:
        super().__init__(kernel, tile)
        self._intrinsic = intrinsic
        self._pairs = [(r, min(r + 1, tile.rows - 1)) for r in range(0, tile.rows, 2)]
        self._sums = [
            [[kernel.variable("int32", 4, 0) for _ in range(2)] for _ in range(tile.vectors)]
            for _ in self._pairs
        ]

    def _steps(self, first: Extent, count: int, left: Left, right: Right) -> None:
        assert count % 2 == 0  # each range of K is padded to that
        k, two = self._kernel, self._kernel.lanes(2)
        for step in (first + offset for offset in range(0, count, 2)):
            rows = [
                left(a, step + two.index).shuffle(range(4), left(b, step + two.index))
                for a, b in self._pairs
            ]
            for v in range(self._tile.vectors):
                for half in range(2):
                    columns = right(step + half, self._column(v), self._lanes).reinterpret("int8")
                    for pair, sums in zip(rows, self._sums, strict=True):
                        total = sums[v][half]
                        operands = [total.value.expr, pair.reinterpret("int8").expr, columns.expr]
                        call = intrinsic_call(self._intrinsic, vector_type("int32", 4), operands)
                        total.set(k.hold(call, "int32", 4))

    def add_tile(self, read: Reader) -> None:
        for pair, sums in zip(self._pairs, self._sums, strict=True):
            for v, halves in enumerate(sums):
                upper, lower = (read(r, self._column(v), self._lanes) for r in pair)
                for total, lanes in zip(halves, ([0, 1, 4, 5], [2, 3, 6, 7]), strict=True):
                    total.set(total.value + upper.shuffle(lanes, lower))

    def totals(self) -> list[list[Value]]:
        rows = [
            [first.value.shuffle(lanes, second.value) for first, second in sums]
            for sums in self._sums
            for lanes in ([0, 1, 4, 5], [2, 3, 6, 7])
        ]
        return rows[: self._tile.rows]


class _HalfTile(_Tile):
    """An accumulator is eight float16 columns, which are added to float32 totals in blocks."""

    def __init__(self, kernel: Kernel, tile: Tile) -> None:
        super().__init__(kernel, tile)
        self._wide = -(-tile.vectors // 2)
        self._sums = [
            [kernel.variable("float16", 8, 0) for _ in range(self._wide)] for _ in range(tile.rows)
        ]
        self._totals = Memory.scratch(kernel, "float32", (tile.rows, 8 * self._wide))
        self._pending = kernel.variable("int16", 1, 0)
        for r in range(tile.rows):
            for v in range(2 * self._wide):
                self._totals.write((r, self._column(v)), kernel.constant(0, "float32"), self._lanes)

    def _steps(self, first: Extent, count: int, left: Left, right: Right) -> None:
        k = self._kernel
        at = first + k.lanes(count).index if count > 1 else first
        held = [left(r, at).reinterpret("float16") for r in range(self._tile.rows)]
        for lane in range(2 * count):
            step, half = divmod(lane, 2)
            for j in range(self._wide):
                stored = right(first + step, self._column(2 * j + half), self._lanes)
                for row, sums in zip(held, self._sums, strict=True):
                    factor = row.lane(lane)
                    sums[j].set(factor.fma(stored.reinterpret("float16"), sums[j].value))
        self._pending.set(self._pending.value + count)
        with k.when(self._pending.value > _HALF_STEPS - 1, count / _HALF_STEPS):
            self._widen()

    def _widen(self) -> None:
        for r, sums in enumerate(self._sums):
            for j, total in enumerate(sums):
                for half in range(2):
                    part = total.value.shuffle(range(4 * half, 4 * half + 4)).cast("float32")
                    self._add_to_total(r, 2 * j + half, part)
                total.set(0)
        self._pending.set(0)

    def _add_to_total(self, row: int, vector: int, value: Value) -> None:
        at = (row, self._column(vector))
        self._totals.write(at, self._totals.read(at, self._lanes) + value, self._lanes)

    def add_tile(self, read: Reader) -> None:
        for r in range(self._tile.rows):
            for v in range(self._tile.vectors):
                self._add_to_total(r, v, read(r, self._column(v), self._lanes))

    def totals(self) -> list[list[Value]]:
        self._widen()
        return [
            [
                self._totals.read((r, self._column(v)), self._lanes)
                for v in range(self._tile.vectors)
            ]
            for r in range(self._tile.rows)
        ]
