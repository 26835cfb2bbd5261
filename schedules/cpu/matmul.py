"""Matmul, as a GEMM on packed panels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from ...ir.problems import Matmul
from ...ir.symbolic import (
    Extent,
    Shape,
    at_most,
    broadcast_indices,
    ceil_div,
    length,
    minimum,
    product,
    ravel,
    unravel,
)
from ...ir.te import TensorRef, int64
from ...targets.cpu import Cpu
from ..emit.builder import Algorithm, Argument, KernelBuilder
from ..emit.evaluator import Evaluator
from ..emit.kernel import Lanes
from ..emit.memory import Memory
from ..emit.values import Value, item_bytes
from . import amx, gemv, generic
from .arithmetic import Arithmetic, arithmetics
from .blocking import Gemm
from .gemm import Feed, KRange
from .packing import MatrixPanels, add_column_sums, pack_panel


def candidates(problem: Matmul, cpu: Cpu, is_constant: bool) -> Iterator[Algorithm]:
    *batch, rows, columns = problem.result.shape
    k_size = min(problem.a.shape[-1], problem.b.shape[-2], key=length)  # they are tied
    # Against a single matrix, the batches are only more rows.
    if product(problem.b.shape[:-2]) == 1:
        batch, rows = [], product(batch) * rows
    for arithmetic in arithmetics(cpu, problem):
        is_fixed = isinstance(k_size, int) and isinstance(columns, int)
        if not is_constant and (arithmetic.is_matrix or (arithmetic.is_amx and not is_fixed)):
            continue
        row_bytes = k_size * item_bytes(arithmetic.operand)
        size = product(batch), rows, columns, k_size, arithmetic, row_bytes
        gemm = Gemm(*size, has_many_rows=not is_constant, is_packed_in_run=not is_constant)
        yield f"matmul{arithmetic}", partial(_emit, problem, gemm)


def _emit(problem: Matmul, gemm: Gemm, builder: KernelBuilder) -> None:
    is_left: Extent = 1
    for applies, emit in gemv.variants(problem, gemm, builder):
        if is_left != 0:
            with builder.only_if(is_left * applies), builder.untuned():
                emit(builder)
            is_left *= 1 - applies
    if is_left != 0:
        with builder.only_if(is_left):
            _emit_packed(problem, gemm, builder)


def _emit_packed(problem: Matmul, gemm: Gemm, builder: KernelBuilder) -> None:
    blocking, emitter = amx.choose_emitter(builder.choices, gemm, builder.cpu)
    arithmetic, b, shape = gemm.arithmetic, problem.b, problem.result.shape
    a = arithmetic.left(problem.a, problem.zero, whole_steps=True)
    # A panel that only one task reads is best packed by that task, into its own cache.
    is_read_once = not blocking.all_panels and at_most(
        gemm.rows, blocking.tiles * blocking.tile.rows
    )
    panels = None
    if b in builder.computation.constants or not is_read_once or problem.zero is not None:
        panels = packed_panels(builder, b, arithmetic, blocking.tile.columns)
    stride = builder.strides(a)[-1]
    if stride is None or (stride != 1 and arithmetic.unit > 1):
        generic.materialize(builder, a)
    *_, apart, stride = builder.strides(a)

    def position(batch: Extent, row: Extent) -> Shape:
        return unravel(batch * gemm.rows + row, shape[:-1])

    name = f"matmul{arithmetic} {blocking}"
    with builder.kernel(name, gemm.flops, gemm.cycles(builder.cpu)) as evaluator:
        k, finish = evaluator.kernel, builder.epilogue(evaluator)

        def read(start: Shape, step: Extent) -> Value:
            return arithmetic.read(k, lambda i, lanes: evaluator.read(a, (*start, i), lanes), step)

        def left(batch: Extent, first: Extent) -> Feed:
            def feed(rows: Sequence[Extent]) -> Iterator[KRange]:
                starts = [broadcast_indices(a.shape[:-1], position(batch, row)) for row in rows]
                found = [x for start in starts if (x := evaluator.locate(a, (*start, 0)))]
                rows_in = (found[0][0], [x[1] for x in found], apart) if found else ()
                yield KRange(0, gemm.steps, lambda r, step: read(starts[r], step), *rows_in)

            return feed

        def matrix(batch: Extent) -> Extent:
            return ravel(broadcast_indices(b.shape[:-2], position(batch, 0)[:-1]), b.shape[:-2])

        def store(batch: Extent, row: Extent, column: Extent, acc: Value, lanes: Lanes) -> None:
            finish((*position(batch, row), column), acc, lanes)

        def pack(target: Memory, source: Shape) -> None:
            _pack(evaluator, b, arithmetic, target, (), source)

        zero = evaluator.read(problem.zero, ()) if problem.zero else None
        if panels is None:
            absent = _panels_shape(b, arithmetic, blocking.tile.columns)
            weights = Memory.at(k, int64(0), gemm.dtype, absent)
            blocking = replace(blocking, fetches_panels=False, lookahead=0)
        else:
            weights = builder.memory(panels)
        operands = weights, matrix, left, store, zero, int(stride == 1)
        emitter(k, gemm, blocking, *operands, pack=None if panels else pack).emit()


def _panels_shape(b: TensorRef, arithmetic: Arithmetic, columns: int) -> Shape:
    *batch, k_size, total = b.shape
    return product(batch), ceil_div(total, columns), arithmetic.panel_k_size(1, k_size), columns


def packed_panels(
    builder: KernelBuilder, b: TensorRef, arithmetic: Arithmetic, columns: int
) -> Argument:
    """Pack the right operand: at compile time if it is constant, or else in a kernel."""
    shape = _panels_shape(b, arithmetic, columns)
    if b in builder.computation.constants:
        dtype = arithmetic.stored_dtype(product(b.shape))
        return builder.packed(b, MatrixPanels(arithmetic, columns, dtype), dtype, shape)
    panels = builder.temporary(arithmetic.dtype, shape)
    with builder.kernel("pack") as evaluator, evaluator.kernel.tasks(shape[0] * shape[1]) as task:
        matrix, panel = unravel(task, shape[:2])
        _pack(evaluator, b, arithmetic, builder.memory(panels), (matrix, panel), (matrix, panel, 0))
    return panels


def _pack(
    evaluator: Evaluator,
    b: TensorRef,
    arithmetic: Arithmetic,
    target: Memory,
    place: Shape,
    source: Shape,
) -> None:
    """Fill `target[place]` from the matrix, the panel and the first step that `source` has."""
    (matrix, panel, first), (*_, length, columns) = source, target.shape
    at, steps = unravel(matrix, b.shape[:-2]), arithmetic.right(b)

    def read(step: Extent, column: Extent, lanes: Lanes) -> Value:
        return evaluator.read(steps, (*at, first + step, column), lanes)

    count = minimum(steps.shape[-2], length)
    pack_panel(target, place, panel * columns, b.shape[-1], read, count)
    if arithmetic.is_bytes:
        add_column_sums(target, place, count)
