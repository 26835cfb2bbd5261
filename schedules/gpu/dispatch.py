"""Which GPU schedule computes what."""

from __future__ import annotations

from ...ir.problems import Attention, Computation, Convolution, Matmul, is_empty
from ...targets.gpu import Gpu
from ..choices import Choices
from ..cpu import extern
from . import attention, convolution, generic, matmul
from .builder import GpuDraft


def write(computation: Computation, gpu: Gpu, choices: Choices) -> GpuDraft | None:
    """Return a computation's kernels, or None if it must run on the host."""
    if extern.accepts(computation):
        return None
    draft = GpuDraft(computation, gpu, choices)
    match problem := computation.problem:
        case Matmul() if not is_empty(problem):
            matmul.schedule(problem, draft)
        case Convolution() if not is_empty(problem):
            convolution.schedule(problem, draft)
        case Attention() if not is_empty(problem) and attention.tiles(problem, gpu):
            attention.schedule(problem, draft)
        case _:
            generic.schedule(draft)
    return None if "float64" in draft.needed_dtypes and not gpu.has_float64 else draft
