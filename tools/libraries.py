"""Gives a command a library, whether the user named one or a model."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from ..runtime.errors import Error, ReturnCode
from ..runtime.formats import is_library, is_pytorch
from ..toolchain.folders import work_folder
from .timing import Progress, silent

if TYPE_CHECKING:
    from ..compiler.frontends.pytorch.export import Exported

File: TypeAlias = str | os.PathLike[str]


def exported_if_pytorch(model: Any, example_inputs: Any, dynamic_shapes: Any) -> Exported | None:
    """Return None for any other model, which must then be a file."""
    if is_pytorch(model) or example_inputs is not None or dynamic_shapes is not None:
        from ..compiler.driver import export_pytorch

        return export_pytorch(model, example_inputs, dynamic_shapes)
    if not isinstance(model, str | os.PathLike):
        raise Error(
            f"the model is a {type(model).__name__}; give a file's path, or PyTorch's model"
        )
    return None


def check_not_among(destination: File | None, *sources: object) -> None:
    """Refuse to write a result over a file that the command reads."""
    files = [Path(source).resolve() for source in sources if isinstance(source, str | os.PathLike)]
    if destination and Path(destination).resolve() in files:
        raise Error(f"{destination} is one of the files to read; give the result another path")


def require_library(path: File) -> None:
    if not is_library(path):
        message = f"{path} is not a library; make one with: nnkiln compile {path} -o model.so"
        raise Error(message, ReturnCode.INVALID_FILE)


def target_for(model: object, target: str | None) -> str:
    if target is not None and is_library(model):
        raise Error(f"{model} is already compiled; give either a library or a target")
    return target or "host"


@contextmanager
def library_of(model: Any, progress: Progress = silent, **options: Any) -> Iterator[Path]:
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
