"""Gives a command a library, whether the user named one or a model."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from ..runtime.errors import Error, ReturnCode
from ..toolchain.folders import work_folder
from .timing import Progress, silent

File: TypeAlias = str | os.PathLike[str]


def is_library(path: File) -> bool:
    """Tell a library from a model. A damaged `.so` counts as one, to be refused as one."""
    try:
        with Path(path).open("rb") as file:
            return file.read(4) == b"\x7fELF" or Path(path).suffix == ".so"
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}", ReturnCode.INVALID_PATH) from None


def check_not_among(destination: File | None, *sources: object) -> None:
    """Refuse to write a result over a file that the command reads."""
    files = [Path(source).resolve() for source in sources if isinstance(source, str | os.PathLike)]
    if destination and Path(destination).resolve() in files:
        raise Error(f"{destination} is one of the files to read; give the result another path")


def require_library(path: File) -> None:
    if not is_library(path):
        message = f"{path} is not a library; make one with: nnkiln compile {path} -o model.so"
        raise Error(message, ReturnCode.INVALID_FILE)


def target_for(model: File, target: str | None) -> str:
    if target is not None and is_library(model):
        raise Error(f"{model} is already compiled; give either a library or a target")
    return target or "host"


@contextmanager
def library_of(model: File, progress: Progress = silent, **options: Any) -> Iterator[Path]:
    """Yield `model` if it is a library, or else a temporary one compiled with these options."""
    if is_library(model):
        if options.get("output_names"):
            raise Error(f"{model} is already compiled; to choose its outputs, give the model")
        if options.get("signature"):
            raise Error(f"{model} is already compiled; to choose a signature, give only the model")
        if options.get("records"):
            raise Error(f"{model} is already compiled; to use records, give only the model")
        yield Path(model)
        return
    progress("starting the compiler", 0, 1)
    from ..compiler.driver import compile
    from ..compiler.options import split_target

    options |= split_target(options.get("target", "host"))
    with work_folder() as folder:
        yield compile(model, Path(folder, "model.so"), progress=progress, **options)
