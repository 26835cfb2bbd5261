"""`nnkiln compile`: `nnkiln.compile`, and an account of what it wrote."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

from ..runtime.description import read_description
from ..tools.libraries import File
from ..tools.timing import Progress


@dataclass(frozen=True)
class Compilation:
    library: str
    header: str
    target: str
    bytes: int
    steps: int
    seconds: float
    kernels: int | None = None  # with records: how many there are, and how many follow one
    tuned_kernels: int | None = None
    timings: dict[str, float] | None = None  # seconds by stage, and by "stage/pass"


def compile_file(
    model: File, library: File, *, progress: Progress, timings: bool, **options: Any
) -> Compilation:
    start = time.perf_counter()
    progress("starting the compiler", 0, 1)
    from ..compiler.driver import compile

    counts: dict[str, int] = {}

    def follow(stage: str, done: int, total: int) -> None:
        if stage == "records":
            counts.update(kernels=total, tuned_kernels=done)
        progress(stage, done, total)

    seconds = {"start-up": time.perf_counter() - start}
    path = compile(model, library, progress=follow, timings=seconds, **options)
    description = read_description(path)
    return Compilation(
        library=str(path),
        header=str(path.with_suffix(".h")),
        target=description.target,
        bytes=path.stat().st_size,
        steps=len(description.steps),
        seconds=time.perf_counter() - start,
        timings=seconds if timings else None,
        **counts,
    )
