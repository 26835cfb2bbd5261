"""Gives a command a library, whether the user named one or a model."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from ...runtime.errors import Error, ReturnCode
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


@contextmanager
def library_of(
    model: File,
    shapes: Shapes | None = None,
    output_names: Sequence[str] | None = None,
    progress: Progress = silent,
    target: str = "host",
) -> Iterator[Path]:
    """Yield `model` if it is a library, or else a temporary library compiled from it."""
    if is_library(model):
        if output_names:
            raise Error(f"{model} is already compiled; to choose its outputs, give the model")
        yield Path(model)
        return
    progress("starting the compiler", 0, 1)
    from ...compiler.driver import compile

    with tempfile.TemporaryDirectory(prefix="nnkiln-") as folder:
        yield compile(
            model,
            Path(folder, "model.so"),
            target=target,
            shapes=shapes,
            output_names=output_names,
            progress=progress,
        )
