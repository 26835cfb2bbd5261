"""Builds the kernels of each distinct group, in parallel, and keeps them in a cache."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ...ir.builder import GraphBuilder
from ...ir.problems import Launch, Plan
from ...ir.symbolic import Extent, Shape, Symbol, expecting, substitute
from ...runtime.errors import InternalError
from ...runtime.resource_limits import usable_cores
from ...schedules.choices import Choices
from ...schedules.cpu.dispatch import schedule
from ...schedules.cpu.llvm import generate, quicker_options
from ...schedules.emit.builder import KernelBuilder
from ...schedules.emit.subroutines import Subroutine
from ...schedules.gpu import dispatch as gpu_selection
from ...schedules.gpu import source as gpu_source
from ...targets.cpu import Cpu
from ...targets.gpu import Gpu, Target, host_of
from ...toolchain.errors import stage
from ...toolchain.forking import memory_file
from ...toolchain.workers import WorkerError, WorkerFailure, Workers
from ..instrument import Progress, write_dump
from . import build_cache
from .lowering import Lowering
from .templates import templates_of

_SOURCE_SUFFIXES = {"cuda": ".cu", "opencl": ".cl"}


@dataclass(frozen=True)
class Built:
    """One group's object code, or its source for a GPU. `names` has each launch's symbol."""

    plan: Plan
    names: tuple[str, ...]
    code: bytes
    choices: Choices  # what the schedule asked, and which of the wanted answers it could take
    extents: Shape | None = None  # what a CPU's kernels take, if not the model's symbols
    subroutines: tuple[Subroutine, ...] = ()  # that the kernels call
    subroutine_code: tuple[bytes, ...] = ()  # added last, as the cache keeps each apart

    @property
    def is_for_device(self) -> bool:
        return self.plan.launches[0].grid is not None

    def given(self, arguments: Mapping[Symbol, Extent]) -> Built:
        """Return a template's kernels as one of its groups calls them."""

        def bound(*extents: Extent) -> Shape:
            return tuple(substitute(extent, arguments) for extent in extents)

        def called(x: Launch) -> Launch:
            tasks, cycles, scratch, flops = bound(x.tasks, x.cycles, x.scratch_bytes, x.flops)
            return replace(x, tasks=tasks, cycles=cycles, scratch_bytes=scratch, flops=flops)

        launches = tuple(map(called, self.plan.launches))
        temporaries = tuple(replace(x, shape=bound(*x.shape)) for x in self.plan.temporaries)
        plan = replace(self.plan, launches=launches, temporaries=temporaries)
        choices = copy(self.choices)
        choices.conditions = {k: substitute(x, arguments) for k, x in choices.conditions.items()}
        return replace(self, plan=plan, choices=choices, extents=tuple(arguments.values()))


def build_kernels(
    lowerings: Sequence[Lowering], target: Target, progress: Progress, dump: Path | None = None
) -> list[Built]:
    """Return the kernels of each group. With `dump`, write their TIR and code there."""
    if isinstance(target, Gpu):
        return _build_distinct(lowerings, target, progress, dump)
    templates = templates_of(lowerings)
    built = _build_distinct([x.lowering for x in templates], target, progress, dump)
    return [kernels.given(x.arguments) for kernels, x in zip(built, templates, strict=True)]


def _build_distinct(
    lowerings: Sequence[Lowering], target: Target, progress: Progress, dump: Path | None
) -> list[Built]:
    keys = [_key(lowering, target) for lowering in lowerings]
    distinct = dict(zip(keys, lowerings, strict=True))
    jobs = [_Job(key, lowering, target, dump) for key, lowering in distinct.items()]
    jobs.sort(key=lambda job: job.lowering.group.anchor is None)  # the long ones first

    def build(request: int | _SubroutineJob) -> Any:
        """A worker has the groups from its fork, but the subroutines are known only later."""
        return (jobs[request] if isinstance(request, int) else request).build()

    # Even a lone kernel is built in a worker, since LLVM ends the process in which it fails.
    with closing(Workers(build, usable_cores())) as workers:
        built: dict[str, Built] = _run(workers, dict(enumerate(jobs)), partial(progress, "kernels"))
        called = {x: None for kernels in built.values() for x in kernels.subroutines}
        shared = [_SubroutineJob(x, host_of(target), dump) for x in called]
        objects: dict[str, bytes] = _run(workers, {job: job for job in shared}, lambda *_: None)
    code = {job.subroutine: objects[job.key] for job in shared}
    return [_with_subroutines(built[key], code.__getitem__) for key in keys]


def _with_subroutines(built: Built, code: Callable[[Subroutine], bytes]) -> Built:
    return replace(built, subroutine_code=tuple(map(code, built.subroutines)))


def _run(
    workers: Workers[Any, Any],
    jobs: Mapping[Any, _Job | _SubroutineJob],
    progress: Callable[[int, int], None],
) -> dict[str, Any]:
    """Return what each job builds, or has left in the cache, by its key. `jobs` are by request."""
    keys = (job.key for job in jobs.values() if not job.dump)
    built = {key: found for key in keys if (found := build_cache.load(key))}
    progress(len(built), len(jobs))
    for request, answer in workers.each([x for x, job in jobs.items() if job.key not in built]):
        job = jobs[request]
        if isinstance(answer, WorkerFailure):
            report = f"failed to build {job}: {answer.reason}\n{answer.details}"
            error = answer.error or InternalError(report.strip())
            raise error from WorkerError(answer.details or answer.reason)
        built[job.key] = answer
        build_cache.save(job.key, answer)
        progress(len(built), len(jobs))
    return built


def build_uncached(lowering: Lowering, target: Target) -> Built:
    """Build one group's kernels here. The cache would only fill up with a tuner's candidates."""

    def shared(subroutine: Subroutine) -> bytes:  # few, and common to many candidates
        job = _SubroutineJob(subroutine, host_of(target), None)
        code: bytes | None = build_cache.load(job.key)
        if code is None:
            build_cache.save(job.key, code := job.build())
        return code

    def build(lowering: Lowering) -> Built:
        built = _Job(_key(lowering, target), lowering, target, None).build()
        return _with_subroutines(built, shared)

    if isinstance(target, Gpu):
        return build(lowering)
    (template,) = templates_of([lowering])
    return build(template.lowering).given(template.arguments)


@dataclass(frozen=True)
class _Job:
    key: str
    lowering: Lowering
    target: Target
    dump: Path | None

    def build(self) -> Built:
        builder = GraphBuilder(variables=self.lowering.variables)
        with stage(f"build {self}"), builder.active(), expecting(self.lowering.typical):
            try:
                return self._build()
            except InternalError as error:
                raise InternalError(f"failed to build {self}: {error.args[0]}") from error

    def _build(self) -> Built:
        computation = self.lowering.computation()
        choices = Choices(self.lowering.choices)
        if isinstance(self.target, Gpu) and not self.lowering.on_host:
            if on_device := gpu_selection.emit(computation, self.target, choices):
                return self._source(on_device, self.target, choices)
            choices = Choices(self.lowering.choices)
        builder = KernelBuilder(computation, host_of(self.target), choices)
        schedule(builder)
        return self._object(builder, choices)

    def _object(self, builder: KernelBuilder, choices: Choices) -> Built:
        functions = self._named(builder)
        code = _object_code(functions, host_of(self.target), self.dump, builder.has_hot_loops)
        called = tuple(builder.subroutines)
        return Built(builder.plan(), tuple(functions), code, choices, subroutines=called)

    def _source(self, builder: KernelBuilder, gpu: Gpu, choices: Choices) -> Built:
        functions = self._named(builder)
        launches = zip(functions, builder.plan().launches, strict=True)
        threads = {name: x.grid.threads for name, x in launches if x.grid}
        text = gpu_source.generate(functions, threads, gpu)
        if self.dump:
            name = f"{[*functions][-1]}{_SOURCE_SUFFIXES[gpu.api]}"
            write_dump(self.dump, name, f"{gpu_source.preamble(gpu)}\n{text}")
        return Built(builder.plan(), tuple(functions), text.encode(), choices)

    def _named(self, builder: KernelBuilder) -> dict[str, Any]:
        """Return the TIR of each launch, by its symbol."""
        names = [
            f"{launch.schedule.split()[0]}_{self.key[:12]}_{position}"
            for position, launch in enumerate(builder.plan().launches)
        ]
        if self.dump:
            text = "\n".join(function.script() for function in builder.functions)
            write_dump(self.dump, f"{names[-1]}.tir", text)
        return dict(zip(names, builder.functions, strict=True))

    def __str__(self) -> str:
        nodes = self.lowering.group.nodes
        operators = ", ".join(dict.fromkeys(node.operator.name for node in nodes))
        sources = ", ".join(dict.fromkeys(node.source for node in nodes if node.source))
        return f"the kernel {self.key[:12]} ({operators}) for {sources or 'a step of our own'}"


@dataclass(frozen=True)
class _SubroutineJob:
    subroutine: Subroutine
    cpu: Cpu
    dump: Path | None

    @property
    def key(self) -> str:
        return _digest(self.subroutine.symbol(self.cpu))

    def build(self) -> bytes:
        name, function = self.subroutine.symbol(self.cpu), self.subroutine.function(self.cpu)
        if self.dump:
            write_dump(self.dump, f"{name}.tir", function.script())
        return _object_code({name: function}, self.cpu, self.dump)

    def __str__(self) -> str:
        return f"the subroutine {self.subroutine.symbol(self.cpu)}"


def _object_code(
    functions: Mapping[str, Any], cpu: Cpu, dump: Path | None, has_hot_loops: bool = True
) -> bytes:
    # TVM gives an object only as a file. This one is in memory, so no disk can be too full.
    with quicker_options(cpu, has_hot_loops) as options, os.fdopen(memory_file(), "rb") as file:
        module = generate(functions, cpu, options)
        if dump:
            write_dump(dump, f"{[*functions][-1]}.s", module.inspect_source("s"))
        module.write_to_file(f"/proc/self/fd/{file.fileno()}", "o")
        return file.read()


def _key(lowering: Lowering, target: Target) -> str:
    return _digest(f"{target} {host_of(target).llvm_options()}\n{lowering.signature}")


def _digest(text: str) -> str:
    content = build_cache.COMPILER_DIGEST + text.encode(errors="surrogatepass")
    return hashlib.sha256(content).hexdigest()
