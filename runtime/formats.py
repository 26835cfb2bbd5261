"""The formats of model files. Commands consult this table without importing the compiler."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Format:
    name: str
    frontend: str  # the package in compiler/frontends whose `importer.import_model` reads it
    engines: tuple[str, ...]  # the peers that run it; `verify` takes the first as its reference
    suffix: str
    identifier: bytes | None = None  # of a flatbuffer, which has it after its first four bytes


ONNX = Format("ONNX", "onnx", ("onnxruntime", "openvino"), ".onnx")
TFLITE = Format("TFLite", "tflite", ("litert", "openvino"), ".tflite", b"TFL3")
FORMATS = (ONNX, TFLITE)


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
