"""Matrix products."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from ...targets.cpu import Cpu
from ..expressions import TensorRef
from ..problems import Matmul
from ..symbolic import Extent, Shape, ceil_div, product, ravel, unravel
from . import generic
from .draft import Argument, Draft, Schedule
from .kernel import Lanes
from .panels import MatrixPanels, pack_panel
from .products import Blocking, Feed, Multiplication, Product, Segment, blockings
from .values import Value, item_bytes


def candidates(problem: Matmul, cpu: Cpu) -> Iterator[Schedule]:
    *batch, rows, columns = problem.result.shape
    dtype, depth = problem.result.dtype, problem.a.shape[-1]
    if not dtype.startswith("float"):
        return
    # Against a single matrix, the batches are only more rows.
    if product(problem.b.shape[:-2]) == 1:
        batch, rows = [], product(batch) * rows
    whole = Product(product(batch), rows, columns, depth, dtype, depth * item_bytes(dtype))
    for blocking in blockings(whole, cpu):
        yield partial(_write, problem, whole, blocking)


def broadcast(shape: Shape, at: Sequence[Extent]) -> Shape:
    """Return the indices into a tensor of `shape` that broadcasting pairs with `at`."""
    aligned = at[len(at) - len(shape) :]
    return tuple(0 if extent == 1 else i for extent, i in zip(shape, aligned, strict=True))


def _write(problem: Matmul, whole: Product, blocking: Blocking, draft: Draft) -> None:
    a, b, shape = problem.a, problem.b, problem.result.shape
    panels = packed_panels(draft, b, blocking.tile.columns)
    if draft.strides(a)[-1] is None:
        generic.materialize(draft, a)

    def position(batch: Extent, row: Extent) -> Shape:
        return unravel(batch * whole.rows + row, shape[:-1])

    with draft.kernel(f"matmul {blocking}", whole.flops, whole.cycles(draft.cpu)) as evaluator:
        finish = draft.epilogue(evaluator)

        def left(batch: Extent, first: Extent, count: Extent) -> Feed:
            def feed(rows: Sequence[Extent]) -> Iterator[Segment]:
                starts = [broadcast(a.shape[:-1], position(batch, row)) for row in rows]
                yield Segment(0, whole.depth, lambda r, k: evaluator.read(a, (*starts[r], k)))

            return feed

        def matrix(batch: Extent) -> Extent:
            return ravel(broadcast(b.shape[:-2], position(batch, 0)[:-1]), b.shape[:-2])

        def store(batch: Extent, row: Extent, column: Extent, sums: Value, lanes: Lanes) -> None:
            finish((*position(batch, row), column), sums, lanes)

        memory = draft.memory(panels)
        Multiplication(evaluator.kernel, whole, blocking, memory, matrix, left, store).write()


def packed_panels(draft: Draft, b: TensorRef, columns: int) -> Argument:
    """Pack the right operand: at compile time if it is constant, or else in a kernel."""
    *batch, depth, total = b.shape
    shape = (product(batch), ceil_div(total, columns), depth, columns)
    if b in draft.computation.constants:
        return draft.packed(b, MatrixPanels(columns), shape)
    panels = draft.temporary(b.dtype, shape)
    with draft.kernel("pack") as evaluator, evaluator.kernel.tasks(shape[0] * shape[1]) as task:
        matrix, panel = unravel(task, shape[:2])
        at = unravel(matrix, batch)
        pack_panel(
            draft.memory(panels),
            (matrix, panel),
            panel * columns,
            total,
            lambda step, column, lanes: evaluator.read(b, (*at, step, column), lanes),
        )
    return panels
