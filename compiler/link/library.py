"""Turns a program and its kernels' objects into a library and a header."""

from __future__ import annotations

import os
import re
import shutil
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

from ...runtime.errors import Error, InternalError, ReturnCode
from ...runtime.seal import add_seal
from ...targets.cpu import Cpu
from ...targets.gpu import Gpu, Target, host_of
from ...toolchain import linker
from ...toolchain.errors import attempting
from ...toolchain.folders import temporary_root, work_folder
from ...toolchain.publishing import Content, publish
from ..codegen.device_code import NO_CODE, DeviceCode
from ..program.liveness import with_heap_buffers
from ..program.memory_plan import MemoryPlan, host_weights
from ..program.program import Program
from ..program.transfers import with_transfers
from .archive import write_archive
from .c_text import model_function
from .cmake import package_path, package_source
from .data_object import write_data_object
from .description import describe
from .header import header_source
from .tables import Level, entry_source
from .weights_section import PLACEHOLDER, sealed_with_weights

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
    levels: Mapping[Cpu, Program] | None = None,
    subroutines: Sequence[bytes] = (),
    cmake: bool = False,
) -> Path:
    """Write the library at `path`, and its header beside it. A failure leaves both as they were.

    `objects` gives the object of each of the host's kernels, by symbol. `code` has the rest.
    `options` go into the description. `levels` has `program` for each processor, best first.
    `subroutines` are the objects of what the kernels call.
    """
    check_destination(path, header=header)
    levels = levels or {host_of(target): program}
    # The least level comes first: each object has weak float16 conversions, and the first are kept.
    programs = [*levels.values()][::-1]
    names = dict.fromkeys(step.kernel for each in programs for step in each.steps)
    if missing := sorted(names.keys() - objects.keys() - code.units.keys()):
        raise InternalError(f"these kernels were not built: {', '.join(missing)}")
    kernels = {objects[name]: name for name in names if name in objects}
    function, cpu, is_static = model_function(path.stem), host_of(target), path.suffix == ".a"
    with work_folder(_roomy_folder(program, path)) as work, naming_kernels(program):
        source, descriptions, weights = _model_parts(levels, target, function, work, code, options)
        # Another linker may put something after the weights.
        is_filled_later = not cpu.cc and not is_static and any(weights)
        data = _data_object(work, descriptions, [PLACEHOLDER] if is_filled_later else weights, cpu)
        runtime = _as_file(linker.runtime_object(cpu), work, "runtime")
        parts, library = [linker.compile_entry(source, cpu), runtime], work / "library"
        if isinstance(target, Gpu):
            parts.append(_as_file(linker.runtime_object(cpu, target.api), work, "launcher"))
        parts += [_as_file(kernel, work, name) for kernel, name in kernels.items()]
        parts += [_as_file(x, work, f"subroutine_{i}") for i, x in enumerate(subroutines)]
        content: Content = library
        if is_static:
            write_archive(parts, data, library, function)
        else:
            # With a SONAME, a program that is linked as `cc main.c ./model.so` would not find it.
            linker.link(
                [*parts, data], library, cpu, path.name if cmake or cpu.is_android else None
            )
            if is_filled_later:
                content = sealed_with_weights(library, weights)
            else:
                add_seal(library)
            data.unlink()
        files: dict[Path, Content] = {}
        if header:
            files[path.with_suffix(".h")] = header_source(program, function).encode()
        if cmake:
            files[package_path(path)] = os.fsencode(package_source(path, is_static))
        with attempting(f"write {path}"):
            publish({**files, path: content})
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
    levels = {host_of(target): program}
    source, descriptions, weights = _model_parts(levels, target, function, folder, NO_CODE, None)
    return source, _data_object(folder, descriptions, weights, host_of(target))


def _model_parts(
    programs: Mapping[Cpu, Program],
    target: Target,
    function: str,
    folder: Path,
    code: DeviceCode,
    options: Mapping[str, Any] | None,
) -> tuple[Path, list[bytes], list[memoryview]]:
    """Write a model's C. Return it with the descriptions, the least level's first, and the data."""
    programs = {cpu: with_heap_buffers(program) for cpu, program in programs.items()}
    if isinstance(target, Gpu):
        programs = {cpu: with_transfers(x, target.alignment) for cpu, x in programs.items()}
    weights = host_weights(list(programs.values()))
    plans = {cpu: MemoryPlan(program, weights) for cpu, program in programs.items()}
    *_, plan = plans.values()
    if isinstance(target, Gpu):
        plan.add_device(code, target.alignment)
    more: dict[str, Any] = {"options": options} if options else {}
    more["weights_crc32"] = reduce(lambda crc, chunk: zlib.crc32(chunk, crc), plan.chunks, 0)
    levels, descriptions = [], list[bytes]()
    for cpu, program in reversed(programs.items()):
        _check_addresses(program, plans[cpu], cpu)
        if len(programs) > 1:
            more |= {"levels": [x.name for x in programs], "level": cpu.name}
            more["features"] = cpu.features
        levels.append(Level(program, cpu, plans[cpu], sum(len(x) + 1 for x in descriptions)))
        descriptions.append(describe(program, target, plans[cpu], more))
    (folder / "entry.c").write_text(entry_source(levels[::-1], function))
    return folder / "entry.c", descriptions, plan.chunks


def _check_addresses(program: Program, plan: MemoryPlan, cpu: Cpu) -> None:
    """The runtime checks the sizes that are dynamic."""
    if cpu.pointer_bytes == 8:
        return
    ports = (*program.all_inputs, *program.all_outputs)
    sizes: dict[str, object] = {f'the tensor "{x.name}"': x.bytes for x in ports}
    sizes |= {"the weights": plan.data_bytes, "the arena": plan.arenas[0].bytes}
    for subject, size in sizes.items():
        if isinstance(size, int) and size >= 2**31:
            raise Error(
                f"{subject} would take {size} bytes, which is too large for the 32-bit addresses "
                f"of {cpu.name!r}; make it smaller than 2 GiB, or choose a 64-bit target",
                ReturnCode.UNSUPPORTED,
            )


def _data_object(
    folder: Path, descriptions: Sequence[bytes], weights: Sequence[memoryview], cpu: Cpu
) -> Path:
    write_data_object(folder / "data.o", descriptions, weights, like=linker.runtime_object(cpu))
    return folder / "data.o"
