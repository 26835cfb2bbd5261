"""Which schedules can compute what, the default first."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from ...ir.problems import (
    Attention,
    CacheAppend,
    Computation,
    Convolution,
    DecoderAttention,
    Matmul,
    NarrowMatmul,
    Recurrence,
    is_empty,
)
from ...targets.cpu import Cpu
from ..emit.builder import Algorithm, KernelBuilder
from . import (
    attention,
    cache_append,
    chains,
    decoder_attention,
    depthwise,
    direct,
    extern,
    generic,
    matmul,
    narrow_matmul,
    recurrent,
    winograd,
)
from .arithmetic import arithmetics
from .conv_geometry import Geometry
from .narrow_arithmetic import integer_dots


def schedule(builder: KernelBuilder) -> None:
    """Emit a computation's kernels, by the algorithm that the builder's config names."""
    computation = builder.computation
    if algorithms := list(_algorithms(computation, builder.cpu)):
        _, emit = builder.choices.pick("algorithm", algorithms, lambda algorithm: algorithm[0])
    else:
        emit = extern.schedule if extern.accepts(computation) else generic.schedule
    emit(builder)


def _algorithms(computation: Computation, cpu: Cpu) -> Iterator[Algorithm]:
    if isinstance(computation.problem, NarrowMatmul) and not is_empty(computation.problem):
        narrow = list(narrow_matmul.candidates(computation.problem, cpu))
        yield from narrow
        if narrow and integer_dots(cpu, computation.problem.format):
            return  # a float matmul would give another answer
    match problem := computation.problem:
        case Matmul() if not is_empty(problem):
            if problem.zero is None or problem.b in computation.constants:
                yield from matmul.candidates(problem, cpu)
        case Attention() if not is_empty(problem):
            yield from attention.candidates(problem)
        case CacheAppend():
            yield "append", partial(cache_append.schedule, problem)
        case DecoderAttention() if not is_empty(problem):
            yield "decoder attention", partial(decoder_attention.schedule, problem)
        case Convolution() if computation.feeders:
            yield "chain", chains.schedule
        case Convolution() if not is_empty(problem) and _is_usual(problem, computation):
            yield from _convolutions(problem, computation, cpu)
        case Recurrence() if not is_empty(problem):
            yield "recurrence", partial(recurrent.schedule, problem)


def _is_usual(problem: Convolution, computation: Computation) -> bool:
    is_fixed = all(isinstance(extent, int) for extent in problem.weight.shape)
    can_pack = problem.weight in computation.constants or (is_fixed and problem.zero is None)
    return len(problem.window.size) == 2 and can_pack


def _convolutions(problem: Convolution, computation: Computation, cpu: Cpu) -> Iterator[Algorithm]:
    geometries = [Geometry.of(problem, arithmetic) for arithmetic in arithmetics(cpu, problem)]
    directs = [geometry for geometry in geometries if geometry.padding is not None]
    in_lanes = [found for geometry in geometries for found in depthwise.candidates(geometry, cpu)]
    yield from in_lanes
    if in_lanes and problem.groups > 1:
        return  # a GEMM for each small group would leave most lanes empty
    # On integers Winograd's algorithm is exact, but it needs words, which a byte instruction beats.
    has_byte_instruction = directs and directs[0].arithmetic.is_one_instruction
    winograds: list[tuple[Algorithm, bool]] = []
    is_allowed = computation.options.winograd if problem.zero is None else not has_byte_instruction
    if is_allowed and problem.weight in computation.constants:
        winograds = [pair for each in geometries for pair in winograd.candidates(each, cpu)]
    yield from (algorithm for algorithm, is_promising in winograds if is_promising)
    for geometry in directs:
        yield from direct.candidates(geometry)
    yield from (algorithm for algorithm, is_promising in winograds if not is_promising)
