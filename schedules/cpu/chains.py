"""A depthwise convolution with its pointwise neighbours, one row of the result at a time.

The wide feature maps between them never exist: each is a ring buffer of the few rows in use.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeAlias

from ...ir.problems import POINTWISE, Convolution
from ...ir.symbolic import Extent, Shape, ceil_div, maximum, minimum
from ..emit.builder import Argument, KernelBuilder
from ..emit.evaluator import Evaluator
from ..emit.kernel import Lanes, both
from ..emit.memory import Memory
from ..emit.values import Value
from . import depthwise
from .arithmetic import FLOAT32
from .blocking import Blocking, Gemm
from .conv_geometry import Geometry
from .direct import packed_filters
from .gemm import GemmEmitter, KRange
from .microkernel import choose_tile

_Finish: TypeAlias = Callable[[Shape, Value, Lanes], None]
_RowEmitter: TypeAlias = Callable[[Extent, Extent], None]


def schedule(builder: KernelBuilder) -> None:
    computation = builder.computation
    assert isinstance(computation.problem, Convolution)
    links = [Geometry.of(p, FLOAT32) for p in (*computation.feeders, computation.problem)]
    blockings = [
        None if _is_depthwise(link) else _choose_blocking(builder, link, is_first=i == 0)
        for i, link in enumerate(links)
    ]
    weights = [
        packed_filters(builder, link, blocking.tile.columns, (1, 2, 3), 1)
        if blocking
        else depthwise.packed_taps(builder, link)
        for link, blocking in zip(links, blockings, strict=True)
    ]
    names = ["{}x{}".format(*link.window.size) for link in links]
    flops = sum(link.flops for link in links)
    cycles = ceil_div(flops, builder.cpu.vector_bytes)
    with builder.kernel(f"chain {' '.join(names)}", flops, cycles) as evaluator:
        k, finish = evaluator.kernel, builder.epilogue(evaluator)
        emitters: list[_RowEmitter] = []
        for i in reversed(range(len(links))):
            emitter = _row_emitter(builder, evaluator, links[i], blockings[i], weights[i], finish)
            emitters.insert(0, emitter)
            if i:
                finish = _through_ring(evaluator, links[i - 1].problem, links[i])
        samples, rows, _ = links[-1].pixels
        with k.tasks(samples * rows) as task:
            sample, y = k.unravel(task, (samples, rows))
            if not _is_depthwise(links[0]):
                _refill(evaluator, links[1], task, y, partial(emitters.pop(0), sample))
            for emit in emitters:
                emit(sample, y)


def _is_depthwise(link: Geometry) -> bool:
    return link.window != POINTWISE or link.problem.groups > 1


def _choose_blocking(builder: KernelBuilder, link: Geometry, is_first: bool) -> Blocking:
    choices, width = builder.choices, link.pixels[2]
    prefix = "expand " if is_first else "project "
    assert isinstance(width, int)
    tile = choose_tile(choices, builder.cpu, FLOAT32, width, link.outputs, prefix)
    has_panels = link.outputs > tile.columns
    is_whole_row = has_panels and choices.flag(f"{prefix}whole row", False)
    tiles = -(-width // tile.rows) if is_whole_row else 1
    in_loop = choices.flag(f"{prefix}finish in loop", False)
    return Blocking(tile, tiles, all_panels=True, finishes_in_loop=in_loop)


def _through_ring(evaluator: Evaluator, maker: Convolution, reader: Geometry) -> _Finish:
    """Have `reader` take its input from a ring, and return what puts `maker`'s results there."""
    x, span = reader.problem.x, reader.window.spans[0]
    ring = Memory.scratch(evaluator.kernel, x.dtype, (span, *x.shape[2:]))
    computing = Evaluator(evaluator.kernel, evaluator.sources)
    evaluator.sources[x] = lambda at, lanes: ring.read((at[1] % span, *at[2:]), lanes)

    def finish(at: Shape, acc: Value, lanes: Lanes) -> None:
        with computing.substituting(maker.result, lambda *_: acc):
            ring.write((at[1] % span, *at[2:]), computing.read(x, at, lanes), lanes)

    return finish


def _refill(
    evaluator: Evaluator, reader: Geometry, task: Extent, y: Extent, emit: Callable[[Extent], None]
) -> None:
    """Compute the rows under the window of row `y`, but not those that the row before left."""
    k, window, height = evaluator.kernel, reader.window, reader.problem.x.shape[1]
    top = reader.input_index(0, y, 0)
    kept = k.variable("int64", 1, 0)
    with k.when(both(k.follows_on(task), k.less(0, y))):
        kept.set(max(window.spans[0] - window.strides[0], 0))
    first = k.let(maximum(top + k.let(kept.value), 0))
    with k.loop(minimum(top + window.spans[0], height), first, last=height - 1) as row:
        emit(row)


def _row_emitter(
    builder: KernelBuilder,
    evaluator: Evaluator,
    link: Geometry,
    blocking: Blocking | None,
    weights: Argument,
    finish: _Finish,
) -> _RowEmitter:
    if blocking is None:
        run, vectors = depthwise.choose_run(builder.choices, link)
        return depthwise.Row(evaluator, link, builder.memory(weights), run, vectors, finish).emit
    width = link.pixels[2]
    gemm = Gemm(1, width, link.outputs, link.inputs, FLOAT32)

    def emit(sample: Extent, y: Extent) -> None:
        def feed(columns: Sequence[Extent]) -> Iterator[KRange]:
            def read(r: int, channel: Extent) -> Value:
                return evaluator.read(link.problem.x, (sample, y, columns[r], channel))

            yield KRange(0, link.inputs, read)

        def store(batch: Extent, x: Extent, channel: Extent, acc: Value, lanes: Lanes) -> None:
            finish((sample, y, x, channel), acc, lanes)

        emitter = GemmEmitter(
            evaluator.kernel,
            gemm,
            blocking,
            builder.memory(weights),
            matrix=lambda batch: 0,
            left=lambda batch, first: feed,
            finish=store,
            zero=None,
        )
        with evaluator.kernel.loop(ceil_div(width, blocking.tile.rows * blocking.tiles)) as block:
            emitter.emit_task(0, block, 0)

    return emit
