"""The schedule for any tensor expression: vectorised, threaded, and fused by rows where it can be.

Element-wise work, data movement, reductions, pools, softmax and the norms all come here.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial, reduce

from ...ir.symbolic import (
    Extent,
    Shape,
    Symbol,
    as_atom,
    ceil_div,
    estimate,
    expecting,
    is_at_most,
    maximum,
    minimum,
    product,
    symbols,
    unravel,
)
from ...ir.te import STRETCH, TensorRef
from ..emit.builder import Argument, KernelBuilder
from ..emit.evaluator import Evaluator
from ..emit.kernel import Lanes
from ..emit.memory import Memory
from ..emit.nests import VECTORS_PER_TASK, Body, Nest, cheapest_nest
from ..emit.stages import Stage, Stages, find_stages
from ..emit.values import Value, item_bytes
from .transposes import find_tiling, interleaved_axis

# A lone row of up to this many elements is quicker on one thread than as a launch for each stage.
_SHORT_ROW = 1 << 16
# A row is in L1, so its loop is bound by instructions; four vectors share an iteration's overhead.
_ROW_REGISTERS = 4
# Up to this length, a vector of rows beats a vector along each row, whose lanes must be combined.
_SHORT_DYNAMIC_ROW = 16
# An ArgMax's lanes take longer to combine. Its other rows are planned as long ones, since a vector
# of rows would be mostly empty for a few of those.
_SHORT_SEARCHED_ROW, _LONG_SEARCHED_ROW = 64, 2048
_MANY_ROWS = 64
# Short rows go through each stage together, so that their dependency chains overlap.
_ROWS_ELEMENTS, _MAX_ROWS = 1024, 16
_MAX_REGISTERS = 7  # in a vector of any nest


def schedule(builder: KernelBuilder) -> None:
    _compute(builder, builder.outputs)


def materialize(builder: KernelBuilder, tensor: TensorRef) -> None:
    """Compute a tensor into a temporary, from which later kernels read it."""
    _compute(builder, {tensor: builder.temporary(tensor.dtype, tensor.shape)})


def _compute(builder: KernelBuilder, targets: dict[TensorRef, Argument]) -> None:
    found = find_stages(list(targets), builder.stored)
    is_usual: Extent = 1
    long: dict[str, int] = {}
    lengths = {stage.reduction_length for stage in found.stages if _reduces_dynamic_rows(stage)}
    if len(lengths) == 1:
        is_searched = any(stage.finds_index for stage in found.stages)
        limit, length = _SHORT_SEARCHED_ROW if is_searched else _SHORT_DYNAMIC_ROW, lengths.pop()
        # Not for empty rows, of which there may be any number.
        is_usual -= minimum(length, is_at_most(length, limit))
        short = {symbol.name: _SHORT_DYNAMIC_ROW // 2 for symbol in symbols(length)}
        long = dict.fromkeys(short, _LONG_SEARCHED_ROW) if is_searched else {}
        with builder.only_if(1 - is_usual), builder.untuned(), expecting(short):
            _by_stages(builder, found, targets, registers=1)
    elif len(found.stages) == 1 and (stretched := _stretched_rows(builder, found.stages[0])):
        # Where nothing is repeated after all, rows of any length merge into one.
        sizes = (is_at_most(product(y.shape), product(x.shape)) for y, x in stretched.items())
        is_usual -= reduce(minimum, sizes)
        with builder.only_if(1 - is_usual), builder.untuned():
            builder.stored |= {y: replace(x, shape=y.shape) for y, x in stretched.items()}
            _by_stages(builder, found, targets, registers=1)
    with builder.only_if(is_usual), expecting(long):
        _emit(builder, found, targets)
    builder.stored.update(targets)


def _stretched_rows(builder: KernelBuilder, stage: Stage) -> dict[TensorRef, Argument]:
    """Return the dynamic broadcasts of dense operands, if any is along the last of several axes."""
    found, tensors = {}, [stage.tensor]
    for tensor in tensors:
        operands = [] if tensor in builder.stored else list(map(TensorRef, tensor.op.input_tensors))
        tensors += (x for x in operands if x not in tensors)
        source = builder.stored.get(operands[0]) if operands and tensor.op.tag == STRETCH else None
        if source and not source.region and tensor != stage.tensor:
            found[tensor] = source
    has_rows = not stage.reduces and product(stage.tensor.shape[:-1]) != 1
    return found if has_rows and any(y.shape[-1] != x.shape[-1] for y, x in found.items()) else {}


def _reduces_dynamic_rows(stage: Stage) -> bool:
    shape = stage.tensor.shape
    is_one_extent = isinstance(as_atom(stage.reduction_length), Symbol)
    return is_one_extent and shape[-1:] == (1,) and estimate(product(shape)) >= _MANY_ROWS


def _emit(builder: KernelBuilder, found: Stages, targets: dict[TensorRef, Argument]) -> None:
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
    else:
        _by_stages(builder, found, targets, registers)


def _by_stages(
    builder: KernelBuilder, found: Stages, targets: dict[TensorRef, Argument], registers: int
) -> None:
    for stage in found.stages:
        shape = stage.tensor.shape
        target = targets.get(stage.tensor) or builder.temporary(stage.tensor.dtype, shape)
        name = "reduction" if stage.reduces else "elementwise"
        with builder.kernel(name, work=product(shape) * stage.reduction_length) as evaluator:
            body = _body(evaluator, stage, (), builder.memory(target))
            if stage.reduces:  # each element is costly, so one vector makes a task
                vectors = builder.choices.number("reduction grain", 1, (4, 16))
            else:
                vectors = builder.choices.number("grain", VECTORS_PER_TASK, (32, 2048))
            if not stage.reduces and (tiling := find_tiling(evaluator, stage.tensor)):
                tiling.parallel(body, stage.widest_dtype)
            else:
                nest = _nest(evaluator, stage, shape, body, registers)
                fastest = None if stage.reduces else interleaved_axis(evaluator, stage.tensor)
                replace(nest, fastest=fastest).parallel(body, vectors)
        builder.stored[stage.tensor] = target


def _by_rows(
    builder: KernelBuilder, found: Stages, targets: dict[TensorRef, Argument], registers: int
) -> None:
    """Take each row through all the stages while it is in the nearest cache."""
    axes = found.row_axes
    rows = found.stages[0].tensor.shape[:axes]
    length = max((product(stage.tensor.shape[axes:]) for stage in found.stages), key=estimate)
    most = minimum(maximum(_ROWS_ELEMENTS // maximum(length, 1), 1), _MAX_ROWS) if rows else 1
    most = minimum(most, maximum(product(rows), 1))
    with (
        builder.kernel("rows", work=product(rows) * length) as evaluator,
        evaluator.kernel.tasks(ceil_div(product(rows), most)) as task,
    ):
        k, kept, fetcher = evaluator.kernel, {}, _fetcher(found.stages, targets)
        first = k.let(task * most) if most != 1 else task
        count = k.let(minimum(product(rows) - first, most)) if most != 1 else 1
        for stage in found.stages:
            tensor, rest = stage.tensor, stage.tensor.shape[axes:]
            if tensor not in targets:
                room = (most * product(rest) + _MAX_REGISTERS * k.width("uint8"),)
                kept[tensor] = replace(Memory.scratch(k, tensor.dtype, room), shape=(most, *rest))
            with k.loop(count, last=most - 1) as r:
                row = unravel(k.let(first + r, product(rows) - 1) if most != 1 else task, rows)
                for earlier, memory in kept.items():
                    if earlier != tensor:
                        evaluator.sources[earlier] = partial(_read_row, memory, r, axes)
                if tensor in kept:
                    body = _body(evaluator, stage, row, kept[tensor], (r,))
                else:
                    body = _body(evaluator, stage, row, builder.memory(targets[tensor]))
                if stage is fetcher and stage.reduces:
                    like = max([*kept][:-1], key=lambda x: estimate(product(x.shape)))
                    fetch = _prefetcher(builder, like, row, most)
                    evaluator.sources[like] = partial(_fetch_and_read, fetch, kept[like], r, axes)
                elif stage is fetcher:
                    body = partial(_in_turn, _prefetcher(builder, tensor, row, most), body)
                _nest(evaluator, stage, rest, body, registers).serial(body)
            if tensor in targets:
                evaluator.sources[tensor] = builder.memory(targets[tensor])


def _fetcher(stages: Sequence[Stage], targets: Collection[TensorRef]) -> Stage | None:
    """Return the stage that works in scratch, and has the most time to wait for memory."""
    kept = [stage for stage in stages if stage.tensor not in targets]
    first = next((i for i, stage in enumerate(kept) if not stage.reduces), len(kept))
    return max(kept[first:], key=lambda stage: stage.has_exponential, default=None)


def _prefetcher(builder: KernelBuilder, like: TensorRef, row: Shape, rows: Extent) -> Body:
    """While a row is computed in scratch, fetch its place in the outputs, and later inputs."""
    ahead: dict[Argument, Extent] = {}
    if estimate(product(like.shape)) * item_bytes(like.dtype) * 2 > builder.cpu.l2_bytes:
        ahead = dict.fromkeys(builder.stored.values(), rows * product(like.shape[len(row) :]))
        ahead |= dict.fromkeys(builder.outputs.values(), 0)

    def fetch(rest: Shape, lanes: Lanes) -> None:
        for argument in (x for x in ahead if x.shape == like.shape):
            memory = builder.memory(argument)
            start = memory.kernel.in_lane(memory.position((*row, *rest)), 0) + ahead[argument]
            memory.prefetch_run(start, lanes.width, level=2)

    return fetch


def _in_turn(first: Body, second: Body, rest: Shape, lanes: Lanes) -> None:
    first(rest, lanes)
    second(rest, lanes)


def _fetch_and_read(
    fetch: Body, memory: Memory, slot: Extent, axes: int, indices: Shape, lanes: Lanes
) -> Value:
    fetch(indices[axes:], lanes)
    return _read_row(memory, slot, axes, indices, lanes)


def _read_row(memory: Memory, slot: Extent, axes: int, indices: Shape, lanes: Lanes) -> Value:
    return memory.read((slot, *indices[axes:]), lanes)


def _body(
    evaluator: Evaluator,
    stage: Stage,
    row: Sequence[Extent],
    memory: Memory,
    slot: Shape | None = None,
) -> Body:
    """`slot` is the row's place in scratch, which is written in order and has a vector to spare."""

    def body(rest: Shape, lanes: Lanes) -> None:
        indices = (*row, *rest)
        value, at = (
            evaluator.read(stage.tensor, indices, lanes),
            memory.position((*(slot or row), *rest)),
        )
        k = evaluator.kernel
        if slot and lanes.count not in (1, lanes.width) and k.lane_step(at, lanes) == 1:
            # The next stage would wait for a masked store to reach the cache.
            at, lanes = at - lanes.index, k.lanes(lanes.width)
            at += lanes.index
        memory.store(at, value, lanes)

    return body


def _nest(evaluator: Evaluator, stage: Stage, shape: Shape, body: Body, registers: int) -> Nest:
    def emit(nest: Nest) -> None:
        nest.serial(body)

    return cheapest_nest(
        evaluator.kernel, shape, stage.widest_dtype, stage.reduces, emit, registers
    )
