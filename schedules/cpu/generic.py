"""The schedule for any tensor expression: vectorised, threaded, and fused by rows where it can be.

Element-wise work, data movement, reductions, pools, softmax and the norms all come here.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.symbolic import Extent, Shape, estimate, product, unravel
from ...ir.te import TensorRef
from ..emit.builder import Argument, KernelBuilder
from ..emit.evaluator import Evaluator
from ..emit.kernel import Lanes
from ..emit.memory import Memory
from ..emit.nests import VECTORS_PER_TASK, Body, Nest, cheapest_nest
from ..emit.stages import Stage, Stages, find_stages

# A lone row of up to this many elements is quicker on one thread than as a launch for each stage.
_SHORT_ROW = 1 << 15
# A row is in L1, so its loop is bound by instructions; four vectors share an iteration's overhead.
_ROW_REGISTERS = 4


def schedule(builder: KernelBuilder) -> None:
    _compute(builder, builder.outputs)


def materialize(builder: KernelBuilder, tensor: TensorRef) -> None:
    """Compute a tensor into a temporary, from which later kernels read it."""
    _compute(builder, {tensor: builder.temporary(tensor.dtype, tensor.shape)})


def _compute(builder: KernelBuilder, targets: dict[TensorRef, Argument]) -> None:
    found = find_stages(list(targets), builder.stored)
    shapes = [stage.tensor.shape for stage in found.stages]
    # Several vectors at once overlap the long dependency chains of functions such as `exp`.
    is_all_reductions = all(stage.reduces for stage in found.stages)
    is_short = all(isinstance(n := product(s), int) and n <= _SHORT_ROW for s in shapes)
    is_by_rows = len(shapes) > 1 and (
        is_short or estimate(product(shapes[0][: found.row_axes])) > 1
    )
    # They also share the work of looking up a row, which LLVM repeats after every store.
    looks_up = all(stage.looks_up_rows and not stage.reduces for stage in found.stages)
    default = _ROW_REGISTERS if is_by_rows or looks_up else 1
    registers = 1 if is_all_reductions else builder.choices.number("registers", default, (1, 2, 4))
    if is_by_rows:
        _by_rows(builder, found, targets, registers)
        builder.stored.update(targets)
        return
    for stage, shape in zip(found.stages, shapes, strict=True):
        target = targets.get(stage.tensor) or builder.temporary(stage.tensor.dtype, shape)
        with builder.kernel("reduction" if stage.reduces else "elementwise") as evaluator:
            body = _body(evaluator, stage, (), builder.memory(target), 0)
            if stage.reduces:  # each element is costly, so one vector makes a task
                vectors = builder.choices.number("reduction grain", 1, (4, 16))
            else:
                vectors = builder.choices.number("grain", VECTORS_PER_TASK, (32, 2048))
            _nest(evaluator, stage, shape, body, registers).parallel(body, vectors)
        builder.stored[stage.tensor] = target


def _by_rows(
    builder: KernelBuilder, found: Stages, targets: dict[TensorRef, Argument], registers: int
) -> None:
    """Take each row through all the stages while it is in the nearest cache."""
    axes = found.row_axes
    rows = found.stages[0].tensor.shape[:axes]
    with builder.kernel("rows") as evaluator, evaluator.kernel.tasks(product(rows)) as task:
        k = evaluator.kernel
        row = unravel(task, rows)
        for stage in found.stages:
            rest = stage.tensor.shape[axes:]
            if stage.tensor in targets:
                memory, skipped = builder.memory(targets[stage.tensor]), 0
            else:
                memory, skipped = Memory.scratch(k, stage.tensor.dtype, rest), axes
            body = _body(evaluator, stage, row, memory, skipped)
            _nest(evaluator, stage, rest, body, registers).serial(body)
            evaluator.sources[stage.tensor] = memory.row_reader(skipped)


def _body(
    evaluator: Evaluator, stage: Stage, row: Sequence[Extent], memory: Memory, skipped: int
) -> Body:
    def body(rest: Shape, lanes: Lanes) -> None:
        indices = (*row, *rest)
        memory.write(indices[skipped:], evaluator.read(stage.tensor, indices, lanes), lanes)

    return body


def _nest(evaluator: Evaluator, stage: Stage, shape: Shape, body: Body, registers: int) -> Nest:
    def emit(nest: Nest) -> None:
        nest.serial(body)

    return cheapest_nest(
        evaluator.kernel, shape, stage.widest_dtype, stage.reduces, emit, registers
    )
