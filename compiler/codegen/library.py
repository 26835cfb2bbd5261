"""Turns a program and its kernels' objects into a shared library and a header."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path

from ...runtime.errors import Error, InternalError, ReturnCode
from ...targets import linker
from ...targets.gpu import Gpu, Target, host_of
from .c_text import model_function
from .data_object import write_data_object
from .description import describe
from .device_code import NO_CODE, DeviceCode
from .entry import entry_source
from .header import header_source
from .keeping import with_kept_buffers
from .layout import Layout
from .program import Program
from .transfers import with_transfers


def write_library(
    program: Program,
    objects: Mapping[str, Path],
    path: Path,
    target: Target,
    *,
    header: bool = True,
    code: DeviceCode = NO_CODE,
) -> Path:
    """Write the library at `path`, and its header beside it. A failure leaves both as they were.

    `objects` gives the object file of each of the host's kernels, by symbol. `code` has the rest.
    """
    check_destination(path, header=header)
    names = dict.fromkeys(step.kernel for step in program.steps)
    if missing := sorted(names.keys() - objects.keys() - code.units.keys()):
        raise InternalError(f"these kernels were not built: {', '.join(missing)}")
    kernels = dict.fromkeys(objects[name] for name in names if name in objects)
    function, cpu = model_function(path.stem), host_of(target)
    try:
        # Beside the destination, since a rename is atomic only within one file system.
        with tempfile.TemporaryDirectory(prefix=".nnkiln-", dir=path.parent) as name:
            work = Path(name).absolute()
            source, data = write_model_files(program, target, function, work, code)
            parts = [linker.compile_entry(source, cpu), linker.runtime_object(cpu), data]
            if isinstance(target, Gpu):
                parts.append(linker.runtime_object(cpu, target.api))
            linker.link([*parts, *kernels], work / "library.so", cpu, isinstance(target, Gpu))
            if header:
                (work / "library.h").write_text(header_source(program, function))
            (work / "library.so").replace(path)
            if header:
                (work / "library.h").replace(path.with_suffix(".h"))
    except OSError as error:
        raise Error(f"cannot write {path}: {error}", ReturnCode.FAILED) from None
    return path


def check_destination(path: Path, *, header: bool = True) -> None:
    """Refuse a path that cannot take a library. A driver can call this before its long work."""
    if not path.parent.is_dir():
        problem = f"there is no folder {path.parent}"
    elif path.is_dir():
        problem = f"it is a folder; name a file, such as {path / 'model.so'}"
    elif header and path.suffix == ".h":
        problem = "that is the header's name; end the library's in .so"
    elif header and path.with_suffix(".h").is_dir():
        problem = f"its header's name, {path.with_suffix('.h')}, is taken by a folder"
    else:
        return
    raise Error(f"cannot write {path}: {problem}", ReturnCode.INVALID_PATH)


def write_model_files(
    program: Program, target: Target, function: str, folder: Path, code: DeviceCode = NO_CODE
) -> tuple[Path, Path]:
    """Write and return all that is particular to a model, kernels aside: its C and its data."""
    program = with_kept_buffers(program)
    if isinstance(target, Gpu):
        program = with_transfers(program, target.alignment)
    layout, cpu = Layout(program), host_of(target)
    if isinstance(target, Gpu):
        layout.add_device(code, target.alignment)
    source, data = folder / "entry.c", folder / "data.o"
    source.write_text(entry_source(program, cpu, layout, function))
    description = describe(program, target, layout)
    write_data_object(data, description, layout.chunks, like=linker.runtime_object(cpu))
    return source, data
