"""The accumulators of one thread, and how operands in shared memory add to them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tvm import tirx

from ...ir.symbolic import Extent
from ..emit.values import Value, Variable
from .kernel import ThreadKernel
from .memory import QUAD, DeviceMemory
from .sizes import WARP
from .tiles import MMA_COLUMNS, MMA_K, MMA_ROWS, Tile
from .values import call


class ThreadAccumulators:
    """A register tile. The left operand lies by rows, and the right one after it by K.

    A thread's rows and its quads of columns are interleaved with its neighbours', so that they
    read different banks.
    """

    def __init__(self, k: ThreadKernel, tile: Tile, shared: DeviceMemory) -> None:
        self._k, self._tile, self._shared = k, tile, shared
        self._right = tile.rows * tile.stride
        self.slice, self._down, self._across = k.unravel(
            k.thread, (tile.slices, tile.down, tile.across)
        )
        self._acc = [
            [k.variable(shared.dtype, 1, 0) for _ in range(tile.columns // tile.across)]
            for _ in range(tile.rows // tile.down)
        ]

    def put_left(self, row: Extent, quad: Extent, values: Sequence[Value]) -> None:
        self._shared.store_quad(row * self._tile.stride + quad * QUAD, values)

    def put_right(self, quad: Extent, values: Sequence[Value]) -> None:
        self._shared.store_quad(self._right + quad * QUAD, values)

    def add(self) -> None:
        tile, load = self._tile, self._shared.load_quad
        with self._k.loop(tile.k_size // (QUAD * tile.slices)) as iteration:
            first = (iteration * tile.slices + self.slice) * QUAD
            lefts = [load(self._row(r) * tile.stride + first) for r in range(len(self._acc))]
            for k_index in range(QUAD):
                start = self._right + (first + k_index) * tile.columns
                rights = [x for column in self._columns() for x in load(start + column)]
                for left, acc in zip(lefts, self._acc, strict=True):
                    for right, total in zip(rights, acc, strict=True):
                        total.set(left[k_index].fma(right, total.value))

    def runs(self) -> Iterator[tuple[int, Extent, Extent, Sequence[Variable]]]:
        """Yield each run of accumulators along a row: its band, its row and its first column."""
        for r, acc in enumerate(self._acc):
            for j, column in enumerate(self._columns()):
                yield r, self._row(r), column, acc[j * QUAD : (j + 1) * QUAD]

    def _row(self, r: int) -> Extent:
        return r * self._tile.down + self._down

    def _columns(self) -> list[Extent]:
        starts = range(0, self._tile.columns, self._tile.across * QUAD)
        return [start + self._across * QUAD for start in starts]


class TensorAccumulators:
    """A warp's tiles for `mma.sync`. Both operands are contiguous in K, two elements to a word.

    The order along K does not matter if both operands agree on it. So a thread reads eight
    adjacent elements, and not the scattered pairs that the instruction's own layout names.
    """

    def __init__(self, k: ThreadKernel, tile: Tile, shared: DeviceMemory) -> None:
        self._k, self._tile, self._shared = k, tile, shared
        grid = (tile.slices, tile.down, tile.across, WARP // QUAD, QUAD)
        self.slice, self._down, self._across, self._line, self._lane = k.unravel(k.thread, grid)
        self._acc = [
            [
                [k.variable("float32", 1, 0) for _ in range(4)]
                for _ in range(tile.columns // (tile.across * MMA_COLUMNS))
            ]
            for _ in range(tile.rows // (tile.down * MMA_ROWS))
        ]

    def put_left(self, row: Extent, quad: Extent, values: Sequence[Value]) -> None:
        for word, (low, high) in enumerate((values[:2], values[2:])):
            pair = self._k.hold(call("kiln_pair", "float32", low.expr, high.expr), "float32", 1)
            self._shared.store(row * self._tile.stride + quad * 2 + word, pair)

    def put_right(self, quad: Extent, values: Sequence[Value]) -> None:
        tile, quads = self._tile, self._tile.k_size // (2 * QUAD)
        row = tile.rows + quad // quads
        self._shared.store_quad(row * tile.stride + quad % quads * QUAD, values)

    def add(self) -> None:
        tile = self._tile
        with self._k.loop(tile.k_size // (MMA_K * tile.slices)) as iteration:
            word = (iteration * tile.slices + self.slice) * (MMA_K // 2) + self._lane * QUAD

            def load(first_row: Extent) -> list[Value]:
                return self._shared.load_quad((first_row + self._line) * tile.stride + word)

            rights = [load(tile.rows + self._column(j)) for j in range(len(self._acc[0]))]
            for i, row in enumerate(self._acc):
                top, bottom = load(self._row(i)), load(self._row(i) + MMA_ROWS // 2)
                for w in 0, 2:
                    left = top[w], bottom[w], top[w + 1], bottom[w + 1]
                    for right, acc in zip(rights, row, strict=True):
                        values = *(total.value for total in acc), *left, *right[w : w + 2]
                        mma = tirx.call_extern("int32", "kiln_mma", *(x.expr for x in values))
                        self._k.emit(tirx.Evaluate(mma))

    def runs(self) -> Iterator[tuple[int, Extent, Extent, Sequence[Variable]]]:
        """As `ThreadAccumulators.runs`."""
        for i, row in enumerate(self._acc):
            for j, acc in enumerate(row):
                top, column = self._row(i) + self._line, self._column(j) + 2 * self._lane
                yield i, top, column, acc[:2]
                yield i, top + MMA_ROWS // 2, column, acc[2:]

    def _row(self, i: int) -> Extent:
        return (i * self._tile.down + self._down) * MMA_ROWS

    def _column(self, j: int) -> Extent:
        return (j * self._tile.across + self._across) * MMA_COLUMNS
