"""The GPU schedule for any tensor expression: element-wise work, reductions, softmax and norms."""

from __future__ import annotations

from ...ir.symbolic import Shape, ceil_div, estimate, minimum, product
from ...ir.te import TensorRef
from ..emit.builder import Argument
from ..emit.stages import Stage, Stages, find_stages
from ..emit.values import item_bytes
from .builder import GpuKernelBuilder
from .evaluator import Team, ThreadEvaluator
from .memory import DeviceMemory
from .sizes import WARP, likely, runs

# Small enough that a small tensor still spreads over the device, and enough to fill it.
_THREADS = 128
# With this many threads on each multiprocessor, more of them hide no more of the memory's latency.
_BUSY_THREADS = 512
# Pooling a team's accumulators costs about as much as this many elements for each member.
_ELEMENTS_PER_MEMBER = 4
# Eight floats are one 32-byte sector, the least that the memory delivers.
_NEIGHBOURS = 8
# A block takes about as long over such a row as two more launches would.
_LONG_ROW = 1 << 14


def schedule(builder: GpuKernelBuilder) -> None:
    found = find_stages(list(builder.outputs), builder.stored)
    if _goes_by_rows(builder, found):
        _by_rows(builder, found)
        return
    for number, stage in enumerate(found.stages):
        tensor = stage.tensor
        target = builder.outputs.get(tensor) or builder.temporary(tensor.dtype, tensor.shape)
        if stage.reduces:
            _reduction(builder, stage, target, f"stage {number}")
        else:
            _elementwise(builder, tensor, target, f"stage {number}")
        builder.stored[tensor] = target


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def _elementwise(builder: GpuKernelBuilder, tensor: TensorRef, target: Argument, name: str) -> None:
    run = builder.choices.pick(f"{name} elements", runs(tensor.shape, builder.gpu, _BUSY_THREADS))
    grid = (*tensor.shape[:-1], tensor.shape[-1] // run) if tensor.shape else ()
    threads = min(_THREADS, builder.gpu.block_threads)
    with builder.launch("elementwise", ceil_div(product(grid), threads), threads) as evaluator:
        k, memory = evaluator.kernel, builder.memory(target)
        with k.below(k.block * threads + k.thread, product(grid)) as index:
            at = tuple(k.unravel(index, grid))
            places = [(*at[:-1], at[-1] * run + i) for i in range(run)] if at else [()]
            values = [evaluator.read(tensor, place) for place in places]
            memory.store_all([memory.position(place) for place in places], values)


def _reduction(builder: GpuKernelBuilder, stage: Stage, target: Argument, name: str) -> None:
    """Give each element a team of threads, as large as it takes to occupy the device."""
    tensor, gpu = stage.tensor, builder.gpu
    size = product(tensor.shape)
    # Neighbouring threads must read neighbouring elements: along the reduction, or the results.
    is_across = bool(tensor.shape) and likely(tensor.shape[-1]) >= _NEIGHBOURS
    largest = gpu.block_threads // (_NEIGHBOURS if is_across else 1)
    wanted = gpu.multiprocessors * _BUSY_THREADS // max(likely(size), 1)
    useful = estimate(stage.reduction_length) // _ELEMENTS_PER_MEMBER
    best = min(_power_of_two(min(wanted if is_across else max(wanted, WARP), useful)), largest)
    sizes = [best, *(n for n in (best * 2, best // 2, best * 4, best // 4, 1) if 0 < n <= largest)]
    members = builder.choices.pick(f"{name} team", sizes)
    teams = max(min(_THREADS, gpu.block_threads) // members, _NEIGHBOURS if is_across else 1)
    with builder.launch(f"reduction by {members}", ceil_div(size, teams), teams * members) as e:
        k = e.kernel
        if is_across:
            member, number = k.unravel(k.thread, (members, teams))
        else:
            number, member = k.unravel(k.thread, (teams, members))
        e.team = Team(members, member, number)
        index = k.block * teams + number
        # A team past the end repeats the last element, so that it reaches the barriers.
        at = k.unravel(k.let(minimum(index, size - 1), size - 1), tensor.shape)
        value = e.read(tensor, at)
        with k.when(k.less(member, 1)), k.when(k.less(index, size)):
            builder.memory(target).write(at, value)


def _row_length(found: Stages) -> int:
    lengths = [estimate(product(s.tensor.shape[found.row_axes :])) for s in found.stages]
    return max(*lengths, *(estimate(stage.reduction_length) for stage in found.stages))


def _goes_by_rows(builder: GpuKernelBuilder, found: Stages) -> bool:
    axes, length = found.row_axes, _row_length(found)
    reduced = [product(s.tensor.shape[axes:]) for s in found.stages if s.reduces]
    if len(found.stages) < 2 or not reduced or any(size != 1 for size in reduced):
        return False
    rows = likely(product(found.stages[0].tensor.shape[:axes]))
    fills_device = rows >= builder.gpu.multiprocessors
    pays = length >= WARP // 2 if fills_device else length <= _LONG_ROW
    return builder.choices.pick("by rows", [pays, not pays])


def _by_rows(builder: GpuKernelBuilder, found: Stages) -> None:
    """Give each row a block, which takes it through all the stages."""
    gpu, axes = builder.gpu, found.row_axes
    rows = found.stages[0].tensor.shape[:axes]
    wanted = gpu.multiprocessors * _BUSY_THREADS // max(likely(product(rows)), 1)
    length = _row_length(found)
    best = _power_of_two(max(min(wanted, length), length // (4 * _ELEMENTS_PER_MEMBER)))
    sizes = [min(max(n, WARP), gpu.block_threads) for n in (best, best // 2, best * 2, best // 4)]
    threads = builder.choices.pick("row threads", sizes)
    with builder.launch(f"rows by {threads}", product(rows), threads) as evaluator:
        k = evaluator.kernel
        evaluator.team = Team(threads, k.thread, 0)
        row = tuple(k.unravel(k.block, rows))
        for stage in found.stages:
            _row_stage(builder, evaluator, stage.tensor, row, stage is found.stages[-1])


def _row_stage(
    builder: GpuKernelBuilder,
    evaluator: ThreadEvaluator,
    tensor: TensorRef,
    row: Shape,
    is_last: bool,
) -> None:
    k, rest = evaluator.kernel, tensor.shape[len(row) :]
    size, target = product(rest), builder.outputs.get(tensor)
    if size == 1:
        at = (*row, *[0] * len(rest))
        value = evaluator.read(tensor, at)
        evaluator.sources[tensor] = lambda *_: value
        if target:
            with k.when(k.less(k.thread, 1)):
                builder.memory(target).write(at, value)
        return
    # Half of the shared memory is left for the reductions.
    room = builder.gpu.shared_bytes // 2 - k.shared_bytes
    if target is None and isinstance(size, int) and 0 < size * item_bytes(tensor.dtype) <= room:
        memory, skipped = DeviceMemory.shared(k, tensor.dtype, rest), len(row)
    else:
        memory, skipped = builder.memory(target or builder.temporary(tensor.dtype, tensor.shape)), 0
    with k.shared_out(size, k.thread, k.threads) as index:
        at = (*row, *k.unravel(index, rest))
        memory.write(at[skipped:], evaluator.read(tensor, at))
    evaluator.sources[tensor] = memory.row_reader(skipped)
    if not is_last:
        k.barrier(also_global=memory.argument is not None)
