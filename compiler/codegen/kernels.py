"""Builds the kernels of each distinct group, in parallel, and keeps them in a cache."""

from __future__ import annotations

import hashlib
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import tvm

from ...runtime.errors import Error, InternalError
from ...schedules.choices import Choices
from ...schedules.cpu.llvm import generate
from ...schedules.cpu.selection import schedule
from ...schedules.gpu import selection as gpu_selection
from ...schedules.gpu import source as gpu_source
from ...schedules.problems import Plan
from ...schedules.writing.draft import Draft
from ...targets.gpu import Gpu, Target, host_of
from . import build_cache
from .lowering import Lowering

Progress = Callable[[str, int, int], None]

# Forking workers costs about as much as building this many small kernels.
_FEWEST_FOR_WORKERS = 3
_SOURCE_SUFFIXES = {"cuda": ".cu", "opencl": ".cl"}


@dataclass(frozen=True)
class Built:
    """One group's object code, or its source for a GPU. `names` has each launch's symbol."""

    plan: Plan
    names: tuple[str, ...]
    code: bytes
    choices: Choices  # what the schedule asked, and which of the wanted answers it could take

    @property
    def is_for_device(self) -> bool:
        return self.plan.launches[0].grid is not None


def build_kernels(
    lowerings: Sequence[Lowering], target: Target, progress: Progress, dump: Path | None = None
) -> list[Built]:
    """Return the kernels of each group. With `dump`, write their TIR and code there."""
    keys = [_key(lowering, target) for lowering in lowerings]
    distinct = dict(zip(keys, lowerings, strict=True))
    built = {} if dump else {key: found for key in distinct if (found := build_cache.load(key))}
    jobs = [
        _Job(key, lowering, target, dump) for key, lowering in distinct.items() if key not in built
    ]
    progress("kernels", len(built), len(distinct))
    for job, result in _run(jobs):
        built[job.key] = result
        build_cache.save(job.key, result)
        progress("kernels", len(built), len(distinct))
    return [built[key] for key in keys]


def build_uncached(lowering: Lowering, target: Target) -> Built:
    """Build one group's kernels here. The cache would only fill up with a tuner's candidates."""
    return _Job(_key(lowering, target), lowering, target, None).build()


@dataclass(frozen=True)
class _Job:
    key: str
    lowering: Lowering
    target: Target
    dump: Path | None

    def build(self) -> Built:
        try:
            return self._build()
        except Error:
            raise
        except Exception as error:
            raise InternalError(f"building {self} failed: {error!r}") from error

    def _build(self) -> Built:
        computation = self.lowering.computation()
        choices = Choices(self.lowering.choices, is_lenient=True)
        if isinstance(self.target, Gpu) and not self.lowering.on_host:
            if on_device := gpu_selection.write(computation, self.target, choices):
                return self._source(on_device, self.target, choices)
            choices = Choices(self.lowering.choices, is_lenient=True)
        draft = Draft(computation, host_of(self.target), choices)
        schedule(draft)
        return self._object(draft, choices)

    def _object(self, draft: Draft, choices: Choices) -> Built:
        functions = self._named(draft)
        module = generate(functions, host_of(self.target))
        if self.dump:
            (self.dump / f"{[*functions][-1]}.s").write_text(module.inspect_source("s"))
        with tempfile.TemporaryDirectory(prefix="nnkiln-") as folder:
            path = Path(folder, "kernel.o")
            module.write_to_file(str(path))
            return Built(draft.plan(), tuple(functions), path.read_bytes(), choices)

    def _source(self, draft: Draft, gpu: Gpu, choices: Choices) -> Built:
        functions = self._named(draft)
        text = gpu_source.generate(functions, gpu)
        if self.dump:
            file = self.dump / f"{[*functions][-1]}{_SOURCE_SUFFIXES[gpu.api]}"
            file.write_text(f"{gpu_source.preamble(gpu)}\n{text}")
        return Built(draft.plan(), tuple(functions), text.encode(), choices)

    def _named(self, draft: Draft) -> dict[str, Any]:
        """Return the TIR of each launch, by its symbol."""
        names = [
            f"{launch.schedule.split()[0]}_{self.key[:12]}_{position}"
            for position, launch in enumerate(draft.plan().launches)
        ]
        if self.dump:
            text = "\n".join(function.script() for function in draft.functions)
            (self.dump / f"{names[-1]}.tir").write_text(text)
        return dict(zip(names, draft.functions, strict=True))

    def __str__(self) -> str:
        sources = dict.fromkeys(node.source for node in self.lowering.group.nodes)
        return f"the kernel for {', '.join(sources)}"


# In a worker, the jobs that it was forked with. They hold closures, which cannot be sent.
_inherited: Sequence[_Job] = ()


def _inherit(jobs: Sequence[_Job]) -> None:
    global _inherited
    _inherited = jobs


def _build_inherited(position: int) -> Built:
    return _inherited[position].build()


def _run(jobs: Sequence[_Job]) -> Iterator[tuple[_Job, Built]]:
    workers = min(len(os.sched_getaffinity(0)), len(jobs))
    if workers < 2 or len(jobs) < _FEWEST_FOR_WORKERS or multiprocessing.current_process().daemon:
        yield from ((job, job.build()) for job in jobs)
        return
    # Forked, so that no worker spends three seconds on importing TVM.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _inherit, (jobs,))
    try:
        futures = {pool.submit(_build_inherited, i): job for i, job in enumerate(jobs)}
        for future in as_completed(futures):
            try:
                yield futures[future], future.result()
            except BrokenProcessPool as error:
                raise InternalError(f"a worker died before {futures[future]} was built") from error
    finally:
        pool.shutdown(cancel_futures=True)


@cache
def _compiler_digest() -> bytes:
    """Identify all the code that decides what a kernel is, so that no cached one can be stale."""
    root = Path(__file__).parents[2]
    digest = hashlib.sha256(tvm.__version__.encode())
    sources = [*root.glob("schedules/**/*.py"), *root.glob("compiler/ops/*.py")]
    sources += [Path(__file__), Path(__file__).with_name("lowering.py")]
    for path in sorted(sources):
        digest.update(path.read_bytes())
    return digest.digest()


def _key(lowering: Lowering, target: Target) -> str:
    text = f"{target} {host_of(target).llvm_options()}\n{lowering.signature}"
    return hashlib.sha256(_compiler_digest() + text.encode(errors="surrogatepass")).hexdigest()
