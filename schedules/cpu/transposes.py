"""Transposes in register tiles, for any element-wise work that reads a tensor across its rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import TypeAlias

from ...ir.symbolic import (
    Expr,
    Extent,
    Shape,
    at_most,
    ceil_div,
    estimate,
    maximum,
    minimum,
    product,
    slope,
    substitute,
    symbols,
    unravel,
)
from ...ir.te import TensorRef
from ..emit.evaluator import Evaluator
from ..emit.kernel import CACHE_LINE, SCALAR, Kernel, Lanes
from ..emit.memory import Memory
from ..emit.nests import Body
from ..emit.values import Value, item_bytes

# Up to this stride, loads and shuffles of whole runs are as quick, and so are fewer rows.
MAX_SHUFFLED = 7
# The side of a task's block, which stays in L2. Runs of a quarter this length, which would stay in
# L1, are too short for the processor's prefetcher, and take twice as long.
_MAX_BLOCK = 256
_MIN_BLOCK = 64
_MIN_TASKS = 8
# Up to this many times L2, tiles that skip the block take half the time. Beyond it, strides that
# are powers of two make them twice as slow.
_MAX_DIRECT_SIZE = 4
# Of an element. Each row of such a tile has its own copy of the code.
_MAX_DIRECT_CYCLES = 8
# Of such a task, which takes microseconds. A much narrower one gets more rows.
_DIRECT_COLUMNS = 1024
# A tile stores to more rows than the processor follows, and waits for each that misses L1.
_LINES_AHEAD = 2

_Load: TypeAlias = tuple[Memory, Extent]
_Start: TypeAlias = Callable[[Extent], Extent]


def tile_side(kernel: Kernel, dtype: str) -> int:
    """Elements under 32 bits can be interleaved cheaply only within 16 bytes."""
    size = item_bytes(dtype)
    return kernel.width(dtype) if size >= 4 else 16 // size


def transposed(vectors: Sequence[Value]) -> list[Value]:
    """Transpose a square of vectors."""
    width, result = len(vectors), list(vectors)
    is_avx = width * item_bytes(result[0].dtype) == 32
    for size in (1 << bit for bit in range(width.bit_length() - 1)):
        if not is_avx:  # interleave the first half of the rows with the second
            zips = [
                [i // 2 + i % 2 * width + half for i in range(width)] for half in (0, width // 2)
            ]
            pairs = zip(result[: width // 2], result[width // 2 :], strict=True)
            result = [a.shuffle(lanes, b) for a, b in pairs for lanes in zips]
            continue
        # AVX cannot interleave across its halves, so blocks are swapped across the diagonal.
        low = [width + i - size if i & size else i for i in range(width)]
        high = [width + i if i & size else i + size for i in range(width)]
        for row in (row for row in range(width) if not row & size):
            a, b = result[row], result[row + size]
            result[row], result[row + size] = a.shuffle(low, b), a.shuffle(high, b)
    return result


def copy_transposed(
    target: Memory,
    rows: Extent,
    columns: Extent,
    read: Callable[[Extent, Extent, Lanes], Value],
    place: Callable[[Extent, Extent], Shape],
) -> None:
    """Put `read(row, column, lanes)`, which is contiguous along its rows, at `place(row, column)`.

    The target must have room for whole tiles: see `tile_side`.
    """
    k = target.kernel
    side = tile_side(k, target.dtype)
    with k.loop(ceil_div(columns, side)) as across, k.loop(ceil_div(rows, side)) as down:
        first, top = across * side, down * side
        sources = [k.let(minimum(first + i, columns - 1), columns - 1) for i in range(side)]
        loaded = [k.variable(target.dtype, side) for _ in sources]

        def load(count: Extent) -> None:
            lanes = k.lanes(side, count)
            for vector, column in zip(loaded, sources, strict=True):
                vector.set(read(top + lanes.index, column, lanes))

        rest = rows % side
        k.branch(
            rest == 0 or k.less(down, rows // side),
            partial(load, side),
            lambda: load(k.let(rest, side - 1)),
        )
        lanes = k.lanes(side)
        for i, vector in enumerate(transposed([x.value for x in loaded])):
            target.write(place(top + i, first + lanes.index), vector, lanes)


@dataclass(frozen=True)
class Tiling:
    """Walks a tensor in blocks, whose rows are its axes `first` to `end`, and whose columns are
    those from `inner` on. A block's loads are transposed before it is computed."""

    evaluator: Evaluator
    tensor: TensorRef
    first: int
    end: int
    inner: int

    @property
    def rows(self) -> Extent:
        return product(self.tensor.shape[self.first : self.end])

    @property
    def columns(self) -> Extent:
        return product(self.tensor.shape[self.inner :])

    @property
    def others(self) -> Shape:
        return (*self.tensor.shape[: self.first], *self.tensor.shape[self.end : self.inner])

    def indices(self, others: Sequence[Extent], row: Extent, column: Extent) -> Shape:
        shape, first = self.tensor.shape, self.first
        rows, columns = unravel(row, shape[first : self.end]), unravel(column, shape[self.inner :])
        return (*others[:first], *rows, *others[first:], *columns)

    def crossing(self, others: Sequence[Extent]) -> list[tuple[Memory, _Start]] | None:
        """Return the memory and the columns' starts of each load to transpose.

        Columns need not be evenly spaced, as after a pixel shuffle. Other loads must be regular.
        """
        k, found = self.evaluator.kernel, list[tuple[Memory, _Start]]()
        row, column = k.placeholder(self.rows), k.placeholder(self.columns)
        for memory, position in _loads(
            self.evaluator, self.tensor, self.indices(others, row, column)
        ):
            stride = slope(position, column)
            if _is_far(stride) and slope(position, row) == 1:
                found.append((memory, partial(_replaced, position - row, column)))
            elif stride is None:
                return None
        return found

    def _block_side(self, size: int) -> int:
        side = _MAX_BLOCK
        while side > _MIN_BLOCK:
            tasks = product(self.others) * ceil_div(self.rows, side) * ceil_div(self.columns, side)
            fits = side * side * size <= self.evaluator.kernel.cpu.l2_bytes // 2
            if fits and not at_most(tasks, _MIN_TASKS - 1):
                break
            side //= 2
        return side

    def parallel(self, body: Body, dtype: str) -> None:
        (self._in_registers if self._is_direct(body, dtype) else self._in_blocks)(body, dtype)

    def _is_direct(self, body: Body, dtype: str) -> bool:
        """Say whether a tile can go from its registers through `body`, with no stop in scratch."""
        k, size = self.evaluator.kernel, product(self.tensor.shape) * item_bytes(dtype)
        side, others = tile_side(k, dtype), list(map(k.placeholder, self.others))
        is_far = at_most(_MAX_DIRECT_SIZE * k.cpu.l2_bytes + 1, size)
        is_thin = any(at_most(n, side - 1) for n in (self.rows, self.columns))
        is_unknown = not any(isinstance(n, int) for n in (self.rows, self.columns))
        if is_far or is_thin or is_unknown or side != k.width(dtype):
            return False
        if [item_bytes(x.dtype) for x, _ in self.crossing(others) or ()] != [item_bytes(dtype)]:
            return False
        at = self.indices(others, k.placeholder(self.rows), k.placeholder(self.columns))
        return k.estimate_cycles(partial(body, at, SCALAR)) <= _MAX_DIRECT_CYCLES

    def _in_registers(self, body: Body, dtype: str) -> None:
        """The last tile of each row and column overlaps the one before, so none is ragged.

        If a dynamic side turns out shorter than a tile, elements go one by one.
        """
        k, side = self.evaluator.kernel, tile_side(self.evaluator.kernel, dtype)
        line = CACHE_LINE // item_bytes(dtype)
        tall = line * maximum(_DIRECT_COLUMNS // 4 // maximum(self.columns, side), 1)
        counts = ceil_div(self.rows, tall), ceil_div(self.columns, _DIRECT_COLUMNS)
        # Threads share out the longer side, as the kernel before or after a feature map's does.
        order = -1 if estimate(self.columns) > estimate(self.rows) else 1
        fixed_last = 1 if isinstance(self.columns, int) else -1
        grid = (*self.others, *counts[::order])
        with k.tasks(product(grid)) as task:
            *others, major, minor = k.unravel(task, grid)
            down, across = (major, minor)[::order]
            top, left = k.let(down * tall), across * _DIRECT_COLUMNS
            height = k.let(minimum(self.rows - top, tall))
            width = k.let(minimum(self.columns - left, _DIRECT_COLUMNS))

            def tiles() -> None:
                with (
                    k.loop(ceil_div(height, line)) as strip,
                    k.loop(ceil_div(width, side)) as j,
                    k.loop(line // side) as i,
                ):
                    places = (
                        (top + strip * line + i * side, self.rows),
                        (left + j * side, self.columns),
                    )
                    row, column = (k.let(minimum(at, n - side), n - side) for at, n in places)
                    self._tile(body, dtype, others, row, column)

            def elements() -> None:
                outer, inner = (height, width)[::fixed_last]
                with k.loop(outer) as a, k.loop(inner) as b:
                    i, j = (a, b)[::fixed_last]
                    row, column = k.let(top + i, self.rows - 1), k.let(left + j, self.columns - 1)
                    body(self.indices(others, row, column), SCALAR)

            k.branch(k.less(side - 1, minimum(self.rows, self.columns)), tiles, elements, 1)

    def _tile(
        self, body: Body, dtype: str, others: Sequence[Extent], top: Extent, left: Extent
    ) -> None:
        k = self.evaluator.kernel
        lanes, ahead = k.lanes(k.width(dtype)), _LINES_AHEAD * CACHE_LINE // item_bytes(dtype)
        ((memory, start),) = self.crossing(others) or []
        read = partial(_read, memory.as_stored, start, top, left, lanes.index)
        vectors = transposed([read(c, lanes) for c in range(lanes.width)])

        def row(r: Extent, vector: Value) -> None:
            position = start(left + lanes.index) + top + r
            k.staged = {(memory, position): partial(vector.cast, memory.dtype)}
            body(self.indices(others, top + r, left + lanes.index), lanes)

        with k.loop(lanes.width) as r:
            _fetch_ahead(k, partial(row, r, vectors[0]), top, lanes, ahead)
        for r, vector in enumerate(vectors):
            row(r, vector)
        k.staged = {}

    def _in_blocks(self, body: Body, dtype: str) -> None:
        k = self.evaluator.kernel
        most = self._block_side(item_bytes(dtype))
        grid = (*self.others, ceil_div(self.rows, most), ceil_div(self.columns, most))
        with k.tasks(product(grid)) as task:
            *others, down, across = k.unravel(task, grid)
            top, left = down * most, across * most
            height, width = (
                most if total % most == 0 else k.let(minimum(total - start, most), most)
                for total, start in ((self.rows, top), (self.columns, left))
            )
            blocks = []
            for memory, start in self.crossing(others) or ():
                block = Memory.scratch(
                    k, memory.as_stored.dtype, (most, most + CACHE_LINE // item_bytes(dtype))
                )
                read = partial(_read, memory.as_stored, start, top, left)
                copy_transposed(block, height, width, read, lambda row, column: (row, column))
                blocks.append((memory, start, block))
            with k.loop(height, last=most - 1) as r:
                row = k.let(top + r, self.rows - 1)

                def vector(i: Extent, lanes: Lanes) -> None:
                    column = k.let(left + i - lanes.index, self.columns - 1) + lanes.index
                    k.staged = {
                        (memory, start(column) + row): partial(
                            _staged, block, (r, i), lanes, memory.dtype
                        )
                        for memory, start, block in blocks
                    }
                    emit = partial(body, self.indices(others, row, column), lanes)
                    _fetch_ahead(k, emit, row, lanes, self.columns)
                    emit()

                k.vectors(width, min(k.width(dtype), most), vector)


def _fetch_ahead(
    k: Kernel, emit: Callable[[], None], row: Extent, lanes: Lanes, distance: Extent
) -> None:
    """Prefetch so far beyond each vector that `emit` touches, if it moves with `row`."""
    k.prefetch_vectors(emit, lanes, lambda _, at: distance * bool(symbols(at) & symbols(row)), 1)


def _replaced(position: Extent, index: Expr, value: Extent) -> Extent:
    return substitute(position, dict.fromkeys(index.symbols, value))


def _read(
    memory: Memory,
    start: _Start,
    top: Extent,
    left: Extent,
    row: Extent,
    column: Extent,
    lanes: Lanes,
) -> Value:
    return memory.load(start(left + column) + top + row, lanes)


def _staged(block: Memory, at: Shape, lanes: Lanes, dtype: str) -> Value:
    return block.read(at, lanes).cast(dtype)


def _is_far(stride: Extent | None) -> bool:
    return not isinstance(stride, int) or abs(stride) > MAX_SHUFFLED


def _loads(evaluator: Evaluator, tensor: TensorRef, indices: Shape) -> list[_Load]:
    return evaluator.kernel.accesses(lambda: evaluator.read(tensor, indices), surely=True)


def find_tiling(evaluator: Evaluator, tensor: TensorRef) -> Tiling | None:
    """Return the tiling with the fullest blocks, if some load is contiguous along an outer axis."""
    k, shape = evaluator.kernel, tensor.shape
    axes = [axis for axis, extent in enumerate(shape) if extent != 1]
    if len(axes) < 2 or 0 in shape:
        return None
    at = [k.placeholder(extent) for extent in shape]
    loads = [x for _, x in _loads(evaluator, tensor, tuple(at)) if _is_far(slope(x, at[axes[-1]]))]
    along = next((i for x in loads for i in axes[:-1] if slope(x, at[i]) == 1), None)
    if along is None:
        return None

    def fullness(tiling: Tiling) -> tuple[int, ...]:
        sides = [min(estimate(n), 2 * _MAX_BLOCK) for n in (tiling.rows, tiling.columns)]
        return min(sides), sum(sides)

    starts = ((a, b) for a, b in combinations(axes, 2) if a <= along < b)
    tilings = [Tiling(evaluator, tensor, first, along + 1, inner) for first, inner in starts]
    for tiling in sorted(tilings, key=fullness, reverse=True):
        if fullness(tiling)[0] <= MAX_SHUFFLED:
            break
        if tiling.crossing([k.placeholder(extent) for extent in tiling.others]):
            return tiling
    return None


def interleaved_axis(evaluator: Evaluator, tensor: TensorRef) -> int | None:
    """Return a short outer axis along which a load is contiguous, as in an RGB image.

    Its planes read the same cache lines, so they are best computed a piece of each in turn.
    """
    shape = tensor.shape
    axes = [i for i, n in enumerate(shape[:-1]) if isinstance(n, int) and 1 < n <= MAX_SHUFFLED]
    if not axes or 0 in shape:
        return None
    at = list(map(evaluator.kernel.placeholder, shape))
    loads = [x for _, x in _loads(evaluator, tensor, tuple(at)) if slope(x, at[-1]) != 0]
    return next((i for i in axes if any(slope(x, at[i]) == 1 for x in loads)), None)
