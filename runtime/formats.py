"""The formats of model files. Commands consult this table without importing the compiler."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from .errors import Error, ReturnCode


@dataclass(frozen=True)
class Format:
    name: str
    frontend: str  # the package in compiler/frontends that reads it
    engines: tuple[str, ...]  # the peers that run it; `verify` takes the first as its reference
    suffix: str
    identifier: bytes | None = None  # of a flatbuffer, which has it after its first four bytes


ONNX = Format("ONNX", "onnx", ("onnxruntime", "openvino"), ".onnx")
TFLITE = Format("TFLite", "tflite", ("litert", "openvino"), ".tflite", b"TFL3")
PYTORCH = Format("PyTorch", "pytorch", ("torch", "onnxruntime", "openvino"), ".pt2")
# Its runtime needs Python 3.7, and so cannot be a peer.
MINDSPORE = Format("MindSpore Lite", "mindspore", (), ".ms", b"MSL2")
FORMATS = (ONNX, TFLITE, PYTORCH, MINDSPORE)


def format_of(path: str | os.PathLike[str]) -> Format:
    """Go by the file's identifier, or else by its name, so that a damaged one is refused as one."""
    try:
        with Path(path).open("rb") as file:
            identifier = file.read(8)[4:]
    except OSError:
        identifier = b""
    marked = [found for found in FORMATS if found.identifier == identifier]
    named = [found for found in FORMATS if found.suffix == Path(path).suffix.lower()]
    return (marked or named or [ONNX])[0]


def is_pytorch(model: object) -> bool:
    """Say whether a model is one of PyTorch's objects or files, without importing it."""
    if isinstance(model, str | os.PathLike):
        return format_of(model) is PYTORCH
    modules = (kind.__module__ for kind in type(model).__mro__)
    return any(name.startswith(("torch.", "nnkiln.compiler.frontends.pytorch")) for name in modules)


def is_library(path: object) -> bool:
    """Tell a library from a model. A damaged `.so` counts as one, to be refused as one."""
    if not isinstance(path, str | os.PathLike):
        return False
    try:
        with Path(path).open("rb") as file:
            return file.read(4) == b"\x7fELF" or Path(path).suffix in (".so", ".a")
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}", ReturnCode.INVALID_PATH) from None
