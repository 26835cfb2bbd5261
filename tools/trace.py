"""Writes a run in Chrome's trace format, which Perfetto also opens."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from ..runtime.errors import Error, ReturnCode

if TYPE_CHECKING:
    from .profiling import KernelTime

Span: TypeAlias = tuple[int, int]  # start and end, in nanoseconds


def write_trace(path: Path, kernels: Sequence[KernelTime], spans: Sequence[Span]) -> None:
    kernel_spans = [spans[kernel.step] for kernel in kernels]
    events = [
        {
            "name": kernel.schedule,
            "cat": "kernel",
            "ph": "X",
            "pid": 1,
            "tid": 1,
            "ts": start / 1e3,
            "dur": (end - start) / 1e3,
            "args": {
                "kernel": kernel.kernel,
                "sources": kernel.sources,
                "shape": kernel.shape,
                "flops": kernel.flops,
            },
        }
        for kernel, (start, end) in zip(kernels, kernel_spans, strict=True)
    ]
    try:
        path.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}))
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}", ReturnCode.INVALID_PATH) from None
