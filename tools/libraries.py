"""Gives a command a library, whether the user named one or a model."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from ..runtime.errors import Error, ReturnCode
from ..toolchain.folders import work_folder
from .inputs import Shapes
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
def library_of(
    model: File,
    shapes: Shapes | None = None,
    output_names: Sequence[str] | None = None,
    progress: Progress = silent,
    target: str = "host",
    records: File | None = None,
    threads: int | None = None,
) -> Iterator[Path]:
    """Yield `model` if it is a library, or else a temporary library compiled from it."""
    if is_library(model):
        if output_names:
            raise Error(f"{model} is already compiled; to choose its outputs, give the model")
        if records:
            raise Error(f"{model} is already compiled; to use records, give only the model")
        yield Path(model)
        return
    # A library's description names its target with what `mcpu` and `mattr` changed in it.
    name, *changes = target.split() or [target]
    progress("starting the compiler", 0, 1)
    from ..compiler.driver import compile

    with work_folder() as folder:
        yield compile(
            model,
            Path(folder, "model.so"),
            target=name,
            mcpu=next((word for word in changes if word[0] not in "+-"), None),
            mattr=[word for word in changes if word[0] in "+-"],
            shapes=shapes,
            records=records,
            threads=threads,
            output_names=output_names,
            progress=progress,
        )
