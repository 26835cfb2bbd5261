"""Which schedules can compute what, best guess first."""

from __future__ import annotations

from collections.abc import Iterator

from ...targets.cpu import Cpu
from ..expressions import TensorRef
from ..problems import Attention, Computation, Convolution, Matmul, Problem, Recurrence
from . import attention, depthwise, direct, extern, generic, matmul, recurrent, winograd
from .draft import Schedule
from .images import Geometry


def candidates(computation: Computation, cpu: Cpu) -> Iterator[Schedule]:
    """Yield the ways to write a computation's kernels. The last one can write any."""
    match problem := computation.problem:
        case Matmul() if not _is_empty(problem):
            yield from matmul.candidates(problem, cpu)
        case Attention() if not _is_empty(problem):
            yield from attention.candidates(problem, cpu)
        case Convolution() if not _is_empty(problem) and _is_usual(problem, computation):
            geometry = Geometry.of(problem)
            yield from depthwise.candidates(geometry, cpu)
            if computation.options.winograd:
                yield from winograd.candidates(geometry, cpu)
            yield from direct.candidates(geometry, cpu)
        case Recurrence() if not _is_empty(problem):
            yield from recurrent.candidates(problem, cpu)
    yield extern.schedule if extern.accepts(computation) else generic.schedule


def _is_empty(problem: Problem) -> bool:
    return any(isinstance(x, TensorRef) and 0 in x.shape for x in vars(problem).values())


def _is_usual(problem: Convolution, computation: Computation) -> bool:
    is_float = problem.result.dtype.startswith("float")
    return is_float and len(problem.window.size) == 2 and problem.weight in computation.constants
