"""Reading a TFLite file whole, so that nothing later meets a damaged flatbuffer."""

from __future__ import annotations

import re
import struct
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from inspect import isfunction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....ir.limits import check_nodes
from ....runtime.errors import Error, ReturnCode
from ....runtime.formats import TFLITE
from ..common.file_types import HEAD_BYTES, impostor
from ..common.unsupported import unsupported
from .flatbuffer import enum_names, schema, tables, union, vector
from .model import Entry, Model, Operation, damaged
from .tensors import read_entry

_VERSION = 3
_ABSENT = -1  # in place of an optional input
# What the generated accessors raise when an offset or a length leads outside the file.
_OUT_OF_BOUNDS = (struct.error, IndexError, OverflowError, TypeError, ValueError)


def read_model(path: Path) -> Model:
    try:
        content = path.read_bytes()
    except OSError as error:
        message = f"cannot read {path}: {error.strerror}; give the path of a .tflite file"
        raise Error(message, ReturnCode.INVALID_PATH) from None
    if content[4:8] != TFLITE.identifier:
        if what := impostor(content[:HEAD_BYTES]):
            raise Error(f"{path} is not a TFLite model: it is {what}", ReturnCode.INVALID_FILE)
        raise damaged(f'{path} ({len(content)} bytes) is not a TFLite model: it lacks "TFL3"')
    try:
        return _model(schema().Model.GetRootAs(content, 0), content)
    except Error as error:
        if error.code is ReturnCode.INVALID_FILE:
            error.args = (f"{path}: {error.args[0]}",)
        raise
    except _OUT_OF_BOUNDS:
        raise damaged(f"{path} ({len(content)} bytes) is cut short or damaged") from None


def _model(root: Any, content: bytes) -> Model:
    if root.Version() != _VERSION:
        raise unsupported(f"the model has schema version {root.Version()}; it must be {_VERSION}")
    if not root.SubgraphsLength():
        raise damaged("it holds no graph")
    graph = root.Subgraphs(0)
    if graph.OperatorsLength() < len(content):  # or else the count itself is damaged
        check_nodes(graph.OperatorsLength())
    buffers = [_buffer(buffer, content) for buffer in tables(root, "Buffers")]
    kinds = [_kind(code) for code in tables(root, "OperatorCodes")]
    names: dict[str, int] = {}
    entries = [
        read_entry(tensor, i, _unique(_text(tensor.Name()) or f"tensor_{i}", names), buffers)
        for i, tensor in enumerate(tables(graph, "Tensors"))
    ]
    operations = [_operation(node, kinds, entries) for node in tables(graph, "Operators")]
    inputs = [_entry(entries, i) for i in dict.fromkeys(vector(graph, "Inputs").tolist())]
    outputs: dict[str, Entry] = {}
    for index in vector(graph, "Outputs").tolist():
        entry = _entry(entries, index)
        outputs[_unique(entry.name, names) if entry.name in outputs else entry.name] = entry
    if not outputs:
        raise damaged("its graph has no outputs")
    return Model(root.Version(), entries, operations, inputs, outputs)


def _buffer(buffer: Any, content: bytes) -> NDArray[np.uint8]:
    # A flatbuffer ends at 2 GB, so a large model has its weights after it. 1 is a placeholder.
    if buffer.Offset() > 1:
        return np.frombuffer(content, np.uint8, buffer.Size(), buffer.Offset())
    return vector(buffer, "Data")


def _text(stored: bytes | None) -> str:
    return (stored or b"").rstrip(b"\0").decode(errors="backslashreplace")


def _unique(name: str, taken: dict[str, int]) -> str:
    """`taken` has the last suffix that each name was given."""
    found = name
    while found in taken:
        taken[name] += 1
        found = f"{name}_{taken[name]}"
    taken[found] = 0
    return found


def _kind(code: Any) -> tuple[str, bool]:
    """Return an operator's name, and whether it is a custom one."""
    # Old files fill only the narrow field, and some writers only the wide one, which the
    # package's own accessor then ignores.
    wide = code._tab.GetSlot(10, 0, import_module("flatbuffers.number_types").Int32Flags)
    number = max(code.DeprecatedBuiltinCode(), wide)
    name = enum_names("BuiltinOperator").get(number, f"built-in operator {number}")
    return (_text(code.CustomCode()), True) if name == "CUSTOM" else (name, False)


def _entry(entries: Sequence[Entry], index: int) -> Entry:
    if not 0 <= index < len(entries):
        raise damaged(f"it refers to tensor {index}, and has {len(entries)}")
    return entries[index]


def _operation(node: Any, kinds: Sequence[tuple[str, bool]], entries: Sequence[Entry]) -> Operation:
    inputs = (None if i == _ABSENT else _entry(entries, i) for i in vector(node, "Inputs").tolist())
    outputs = (_entry(entries, i) for i in vector(node, "Outputs").tolist())
    table = union(node, "BuiltinOptions", "BuiltinOptions")
    options = {
        keyword: tuple(vector(table, field).tolist()) if is_vector else getattr(table, field)()
        for keyword, field, is_vector in (_fields(type(table).__name__) if table else ())
    }
    kind, is_custom = kinds[node.OpcodeIndex()]
    return Operation(kind, is_custom, tuple(inputs), tuple(outputs), options)


@cache
def _fields(kind: str) -> list[tuple[str, str, bool]]:
    """Return each field's name in the schema, its accessor's, and whether it is a vector."""
    table = getattr(schema(), kind)
    return [
        (re.sub("(?<=.)(?=[A-Z])", "_", name).lower(), name, hasattr(table, f"{name}AsNumpy"))
        for name, member in vars(table).items()
        if isfunction(member) and not re.search("^Init$|(AsNumpy|Length|IsNone)$", name)
    ]
