"""Products with one vector, or a few. The matrix is read where it lies, once, and is not packed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import te

from ...ir.problems import Matmul
from ...ir.symbolic import (
    Extent,
    Shape,
    at_most,
    broadcast_indices,
    ceil_div,
    estimate,
    is_at_most,
    minimum,
    round_up,
    unravel,
)
from ...ir.te import TensorRef, to_tir
from ..emit.builder import KernelBuilder, Schedule
from ..emit.evaluator import Evaluator
from ..emit.kernel import SCALAR, Lanes
from ..emit.memory import Memory
from ..emit.sums import GEMM_BLOCKS, BlockedSum
from ..emit.values import Value
from . import generic
from .blocking import Gemm

# Packing costs as much as this many rows of a product that loads an operand for each multiply-add.
_MAX_ROWS = 10
# With more columns than this, a GEMM's lanes are full enough.
_MAX_COLUMNS = 4
# Adding up the lanes of a dot product takes as long as this many steps of a GEMM's row.
_FOLD_STEPS = 8
# Rows of the matrix that are read side by side. Memory delivers several streams quicker than one.
_STREAMS = 8
# Of the matrix's columns in a task: half a page of each row.
_STRIP = 512
# A strip's totals take one term for each `_STREAMS` steps. Past this many, they are float64.
_MAX_CHAIN = 512


def variants(problem: Matmul, gemm: Gemm, builder: KernelBuilder) -> list[tuple[Extent, Schedule]]:
    """Return each way that may apply, after an extent that is 1 where it does and else 0."""
    a, b, found = problem.a, problem.b, []
    if problem.zero is not None or not a.dtype == b.dtype == gemm.dtype or gemm.arithmetic.unit > 1:
        return []
    product = _Product(problem, gemm)
    is_constant, strides = b in builder.computation.constants, builder.strides(b)
    dots = min(estimate(gemm.columns), _MAX_COLUMNS)
    has_long_rows = builder.strides(a)[-1] == 1 and estimate(gemm.k_size) >= dots * _FOLD_STEPS
    has_long_columns = builder.strides(a)[-2] == 1 and min(map(estimate, a.shape[-2:])) >= _STREAMS
    if has_long_rows and not (is_constant and estimate(gemm.rows) < _STREAMS):
        found.append((is_at_most(gemm.columns, _MAX_COLUMNS), product.dots_of_rows))
    elif has_long_columns and gemm.rows == a.shape[-2]:
        found.append((is_at_most(gemm.columns, _MAX_COLUMNS), product.sums_of_columns))
    most: Extent = _MAX_ROWS
    if not isinstance(gemm.rows, int):  # then no task packs its own panel, to keep it in L2
        most *= 1 + is_at_most(builder.cpu.l2_bytes // 8, gemm.k_size * gemm.columns)
    if not is_constant and strides[-1] == 1:
        found.append((is_at_most(gemm.rows, most), product.sums_of_rows))
    elif not is_constant and strides[-2] == 1 and has_long_rows:
        # With dynamic rows there is a GEMM anyway, which is quicker if K turns out short.
        is_long = isinstance(gemm.rows, int) or is_at_most(_FOLD_STEPS, gemm.k_size)
        found.append((is_at_most(gemm.rows, most) * is_long, product.dots_of_columns))
    return [(applies, emit) for applies, emit in found if applies != 0]


@dataclass(frozen=True)
class _Product:
    problem: Matmul
    gemm: Gemm

    def _position(self, batch: Extent, row: Extent) -> Shape:
        return unravel(batch * self.gemm.rows + row, self.problem.result.shape[:-1])

    def _left(self, batch: Extent, row: Extent) -> Shape:
        return broadcast_indices(self.problem.a.shape[:-1], self._position(batch, row))

    def _matrix(self, batch: Extent) -> Shape:
        return broadcast_indices(self.problem.b.shape[:-2], self._position(batch, 0)[:-1])

    def sums_of_rows(self, builder: KernelBuilder) -> None:
        """Each row of the result is a weighted sum of the right operand's rows."""
        self._sums(builder, has_many_rows=False)

    def sums_of_columns(self, builder: KernelBuilder) -> None:
        """The same for the left operand's columns, where those are contiguous."""
        self._sums(builder, has_many_rows=True)

    def _sums(self, builder: KernelBuilder, has_many_rows: bool) -> None:
        gemm, a, b = self.gemm, self.problem.a, self.problem.b
        many, few = (gemm.rows, gemm.columns) if has_many_rows else (gemm.columns, gemm.rows)
        with builder.kernel("gemv by rows", gemm.flops, gemm.cycles(builder.cpu)) as evaluator:
            k, finish = evaluator.kernel, builder.epilogue(evaluator)
            is_long = gemm.dtype == "float32" and not at_most(gemm.k_size, _STREAMS * _MAX_CHAIN)
            dtype, width = "float64" if is_long else gemm.dtype, k.width(gemm.dtype)
            strips = ceil_div(many, _STRIP)
            totals, whole = Memory.scratch(k, dtype, (few, _STRIP)), k.lanes(width)
            with k.tasks(gemm.batches * strips) as task:
                batch, strip = k.unravel(task, (gemm.batches, strips))
                first, matrix = strip * _STRIP, self._matrix(batch)
                length = k.let(minimum(many - first, _STRIP), _STRIP)

                def left(row: Extent, step: Extent, lanes: Lanes) -> Value:
                    return evaluator.read(a, (*self._left(batch, row), step), lanes)

                def right(column: Extent, step: Extent, lanes: Lanes) -> Value:
                    return evaluator.read(b, (*matrix, step, column), lanes)

                weight, summed = (right, left) if has_many_rows else (left, right)

                def add(start: Extent, count: int) -> None:
                    with k.loop(few) as row:
                        factors = [weight(row, start + i, SCALAR) for i in range(count)]

                        def vector(column: Extent, lanes: Lanes) -> None:
                            total = k.constant(0, gemm.dtype)
                            for i, factor in enumerate(factors):
                                total = summed(first + column, start + i, lanes).fma(factor, total)
                            kept = (row, column - lanes.index + whole.index)
                            totals.write(kept, totals.read(kept, whole) + total.cast(dtype), whole)

                        k.vectors(length, width, vector)

                with k.loop(few) as row, k.loop(ceil_div(length, width)) as i:
                    totals.write((row, i * width + whole.index), k.constant(0, dtype), whole)
                with k.loop(gemm.k_size // _STREAMS) as group:
                    add(group * _STREAMS, _STREAMS)
                with k.loop(gemm.k_size % _STREAMS) as step:
                    add(gemm.k_size // _STREAMS * _STREAMS + step, 1)
                with k.loop(few) as row:

                    def store(column: Extent, lanes: Lanes) -> None:
                        total = totals.read((row, column), lanes).cast(gemm.dtype)
                        i, j = (first + column, row) if has_many_rows else (row, first + column)
                        finish((*self._position(batch, i), j), total, lanes)

                    k.vectors(length, width, store)

    def dots_of_columns(self, builder: KernelBuilder) -> None:
        self._dots(builder, self._transposed_right(), has_many_rows=False)

    def dots_of_rows(self, builder: KernelBuilder) -> None:
        right = self._transposed_right()
        if builder.strides(right)[-1] != 1:
            generic.materialize(builder, right)
        self._dots(builder, right, has_many_rows=True)

    def _transposed_right(self) -> TensorRef:
        b = self.problem.b
        shape = [to_tir(n) for n in (*b.shape[:-2], b.shape[-1], b.shape[-2])]
        return TensorRef(te.compute(shape, lambda *at: b.tensor(*at[:-2], at[-1], at[-2])))

    def _dots(self, builder: KernelBuilder, right: TensorRef, has_many_rows: bool) -> None:
        """A task takes some vectors of the long side, and meets them with each of the short one."""
        gemm = self.gemm
        many, few = (gemm.rows, gemm.columns) if has_many_rows else (gemm.columns, gemm.rows)
        with builder.kernel("gemv by dots", gemm.flops) as evaluator:
            k, finish = evaluator.kernel, builder.epilogue(evaluator)
            count = min(_STREAMS, k.width(gemm.dtype))
            if isinstance(many, int):
                count = min(count, 1 << (many - 1).bit_length())
            grid = gemm.batches, ceil_div(many, count)
            with k.tasks(grid[0] * grid[1]) as task, k.loop(few) as one:
                batch, block = k.unravel(task, grid)
                first, is_whole = block * count, round_up(many, count) == many
                each = [k.let(minimum(first + i, many - 1), many - 1) for i in range(count)]
                rows, columns = (each, [one]) if has_many_rows else ([one], each)
                lefts = [(self.problem.a, self._left(batch, row)) for row in rows]
                rights = [(right, (*self._matrix(batch), column)) for column in columns]
                sums = _dot_products(evaluator, lefts, rights, gemm)
                lanes = k.lanes(
                    count, count if is_whole else k.let(minimum(many - first, count), count)
                )
                at = first + lanes.index
                row, column = (at, one) if has_many_rows else (one, at)
                finish((*self._position(batch, row), column), sums, lanes)


def _dot_products(
    evaluator: Evaluator,
    lefts: Sequence[tuple[TensorRef, Shape]],
    rights: Sequence[tuple[TensorRef, Shape]],
    gemm: Gemm,
) -> Value:
    """Return in the lanes of one vector the product of each of `lefts` with each of `rights`."""
    k, count = evaluator.kernel, len(lefts) * len(rights)
    width = k.width(gemm.dtype) * max(4 // count, 1)  # four sums hide an addition's latency
    totals = [k.variable(gemm.dtype, width, 0) for _ in range(count)]
    blocks = BlockedSum(k, totals, ceil_div(gemm.k_size, width), GEMM_BLOCKS, in_scratch=True)

    def step(i: Extent, lanes: Lanes) -> None:
        def read(operand: tuple[TensorRef, Shape]) -> Value:
            value = evaluator.read(operand[0], (*operand[1], i), lanes)
            return value if (mask := k.mask(lanes)) is None else mask.select(value, 0)

        left, right = list(map(read, lefts)), list(map(read, rights))
        for total, (x, y) in zip(totals, ((x, y) for x in left for y in right), strict=True):
            total.set(x.fma(y, total.value))
        blocks.count()

    k.vectors(gemm.k_size, width, step)
    blocks.finish()
    vectors = [total.value for total in totals]
    while len(vectors) > 1:
        vectors = [_added_in_pairs(a, b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    (result,) = vectors
    while result.width > count:
        result = _added_in_pairs(result)
    return result


def _added_in_pairs(first: Value, *others: Value) -> Value:
    end = first.width * (1 + len(others))
    return first.shuffle(range(0, end, 2), *others) + first.shuffle(range(1, end, 2), *others)
