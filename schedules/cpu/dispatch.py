"""Which schedules can compute what, the default first."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from ...ir.problems import (
    Attention,
    CacheAppend,
    Computation,
    Convolution,
    DecoderAttention,
    Matmul,
    NarrowMatmul,
    Pool,
    Recurrence,
    is_empty,
)
from ...ir.symbolic import estimate, product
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
    planar,
    pools,
    recurrent,
    winograd,
)
from .arithmetic import arithmetics
from .conv_geometry import Geometry
from .narrow_arithmetic import integer_dots

# Fewer elements than this are stored one by one in the time of a launch or two.
_MIN_TRANSPOSED_APART = 1024


def schedule(builder: KernelBuilder) -> None:
    """Emit a computation's kernels, by the algorithm that the builder's config names."""
    computation = builder.computation
    algorithms = list(_algorithms(builder))
    if not algorithms:
        (extern.schedule if extern.accepts(computation) else generic.schedule)(builder)
        return
    name, emit = builder.choices.pick("algorithm", algorithms, lambda algorithm: algorithm[0])
    if "planar" in name or not _is_transposed_apart(builder):
        emit(builder)
        return
    with builder.deferring_epilogue():
        emit(builder)
    generic.schedule(builder)


def _is_transposed_apart(builder: KernelBuilder) -> bool:
    """Say whether the epilogue would scatter so many lanes that a kernel of its own wins."""
    problem = builder.computation.problem
    if not isinstance(problem, Matmul | Convolution | Pool):
        return False
    return estimate(product(problem.result.shape)) >= _MIN_TRANSPOSED_APART and builder.scatters()


def _algorithms(builder: KernelBuilder) -> Iterator[Algorithm]:
    computation, cpu = builder.computation, builder.cpu
    if isinstance(computation.problem, NarrowMatmul) and not is_empty(computation.problem):
        narrow = list(narrow_matmul.candidates(computation.problem, cpu))
        yield from narrow
        if narrow and integer_dots(cpu, computation.problem.format):
            return  # a float matmul would give another answer
    match problem := computation.problem:
        case Matmul() if not is_empty(problem):
            yield from matmul.candidates(problem, cpu, problem.b in computation.constants)
        case Pool() if not is_empty(problem):
            yield from pools.candidates(problem, builder)
        case Attention() if not is_empty(problem):
            yield from attention.candidates(problem)
        case CacheAppend():
            yield "append", partial(cache_append.schedule, problem)
        case DecoderAttention() if not is_empty(problem):
            yield "decoder attention", partial(decoder_attention.schedule, problem)
        case Convolution() if computation.feeders:
            yield "chain", chains.schedule
        case Convolution() if not is_empty(problem) and _is_usual(problem, computation):
            yield from _convolutions(problem, builder)
        case Recurrence() if not is_empty(problem):
            yield "recurrence", partial(recurrent.schedule, problem)


def _is_usual(problem: Convolution, computation: Computation) -> bool:
    is_fixed = all(isinstance(extent, int) for extent in problem.weight.shape)
    can_pack = problem.weight in computation.constants or (is_fixed and problem.zero is None)
    return len(problem.window.size) == 2 and can_pack


def _convolutions(problem: Convolution, builder: KernelBuilder) -> Iterator[Algorithm]:
    geometries = [Geometry.of(problem, each) for each in arithmetics(builder.cpu, problem)]
    algorithms, cycles = _channels_last(geometries, builder)
    planars = list(planar.candidates(geometries[0], builder, cycles)) if geometries else []
    yield from (algorithm for algorithm, is_promising in planars if is_promising)
    yield from algorithms
    yield from (algorithm for algorithm, is_promising in planars if not is_promising)


def _channels_last(
    geometries: Sequence[Geometry], builder: KernelBuilder
) -> tuple[list[Algorithm], float]:
    """Return the algorithms with channels in their lanes, and the estimated cycles of the first."""
    computation, cpu = builder.computation, builder.cpu
    if not geometries:
        return [], 0
    problem, first = geometries[0].problem, geometries[0]
    in_lanes = [found for geometry in geometries for found in depthwise.candidates(geometry, cpu)]
    if in_lanes and problem.groups > 1:  # a GEMM for each small group would leave most lanes empty
        return in_lanes, depthwise.cycles(first, cpu)
    directs = [geometry for geometry in geometries if geometry.padding is not None]
    # On integers Winograd's algorithm is exact, but it needs words, which a byte instruction beats.
    has_byte_instruction = directs and directs[0].arithmetic.is_one_instruction
    has_byte_instruction = has_byte_instruction and not cpu.panel_bytes  # other levels lack it
    is_allowed = computation.options.winograd if problem.zero is None else not has_byte_instruction
    winograds: list[tuple[Algorithm, float]] = []
    if is_allowed and problem.weight in computation.constants:
        winograds = [pair for each in geometries for pair in winograd.candidates(each, builder)]
    promising = [algorithm for algorithm, share in winograds if share < 1]
    algorithms = [*in_lanes, *promising, *(x for each in directs for x in direct.candidates(each))]
    algorithms += [algorithm for algorithm, share in winograds if share >= 1]
    share = min([1, *(share for _, share in winograds)])
    return algorithms, share * direct.cycles(first, cpu) * cpu.vector_passes
