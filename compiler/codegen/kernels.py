"""Builds the kernels of each distinct group, in parallel, and keeps them in a cache."""

from __future__ import annotations

import hashlib
import multiprocessing
import os
import pickle
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import tvm

from ...runtime.errors import Error, InternalError
from ...schedules.choices import Choices
from ...schedules.cpu.draft import Draft
from ...schedules.cpu.llvm import generate
from ...schedules.cpu.selection import schedule
from ...schedules.problems import Plan
from ...targets.cache import cache_directory
from ...targets.cpu import Cpu
from .lowering import Lowering

Progress = Callable[[str, int, int], None]

_FORMAT = b"nnkiln kernel 1\n"
# Forking workers costs about as much as building this many small kernels.
_FEWEST_FOR_WORKERS = 3


@dataclass(frozen=True)
class Built:
    """The object code of one group. `names` has the symbol of each launch of `plan`."""

    plan: Plan
    names: tuple[str, ...]
    code: bytes
    choices: Choices  # what the schedule asked, and which of the wanted answers it could take


def build_kernels(
    lowerings: Sequence[Lowering], cpu: Cpu, progress: Progress, dump: Path | None = None
) -> list[Built]:
    """Return the kernels of each group. With `dump`, write their TIR and assembly there."""
    keys = [_key(lowering, cpu) for lowering in lowerings]
    distinct = dict(zip(keys, lowerings, strict=True))
    built = {} if dump else {key: found for key in distinct if (found := _load(key))}
    jobs = [
        _Job(key, lowering, cpu, dump) for key, lowering in distinct.items() if key not in built
    ]
    progress("kernels", len(built), len(distinct))
    for job, result in _run(jobs):
        built[job.key] = result
        _save(job.key, result)
        progress("kernels", len(built), len(distinct))
    return [built[key] for key in keys]


def build_uncached(lowering: Lowering, cpu: Cpu) -> Built:
    """Build one group's kernels here. The cache would only fill up with a tuner's candidates."""
    return _Job(_key(lowering, cpu), lowering, cpu, None).build()


@dataclass(frozen=True)
class _Job:
    key: str
    lowering: Lowering
    cpu: Cpu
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
        draft = Draft(computation, self.cpu, choices)
        schedule(draft)
        plan = draft.plan()
        names = tuple(
            f"{launch.schedule.split()[0]}_{self.key[:12]}_{position}"
            for position, launch in enumerate(plan.launches)
        )
        functions = dict(zip(names, draft.functions, strict=True))
        module = generate(functions, self.cpu)
        if self.dump:
            text = "\n".join(function.script() for function in functions.values())
            (self.dump / f"{names[-1]}.tir").write_text(text)
            (self.dump / f"{names[-1]}.s").write_text(module.inspect_source("s"))
        with tempfile.TemporaryDirectory(prefix="nnkiln-") as folder:
            path = Path(folder, "kernel.o")
            module.write_to_file(str(path))
            return Built(plan, names, path.read_bytes(), choices)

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


def _key(lowering: Lowering, cpu: Cpu) -> str:
    text = f"{cpu} {cpu.llvm_options()}\n{lowering.signature}"
    return hashlib.sha256(_compiler_digest() + text.encode(errors="surrogatepass")).hexdigest()


def _load(key: str) -> Built | None:
    """Return a cached kernel, unless it is missing or damaged."""
    try:
        stored = (cache_directory() / "kernels" / key).read_bytes().removeprefix(_FORMAT)
    except OSError:
        return None
    checksum, payload = stored[:32], stored[32:]
    if checksum != hashlib.sha256(key.encode() + payload).digest():
        return None
    built: Built = pickle.loads(payload)
    return built


def _save(key: str, built: Built) -> None:
    payload = pickle.dumps(built)
    folder = cache_directory() / "kernels"
    try:
        folder.mkdir(exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(_FORMAT + hashlib.sha256(key.encode() + payload).digest() + payload)
        Path(file.name).replace(folder / key)
    except OSError:
        pass  # a cache that cannot be written only costs time
