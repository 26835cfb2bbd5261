"""Which schedules can compute what, best guess first."""

from __future__ import annotations

from collections.abc import Iterator

from ...targets.cpu import Cpu
from ..expressions import TensorRef
from ..problems import Attention, Computation, Convolution, Matmul, Problem, Recurrence
from . import attention, chains, depthwise, direct, extern, generic, matmul, recurrent, winograd
from .arithmetic import arithmetics
from .draft import Schedule
from .images import Geometry


def candidates(computation: Computation, cpu: Cpu) -> Iterator[Schedule]:
    """Yield the ways to write a computation's kernels. The last one can write any."""
    match problem := computation.problem:
        case Matmul() if not _is_empty(problem):
            if problem.zero is None or problem.b in computation.constants:
                yield from matmul.candidates(problem, cpu)
        case Attention() if not _is_empty(problem):
            yield from attention.candidates(problem, cpu)
        case Convolution() if computation.feeders:
            yield chains.schedule
        case Convolution() if not _is_empty(problem) and _is_usual(problem, computation):
            yield from _convolutions(problem, computation, cpu)
        case Recurrence() if not _is_empty(problem):
            yield from recurrent.candidates(problem, cpu)
    yield extern.schedule if extern.accepts(computation) else generic.schedule


def _is_empty(problem: Problem) -> bool:
    return any(isinstance(x, TensorRef) and 0 in x.shape for x in vars(problem).values())


def _is_usual(problem: Convolution, computation: Computation) -> bool:
    return len(problem.window.size) == 2 and problem.weight in computation.constants


def _convolutions(problem: Convolution, computation: Computation, cpu: Cpu) -> Iterator[Schedule]:
    geometries = [Geometry.of(problem, arithmetic) for arithmetic in arithmetics(cpu, problem)]
    directs = [geometry for geometry in geometries if geometry.padding is not None]
    for geometry in geometries:
        yield from depthwise.candidates(geometry, cpu)
    # On integers Winograd's algorithm is exact, but it needs words, which a byte instruction beats.
    has_byte_instruction = directs and directs[0].arithmetic.is_one_instruction
    if computation.options.winograd if problem.zero is None else not has_byte_instruction:
        for geometry in geometries:
            yield from winograd.candidates(geometry, cpu)
    for geometry in directs:
        yield from direct.candidates(geometry, cpu)
