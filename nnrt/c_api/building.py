"""Builds the folder that a program is compiled against: the headers and the two libraries."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from ...runtime.errors import Error, ReturnCode
from ...targets.catalog import resolve_cpu
from ...targets.cpu import Cpu
from ...toolchain.cc import find_driver
from ...toolchain.folders import work_folder
from ...toolchain.linker import compile_source, link_named
from ...toolchain.publishing import publish
from .headers import headers

SOURCES = Path(__file__).parent / "csrc"

_HEADER_FOLDER = Path("include", "neural_network_runtime")
_EXPORTS = ("OH_NN*", "nnkiln_nnrt_*")


@dataclass(frozen=True)
class Ndk:
    """What `nnkiln.ndk` wrote. `include` is for a C compiler's -I, and `lib` for its -L."""

    include: Path
    lib: Path
    target: str


def ndk(folder: str | os.PathLike[str], *, target: str = "host", cc: str | None = None) -> Ndk:
    """Write the headers and libraries of NNRt's C API into `folder`, which is made if need be.

    Args:
        folder: It gets include/neural_network_runtime/ and lib/. Other files are left alone.
        target: A CPU from `nnkiln targets`. The libraries run there, and compile models for it.
        cc: The command of a C compiler to build with, in place of zig.
    """
    if not isinstance(folder, str | os.PathLike):
        raise Error(f"folder is {folder!r}; it must be a path")
    cpu = resolve_cpu(target)
    cpu = replace(cpu, cc=find_driver(cc, cpu))
    root = Path(folder)
    texts = {name: text.encode() for name, text in headers().items()}
    _write(root / _HEADER_FOLDER, texts)
    with work_folder() as work:
        _write(work / _HEADER_FOLDER, texts)
        generated = _generated_sources(cpu)
        core = _library("core", generated["core"], cpu, work, [])
        runtime = _library("runtime", generated["runtime"], cpu, work, [core])
        _write(root / "lib", {library.name: library for library in (core, runtime)})
    return Ndk(root / "include", root / "lib", cpu.name)


def _generated_sources(cpu: Cpu) -> dict[str, str]:
    from .tables import c_text, dtype_table, operator_table  # which imports TVM

    runs_here = cpu.architecture == os.uname().machine and "musl" not in cpu.linker_triple
    settings = (
        f"const char *const nn_own_target = {c_text(cpu.name)};\n"
        f"const char *const nn_own_python = {c_text(sys.executable if runs_here else None)};\n"
    )
    return {"core": dtype_table() + settings, "runtime": dtype_table() + operator_table()}


def _library(part: str, generated: str, cpu: Cpu, work: Path, needed: list[Path]) -> Path:
    names = ["shared.c", *sorted(f"{part}/{path.name}" for path in SOURCES.glob(f"{part}/*.c"))]
    source = work / f"{part}.c"
    source.write_text("".join(f"#include <{name}>\n" for name in names) + generated)
    compiled = compile_source(source, cpu, [SOURCES, work / "include"])
    library = work / f"libneural_network_{part}.so"
    link_named([compiled, *needed], library, cpu, _EXPORTS)
    return library


def _write(folder: Path, files: Mapping[str, Path | bytes]) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        publish({folder / name: content for name, content in files.items()})
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        message = f"cannot write in {folder}: {reason}; give a folder that can be written"
        raise Error(message, ReturnCode.INVALID_PATH) from None
