"""Turns a program and its kernels' objects into a shared library and a header."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...runtime.errors import Error, InternalError, ReturnCode
from ...runtime.seal import add_seal
from ...targets.cpu import Cpu
from ...targets.gpu import Gpu, Target, host_of
from ...toolchain import linker
from ...toolchain.errors import attempting
from ...toolchain.folders import temporary_root, work_folder
from ...toolchain.publishing import publish
from ..codegen.device_code import NO_CODE, DeviceCode
from ..program.liveness import with_heap_buffers
from ..program.memory_plan import MemoryPlan
from ..program.program import Program
from ..program.transfers import with_transfers
from .c_text import model_function
from .data_object import write_data_object
from .description import describe
from .header import header_source
from .tables import entry_source
from .weights_section import PLACEHOLDER, fill_weights_section

# A link may hold the weights twice. The rest is so as not to take the last of a shared disk.
_ROOM_FOR_WEIGHTS = 4
_KERNELS_NAMED = 5


def write_library(
    program: Program,
    objects: Mapping[str, Path | bytes],
    path: Path,
    target: Target,
    *,
    header: bool = True,
    code: DeviceCode = NO_CODE,
    options: Mapping[str, Any] | None = None,
) -> Path:
    """Write the library at `path`, and its header beside it. A failure leaves both as they were.

    `objects` gives the object of each of the host's kernels, by symbol. `code` has the rest.
    `options` go into the description.
    """
    check_destination(path, header=header)
    names = dict.fromkeys(step.kernel for step in program.steps)
    if missing := sorted(names.keys() - objects.keys() - code.units.keys()):
        raise InternalError(f"these kernels were not built: {', '.join(missing)}")
    kernels = {objects[name]: name for name in names if name in objects}
    function, cpu = model_function(path.stem), host_of(target)
    with work_folder(_roomy_folder(program, path)) as work, naming_kernels(program):
        source, description, weights = _model_parts(program, target, function, work, code, options)
        # Another linker may put something after the weights.
        is_filled_later = not cpu.cc and any(weights)
        data = _data_object(work, description, [PLACEHOLDER] if is_filled_later else weights, cpu)
        runtime = _as_file(linker.runtime_object(cpu), work, "runtime")
        parts = [linker.compile_entry(source, cpu), runtime, data]
        if isinstance(target, Gpu):
            parts.append(_as_file(linker.runtime_object(cpu, target.api), work, "launcher"))
        parts += [_as_file(kernel, work, name) for kernel, name in kernels.items()]
        linker.link(parts, work / "library.so", cpu)
        if is_filled_later:
            fill_weights_section(work / "library.so", weights)
        add_seal(work / "library.so")
        data.unlink()
        files: dict[Path, Path | bytes] = {}
        if header:
            files[path.with_suffix(".h")] = header_source(program, function).encode()
        with attempting(f"write {path}"):
            publish({**files, path: work / "library.so"})
    return path


@contextmanager
def naming_kernels(program: Program) -> Iterator[None]:
    """Add to a tool's complaint the source nodes of each kernel that it mentions."""
    try:
        yield
    except InternalError as error:
        words = set(re.findall(r"\w+", error.args[0]))
        sources = {step.kernel: step.sources for step in program.steps if step.kernel in words}
        lines = [f"The kernel {k} is for {', '.join(s)}." for k, s in sources.items() if s]
        error.args = ("\n".join([error.args[0], *lines[:_KERNELS_NAMED]]),)
        raise


def _roomy_folder(program: Program, path: Path) -> Path | None:
    """Return the library's folder if that for temporary files is too small to link in."""
    buffers = {buffer for step in program.steps for buffer in step.buffers}
    weights = sum(buffer.data.nbytes for buffer in buffers if buffer.data is not None)
    with attempting(f"use {temporary_root()} (TMPDIR)"):
        free = shutil.disk_usage(temporary_root()).free
    return path.parent if free < _ROOM_FOR_WEIGHTS * weights else None


def _as_file(content: Path | bytes, folder: Path, name: str) -> Path:
    if isinstance(content, Path):
        return content
    (folder / f"{name}.o").write_bytes(content)
    return folder / f"{name}.o"


def check_destination(path: Path, *, header: bool = True) -> None:
    """Refuse a path that cannot take a library. A driver can call this before its long work."""
    try:
        problem = _problem(path, header)
    except OSError as error:
        problem = error.strerror
    if problem:
        raise Error(f"cannot write {path}: {problem}", ReturnCode.INVALID_PATH)


def _problem(path: Path, header: bool) -> str | None:
    if not path.parent.is_dir():
        return f"there is no folder {path.parent}"
    if path.is_dir():
        return f"it is a folder; name a file, such as {path / 'model.so'}"
    if header and path.suffix == ".h":
        return "that is the header's name; end the library's in .so"
    if header and path.with_suffix(".h").is_dir():
        return f"its header's name, {path.with_suffix('.h')}, is taken by a folder"
    for file in [path, path.with_suffix(".h")] if header else [path]:
        if file.exists() and not file.is_file():
            return f"{file} is a device, a pipe or a socket; name an ordinary file"
    if not os.access(path.parent, os.W_OK | os.X_OK, effective_ids=True):
        return f"the folder {path.parent} is read-only for you"
    return None


def write_model_files(
    program: Program, target: Target, function: str, folder: Path
) -> tuple[Path, Path]:
    """Write and return all that is particular to a model, kernels aside: its C and its data."""
    source, description, weights = _model_parts(program, target, function, folder, NO_CODE, None)
    return source, _data_object(folder, description, weights, host_of(target))


def _model_parts(
    program: Program,
    target: Target,
    function: str,
    folder: Path,
    code: DeviceCode,
    options: Mapping[str, Any] | None,
) -> tuple[Path, str, list[memoryview]]:
    """Write a model's C, and return it with the description and the weights."""
    program = with_heap_buffers(program)
    if isinstance(target, Gpu):
        program = with_transfers(program, target.alignment)
    plan, source = MemoryPlan(program), folder / "entry.c"
    if isinstance(target, Gpu):
        plan.add_device(code, target.alignment)
    source.write_text(entry_source(program, host_of(target), plan, function))
    return source, describe(program, target, plan, options), plan.chunks


def _data_object(folder: Path, description: str, weights: Sequence[memoryview], cpu: Cpu) -> Path:
    write_data_object(folder / "data.o", description, weights, like=linker.runtime_object(cpu))
    return folder / "data.o"
