"""What a library says about itself. Reading it runs none of the library's code."""

from __future__ import annotations

import json
import math
import os
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np

from .dtypes import DTYPE_CODES, numpy_dtype
from .elf import read_section
from .errors import Error, ReturnCode

ABI_VERSION = 1
FORMAT_VERSION = 2
# Without extents that depend on data, a description is one that every release can read.
PLAIN_FORMAT_VERSION = 1

# The section holds this preamble (magic, ABI version, bytes of JSON), the JSON and a zero byte.
SECTION = ".nnkiln"
MAGIC = b"NNKILN\0\0"
PREAMBLE = struct.Struct("<8sII")

# A number, a symbol's name, or a function's name followed by its operands.
Formula: TypeAlias = "int | str | list[Formula]"

# Where a step runs. A transfer only takes values between host and device, or checks one that came.
Place: TypeAlias = Literal["host", "device", "transfer"]

FUNCTIONS: Mapping[str, Callable[..., int]] = {
    "add": lambda *operands: sum(operands),
    "mul": lambda *operands: math.prod(operands),
    "div": lambda left, right: left // right if right else 0,
    "mod": lambda left, right: left % right if right else 0,
    "min": min,
    "max": max,
}


def evaluate(formula: Formula, symbols: Mapping[str, int]) -> int:
    """Return its value, given those of `Description.symbol_values` or `Network.extents`."""
    if isinstance(formula, int):
        return formula
    if isinstance(formula, str):
        return symbols[formula]
    return FUNCTIONS[str(formula[0])](*(evaluate(operand, symbols) for operand in formula[1:]))


@dataclass(frozen=True)
class TensorInfo:
    """An input or output. In `shape` a dynamic extent is text, such as "batch" or "2*seq"."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]
    extents: tuple[Formula, ...]

    def __repr__(self) -> str:
        return f"TensorInfo(name={self.name!r}, dtype={self.dtype}, shape={self.shape})"


@dataclass(frozen=True)
class StepInfo:
    kernel: str
    sources: tuple[str, ...]
    schedule: str
    shape: tuple[Formula, ...]
    flops: Formula
    place: Place = "host"
    repeats: bool = False  # it is inside a loop, and `flops` are those of one turn


@dataclass(frozen=True)
class DeviceInfo:
    """What a library for an accelerator needs of it."""

    api: str
    architectures: tuple[str, ...]  # those that it has machine code for
    arena_bytes: int | None  # on the device; None if it depends on the input shapes


@dataclass(frozen=True)
class Description:
    abi_version: int
    nnkiln_version: str
    target: str
    architecture: str
    features: tuple[str, ...]
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    ranges: Mapping[str, tuple[int, int]]  # by symbol, inclusive
    weight_bytes: int
    arena_bytes: int | None  # None if it depends on the input shapes
    steps: tuple[StepInfo, ...]
    document: Mapping[str, Any]  # the JSON itself
    device: DeviceInfo | None = None
    symbols: tuple[str, ...] = ()  # all the dynamic extents, if data decides any extent or branch

    def symbol_values(self, input_shapes: Sequence[Sequence[int]]) -> dict[str, int]:
        """Return the inputs' extents by name, for shapes (in input order) that the model takes."""
        return {
            declared: int(extent)
            for tensor, shape in zip(self.inputs, input_shapes, strict=True)
            for declared, extent in zip(tensor.shape, shape, strict=True)
            if isinstance(declared, str)
        }


def read_description(path: str | os.PathLike[str]) -> Description:
    """Return the description of a library for any target."""
    try:
        with Path(path).open("rb") as file:
            return _parse(*read_section(file, SECTION))
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise Error(f"cannot read {path}: {reason}", ReturnCode.INVALID_PATH) from None
    except Error as error:
        raise Error(f"cannot use {path}: {error}", error.code) from None


def _parse(architecture: str, section: bytes) -> Description:
    damaged = Error("its description is damaged; compile it again", ReturnCode.INVALID_FILE)
    if len(section) < PREAMBLE.size or not section.startswith(MAGIC):
        raise damaged
    _, abi_version, size = PREAMBLE.unpack_from(section)
    _require_version("ABI", abi_version, ABI_VERSION)
    try:
        document = json.loads(section[PREAMBLE.size : PREAMBLE.size + size])
        if document["format"] != PLAIN_FORMAT_VERSION:
            _require_version("description format", document["format"], FORMAT_VERSION)
        return Description(
            abi_version=abi_version,
            nnkiln_version=document["nnkiln"],
            target=document["target"],
            architecture=architecture,
            features=tuple(document["features"]),
            inputs=tuple(map(_tensor, document["inputs"])),
            outputs=tuple(map(_tensor, document["outputs"])),
            ranges={name: (low, high) for name, (low, high) in document["ranges"].items()},
            weight_bytes=document["weight_bytes"],
            arena_bytes=document["arena_bytes"],
            steps=tuple(map(_step, document["steps"])),
            document=document,
            device=_device(document["device"]) if "device" in document else None,
            symbols=tuple(document.get("symbols", ())),
        )
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise damaged from None


def _require_version(subject: str, found: int, known: int) -> None:
    if found != known:
        raise Error(
            f"it has {subject} version {found}, but this nnkiln reads version {known}; "
            f"{'upgrade nnkiln or ' if found > known else ''}compile the model again",
            ReturnCode.INVALID_FILE,
        )


def _tensor(entry: Mapping[str, Any]) -> TensorInfo:
    if entry["dtype"] not in DTYPE_CODES:
        raise ValueError(entry["dtype"])
    dtype = numpy_dtype(entry["dtype"])
    return TensorInfo(entry["name"], dtype, tuple(entry["shape"]), tuple(entry["extents"]))


def _step(entry: Mapping[str, Any]) -> StepInfo:
    sources, shape = tuple(entry["sources"]), tuple(entry["shape"])
    more = entry["flops"], entry.get("place", "host"), entry.get("repeats", False)
    return StepInfo(entry["kernel"], sources, entry["schedule"], shape, *more)


def _device(entry: Mapping[str, Any]) -> DeviceInfo:
    return DeviceInfo(entry["api"], tuple(entry["architectures"]), entry["arena_bytes"])
