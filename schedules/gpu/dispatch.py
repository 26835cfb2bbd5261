"""Which GPU schedule computes what."""

from __future__ import annotations

from ...ir.problems import Attention, Computation, Convolution, Matmul, is_empty
from ...targets.gpu import Gpu
from ..choices import Choices
from ..cpu import extern
from . import attention, convolution, generic, matmul
from .builder import GpuKernelBuilder


def emit(computation: Computation, gpu: Gpu, choices: Choices) -> GpuKernelBuilder | None:
    """Return a computation's kernels, or None if it must run on the host."""
    if extern.accepts(computation):
        return None
    builder = GpuKernelBuilder(computation, gpu, choices)
    match problem := computation.problem:
        case Matmul() if not is_empty(problem):
            matmul.schedule(problem, builder)
        case Convolution() if not is_empty(problem):
            convolution.schedule(problem, builder)
        case Attention() if (
            not is_empty(problem) and not problem.sinks and attention.tiles(problem, gpu)
        ):
            attention.schedule(problem, builder)
        case _:
            generic.schedule(builder)
    if any(len(function.params) > gpu.max_arguments for function in builder.functions):
        return None
    return None if "float64" in builder.needed_dtypes and not gpu.has_float64 else builder
