"""Turns a program and its kernels' objects into a shared library and a header."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path

from ...runtime.errors import Error, InternalError, ReturnCode
from ...targets import linker
from ...targets.cpu import Cpu
from .arena import plan_arena
from .c_text import model_function
from .data_object import write_data_object
from .description import describe
from .entry import entry_source
from .formulas import Formulas
from .header import header_source
from .program import Program
from .weights import lay_out_weights


def write_library(
    program: Program, objects: Mapping[str, Path], path: Path, target: Cpu, *, header: bool = True
) -> Path:
    """Write the library at `path`, and its header beside it. A failure leaves both as they were.

    `objects` gives the object file of each kernel, by symbol.
    """
    check_destination(path, header=header)
    if missing := sorted({step.kernel for step in program.steps} - objects.keys()):
        raise InternalError(f"these kernels were not built: {', '.join(missing)}")
    kernels = dict.fromkeys(objects[step.kernel] for step in program.steps)
    function = model_function(path.stem)
    try:
        # Beside the destination, since a rename is atomic only within one file system.
        with tempfile.TemporaryDirectory(prefix=".nnkiln-", dir=path.parent) as name:
            work = Path(name).absolute()
            source, data = write_model_files(program, target, function, work)
            parts = [linker.compile_entry(source, target), linker.runtime_object(target), data]
            linker.link([*parts, *kernels], work / "library.so", target)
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
    program: Program, target: Cpu, function: str, folder: Path
) -> tuple[Path, Path]:
    """Write and return all that is particular to a model, kernels aside: its C and its data."""
    formulas = Formulas(program.symbols)
    arena = plan_arena(program.steps, formulas)
    weights = lay_out_weights(program.steps)
    source, data = folder / "entry.c", folder / "data.o"
    source.write_text(entry_source(program, target, formulas, arena, weights, function))
    description = describe(program, target, weights.bytes, arena.bytes)
    write_data_object(data, description, weights, like=linker.runtime_object(target))
    return source, data
