"""What a library says about itself. Reading it runs none of the library's code."""

from __future__ import annotations

import json
import math
import os
import struct
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from types import NoneType
from typing import Any, Literal, TypeAlias

import numpy as np

from .dtypes import DTYPE_CODES, numpy_dtype
from .elf import Elf
from .errors import Error, ReturnCode
from .opening import open_library

ABI_VERSION = 1
FORMAT_VERSION = 3
# Older releases can read the description of a library without state,
BLOCKS_FORMAT_VERSION = 2
# and every release can if no extent depends on data either.
PLAIN_FORMAT_VERSION = 1

# The section holds this preamble (magic, ABI version, bytes of JSON), the JSON and a zero byte.
# Any better levels' follow, each with a zero byte.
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


def names_in(formula: Formula) -> set[str]:
    if isinstance(formula, list):
        return {name for operand in formula[1:] for name in names_in(operand)}
    return {formula} if isinstance(formula, str) else set()


@dataclass(frozen=True)
class Labels:
    """A classifier's labels, and what they are to an output.

    "index": the model gives strings, and each element is the index of one. "column": they name
    the columns. "key": they name the columns, and the model gives each row as a map.
    """

    values: tuple[int | str, ...]
    use: Literal["index", "column", "key"]


@dataclass(frozen=True)
class TensorInfo:
    """An input or output. In `shape` a dynamic extent is text, such as "batch" or "2*seq"."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]
    extents: tuple[Formula, ...]
    labels: Labels | None = None

    def __repr__(self) -> str:
        labels = f", labels={self.labels}" if self.labels else ""
        return f"TensorInfo(name={self.name!r}, dtype={self.dtype}, shape={self.shape}{labels})"


@dataclass(frozen=True)
class StateInfo:
    """An input of the model that a session keeps, and the output that it takes its value from."""

    name: str
    output: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]
    start: tuple[Formula, ...]  # the shape in a session's first run
    stored_dtype: np.dtype[Any]
    in_place: bool  # else each run reads one buffer and writes another


@dataclass(frozen=True)
class StepInfo:
    kernel: str
    sources: tuple[str, ...]
    schedule: str
    shape: tuple[Formula, ...]
    flops: Formula
    place: Place = "host"
    repeats: bool = False  # it is inside a loop, and `flops` are those of one iteration


@dataclass(frozen=True)
class DeviceInfo:
    """What a library for an accelerator needs of it."""

    api: str
    architectures: tuple[str, ...]  # those that it has machine code for
    arena_bytes: int | None  # on the device; None if it depends on the input shapes


@dataclass(frozen=True)
class Origin:
    """What an ONNX file says of itself. A shape is as declared: None if it has no rank."""

    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int | None = None
    shapes: Mapping[str, Sequence[int | str | None] | None] = field(default_factory=dict)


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
    states: tuple[StateInfo, ...] = ()
    metadata: Mapping[str, str] = field(default_factory=dict)  # the model's own
    origin: Origin | None = None
    weights_crc32: int | None = None
    levels: tuple[str, ...] = ()  # of processor, best first, if it chooses among several at load
    level: str | None = None  # the one of those that this describes

    def symbol_values(self, input_shapes: Sequence[Sequence[int]]) -> dict[str, int]:
        """Return the inputs' extents by name, for shapes (in input order) that the model takes.

        Those of the states are as a session starts.
        """
        values = {
            declared: int(extent)
            for tensor, shape in zip(self.inputs, input_shapes, strict=True)
            for declared, extent in zip(tensor.shape, shape, strict=True)
            if isinstance(declared, str)
        }
        return values | {
            declared: evaluate(start, values)
            for state in self.states
            for declared, start in zip(state.shape, state.start, strict=True)
            if isinstance(declared, str)
        }


def read_description(path: str | os.PathLike[str]) -> Description:
    """Return the description of a library for any target."""
    with open_library(path) as elf:
        return description_of(elf)


def description_of(elf: Elf) -> Description:
    section = elf.section(SECTION)
    try:
        if len(section) < PREAMBLE.size or not section.startswith(MAGIC):
            raise ValueError("it has the wrong start")
        _, abi_version, size = PREAMBLE.unpack_from(section)
        _require_version("ABI", abi_version, ABI_VERSION)
        document = json.loads(section[PREAMBLE.size : PREAMBLE.size + size])
        if _typed(document["format"], int) not in (PLAIN_FORMAT_VERSION, BLOCKS_FORMAT_VERSION):
            _require_version("description format", document["format"], FORMAT_VERSION)
        return _description(document, abi_version, elf.architecture)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        message = f"its description is damaged ({reason}); copy it or compile it again"
        raise Error(message, ReturnCode.INVALID_FILE) from None


def of_level(description: Description, text: bytes) -> Description:
    """Return the description that a loaded library gives of the level that it chose."""
    return _description(json.loads(text), description.abi_version, description.architecture)


def _require_version(subject: str, found: int, known: int) -> None:
    if found != known:
        raise Error(
            f"it has {subject} version {found}, but this nnkiln reads version {known}; "
            f"{'upgrade nnkiln or ' if found > known else ''}compile the model again",
            ReturnCode.INVALID_FILE,
        )


def _description(document: Mapping[str, Any], abi_version: int, architecture: str) -> Description:
    symbols = _each(document.get("symbols", []), str)
    shapes = [_each(entry["shape"], int, str) for entry in _typed(document["inputs"], list)]
    given = {size for shape in shapes for size in shape if isinstance(size, str)}
    states = tuple(_state(entry, given) for entry in _typed(document.get("states", []), list))
    names = {*symbols, *given, *(n for state in states for n in state.shape if isinstance(n, str))}
    ranges = {name: _each(ends, int) for name, ends in document["ranges"].items()}
    return Description(
        abi_version=abi_version,
        nnkiln_version=_typed(document["nnkiln"], str),
        target=_typed(document["target"], str),
        architecture=architecture,
        features=_each(document["features"], str),
        inputs=tuple(_tensor(entry, names) for entry in document["inputs"]),
        outputs=tuple(_tensor(entry, names) for entry in _typed(document["outputs"], list)),
        ranges={name: (low, high) for name, (low, high) in ranges.items()},
        weight_bytes=_typed(document["weight_bytes"], int),
        arena_bytes=_typed(document["arena_bytes"], int, NoneType),
        steps=tuple(_step(entry, names) for entry in _typed(document["steps"], list)),
        document=document,
        device=_device(document["device"]) if "device" in document else None,
        symbols=symbols,
        states=states,
        metadata={key: _typed(text, str) for key, text in document.get("metadata", {}).items()},
        origin=_origin(document["origin"]) if "origin" in document else None,
        weights_crc32=_typed(document.get("weights_crc32"), int, NoneType),
        levels=_each(document.get("levels", []), str),
        level=_typed(document.get("level"), str, NoneType),
    )


def _origin(entry: Mapping[str, Any]) -> Origin:
    texts = ("producer_name", "graph_name", "domain", "description", "graph_description")
    shapes = {
        name: None if shape is None else _each(shape, int, str, NoneType)
        for name, shape in entry["shapes"].items()
    }
    version = _typed(entry["version"], int, NoneType)
    return Origin(**{key: _typed(entry[key], str) for key in texts}, version=version, shapes=shapes)


def _tensor(entry: Mapping[str, Any], names: Container[str]) -> TensorInfo:
    dtype = _dtype(entry["dtype"])
    shape, extents = _each(entry["shape"], int, str), _formulas(entry["extents"], names)
    if len(shape) != len(extents) or any(isinstance(size, int) and size < 0 for size in shape):
        raise ValueError(f"{list(shape)!r:.40} is not the shape of its tensor")
    name = _typed(entry["name"], str)
    labels = _labels(entry["labels"]) if "labels" in entry else None
    return TensorInfo(name, dtype, shape, extents, labels)


def _state(entry: Mapping[str, Any], given: Container[str]) -> StateInfo:
    tensor = _tensor({**entry, "extents": entry["start"]}, given)
    return StateInfo(
        name=tensor.name,
        output=_typed(entry["output"], str),
        dtype=tensor.dtype,
        shape=tensor.shape,
        start=tensor.extents,
        stored_dtype=_dtype(entry["stored_dtype"]),
        in_place=_typed(entry["in_place"], bool),
    )


def _dtype(name: Any) -> np.dtype[Any]:
    if name not in DTYPE_CODES:
        raise ValueError(f"{name!r:.40} is no element type")
    return numpy_dtype(name)


def _labels(entry: Mapping[str, Any]) -> Labels:
    return Labels(_each(entry["values"], int, str), _typed(entry["use"], str))


def _step(entry: Mapping[str, Any], names: Container[str]) -> StepInfo:
    return StepInfo(
        kernel=_typed(entry["kernel"], str),
        sources=_each(entry["sources"], str),
        schedule=_typed(entry["schedule"], str),
        shape=_formulas(entry["shape"], names),
        flops=_formulas([entry["flops"]], names)[0],
        place=_typed(entry.get("place", "host"), str),
        repeats=_typed(entry.get("repeats", False), bool),
    )


def _device(entry: Mapping[str, Any]) -> DeviceInfo:
    arena_bytes = _typed(entry["arena_bytes"], int, NoneType)
    return DeviceInfo(_typed(entry["api"], str), _each(entry["architectures"], str), arena_bytes)


def _formulas(values: Any, names: Container[str]) -> tuple[Formula, ...]:
    for value in _each(values, int, str, list):
        if isinstance(value, str) and value not in names:
            raise ValueError(f"{value!r:.40} is no extent")
        if isinstance(value, list):
            function, *operands = value
            if function not in FUNCTIONS or (function not in ("add", "mul") and len(operands) != 2):
                raise ValueError(f"{value!r:.40} is no formula")
            _formulas(operands, names)
    return tuple(values)


def _each(values: Any, *kinds: type) -> tuple[Any, ...]:
    return tuple([_typed(value, *kinds) for value in _typed(values, list)])


def _typed(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise ValueError(f"{value!r:.40} is no {kinds[0].__name__}")
    if type(value) is int and value.bit_length() > 64:
        raise ValueError("a number has more than 64 bits")
    return value
