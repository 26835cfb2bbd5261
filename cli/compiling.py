"""`nnkiln compile`: `nnkiln.compile`, and an account of what it wrote."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass

from ..runtime.description import read_description
from ..tools.inputs import Shapes
from ..tools.libraries import File
from ..tools.timing import Progress, silent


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


def compile_file(
    model: File,
    library: File,
    *,
    target: str = "host",
    mcpu: str | None = None,
    mattr: Sequence[str] | None = None,
    cc: str | None = None,
    shapes: Shapes | None = None,
    records: File | None = None,
    threads: int | None = None,
    output_names: Sequence[str] | None = None,
    winograd: bool = True,
    precision: str = "float32",
    dump: File | None = None,
    progress: Progress = silent,
) -> Compilation:
    start = time.perf_counter()
    progress("starting the compiler", 0, 1)
    from ..compiler.driver import compile

    counts: dict[str, int] = {}

    def follow(stage: str, done: int, total: int) -> None:
        if stage == "records":
            counts.update(kernels=total, tuned_kernels=done)
        progress(stage, done, total)

    path = compile(
        model,
        library,
        target=target,
        mcpu=mcpu,
        mattr=mattr,
        cc=cc,
        shapes=shapes,
        records=records,
        threads=threads,
        output_names=output_names,
        winograd=winograd,
        precision=precision,
        dump=dump,
        progress=follow,
    )
    description = read_description(path)
    return Compilation(
        library=str(path),
        header=str(path.with_suffix(".h")),
        target=description.target,
        bytes=path.stat().st_size,
        steps=len(description.steps),
        seconds=time.perf_counter() - start,
        **counts,
    )
