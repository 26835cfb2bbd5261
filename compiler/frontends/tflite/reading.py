"""Reading a TFLite file whole, so that nothing later meets a damaged flatbuffer."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from inspect import isfunction
from pathlib import Path
from typing import Any

from ....ir.limits import MAX_NESTING, check_nodes, past_limit
from ....runtime.errors import Error, ReturnCode
from ....runtime.formats import TFLITE
from ..common.file_types import HEAD_BYTES, impostor
from ..common.model_files import read_content, reporting_damage, unique_name
from ..common.unsupported import unsupported
from .buffers import Buffers
from .flatbuffer import Slots, enum_names, schema, tables, text, union, vector
from .model import Entry, Model, Operation, Subgraph, damaged
from .tensors import read_entry, with_blocks

_VERSION = 3
_ABSENT = -1  # in place of an optional input
_WIDE_CODE = 3  # the position of an operator code's newer field


def read_model(path: Path, signature: str | None = None) -> Model:
    content = read_content(path, ".tflite")
    if content[4:8] != TFLITE.identifier:
        if what := impostor(content[:HEAD_BYTES]):
            raise Error(f"{path} is not a TFLite model: it is {what}", ReturnCode.INVALID_FILE)
        raise damaged(f'{path} ({len(content)} bytes) is not a TFLite model: it lacks "TFL3"')
    with reporting_damage(path, content):
        return _Reader(content, path).model(signature)


@dataclass(frozen=True)
class _Signature:
    """The inputs and outputs are the indices of tensors, by the names that it gives them."""

    subgraph: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]

    @property
    def tensor_names(self) -> dict[int, str]:
        """An input keeps a name that an output has too."""
        outputs = {i: name for name, i in self.outputs.items() if name not in self.inputs}
        return outputs | {i: name for name, i in self.inputs.items()}


class _Reader:
    """Reads one subgraph, and those that it calls."""

    def __init__(self, content: bytes, path: Path) -> None:
        self._root = root = schema().Model.GetRootAs(content, 0)
        if (version := root.Version()) != _VERSION:
            raise unsupported(f"the model has schema version {version}; it must be {_VERSION}")
        if not root.SubgraphsLength():
            raise damaged("it holds no graph")
        self._size = len(content)
        self._buffers = Buffers(root, content, path)
        self._kinds = [_kind(code) for code in tables(root, "OperatorCodes")]
        self._read: dict[int, Subgraph] = {}
        self._open: list[int] = []
        self._nodes = 0

    def model(self, name: str | None) -> Model:
        signatures = dict(map(_signature, tables(self._root, "SignatureDefs")))
        if name is not None and name not in signatures:
            known = " or ".join(f'"{each}"' for each in signatures)
            remedy = f"choose {known}" if known else "it has none, so leave the option out"
            raise Error(f'the model has no signature "{name}"; {remedy}')
        chosen = None if name is None else signatures[name]
        graph = self._subgraph(chosen.subgraph if chosen else 0, chosen)
        if not graph.outputs:
            raise damaged("its graph has no outputs")
        inputs = list(dict.fromkeys(graph.inputs))
        parts = graph.index, graph.entries, graph.operations, inputs, graph.outputs
        return Model(*parts, name, tuple(signatures), self._metadata())

    def _metadata(self) -> dict[str, str]:
        """Return the entries that are text. The others are flatbuffers of their own."""
        found = {}
        for entry in tables(self._root, "Metadata"):
            content = self._buffers.numbered(entry.Buffer()).tobytes().rstrip(b"\0")
            if b"\0" not in content:
                found[text(entry.Name())] = text(content)
        return found

    def _called(self, index: int) -> Subgraph:
        if index in self._open:
            raise unsupported(f"subgraph {index} calls itself; write the recursion as a loop")
        below = self._read[index].depth if index in self._read else 0
        if len(self._open) + below > MAX_NESTING:
            raise past_limit("subgraphs are nested too deeply", MAX_NESTING, "flatten some")
        if index not in self._read:
            self._read[index] = self._subgraph(index)
        return self._read[index]

    def _subgraph(self, index: int, signature: _Signature | None = None) -> Subgraph:
        if not 0 <= index < self._root.SubgraphsLength():
            raise damaged(f"it refers to subgraph {index}, and has {self._root.SubgraphsLength()}")
        graph = self._root.Subgraphs(index)
        if graph.OperatorsLength() < self._size:  # or else the count itself is damaged
            self._nodes += graph.OperatorsLength()
            check_nodes(self._nodes)
        renamed = signature.tensor_names if signature else {}
        names = dict.fromkeys(renamed.values(), 0)
        entries = []
        for i, tensor in enumerate(tables(graph, "Tensors")):
            name = renamed.get(i) or unique_name(text(tensor.Name()) or f"tensor_{i}", names)
            entries.append(read_entry(tensor, i, name, self._buffers))
        pairs = zip(entries, tables(graph, "Tensors"), strict=True)
        entries = [with_blocks(entry, tensor, entries) for entry, tensor in pairs]
        self._open.append(index)
        operations = [self._operation(node, entries) for node in tables(graph, "Operators")]
        self._open.pop()
        inputs = _entries(graph, "Inputs", entries)
        if signature:
            inputs = (*(_entry(entries, i) for i in signature.inputs.values()), *inputs)
            outputs = {name: _entry(entries, i) for name, i in signature.outputs.items()}
        else:
            outputs = {}
            for entry in _entries(graph, "Outputs", entries):
                outputs[unique_name(entry.name, names) if entry.name in outputs else entry.name] = (
                    entry
                )
        return Subgraph(index, entries, operations, inputs, outputs)

    def _operation(self, node: Any, entries: Sequence[Entry]) -> Operation:
        places = vector(node, "Inputs").tolist()
        inputs = tuple(None if i == _ABSENT else _entry(entries, i) for i in places)
        kind, is_custom = self._kinds[node.OpcodeIndex()]
        options = _options(node)
        for keyword in [keyword for keyword in options if keyword.endswith("_subgraph_index")]:
            options[keyword.removesuffix("_index")] = self._called(options.pop(keyword))
        if is_custom:
            options["custom_options"] = vector(node, "CustomOptions").tobytes()
        outputs, inner = (_entries(node, field, entries) for field in ("Outputs", "Intermediates"))
        return Operation(kind, is_custom, inputs, outputs, options, inner)


def _signature(stored: Any) -> tuple[str, _Signature]:
    inputs, outputs = (
        {text(port.Name()): port.TensorIndex() for port in tables(stored, field)}
        for field in ("Inputs", "Outputs")
    )
    return text(stored.SignatureKey()), _Signature(stored.SubgraphIndex(), inputs, outputs)


def _kind(code: Any) -> tuple[str, bool]:
    """Return an operator's name, and whether it is a custom one."""
    # Old files fill only the narrow field, and some writers only the wide one, which the
    # package's own accessor then ignores.
    wide = Slots(code).number(_WIDE_CODE, "Int32")
    number = max(code.DeprecatedBuiltinCode(), wide)
    name = enum_names("BuiltinOperator").get(number, f"built-in operator {number}")
    return (text(code.CustomCode()), True) if name == "CUSTOM" else (name, False)


def _entry(entries: Sequence[Entry], index: int) -> Entry:
    if not 0 <= index < len(entries):
        raise damaged(f"it refers to tensor {index}, and has {len(entries)}")
    return entries[index]


def _entries(table: Any, field: str, entries: Sequence[Entry]) -> tuple[Entry, ...]:
    return tuple(_entry(entries, i) for i in vector(table, field).tolist())


def _options(node: Any) -> dict[str, Any]:
    # A union has room for 255 kinds, so the schema has a second one.
    unions = (union(node, field, field) for field in ("BuiltinOptions", "BuiltinOptions2"))
    return {
        keyword: tuple(vector(table, field).tolist()) if is_vector else getattr(table, field)()
        for table in filter(None, unions)
        for keyword, field, is_vector in _fields(type(table).__name__)
    }


@cache
def _fields(kind: str) -> list[tuple[str, str, bool]]:
    """Return each field's name in the schema, its accessor's, and whether it is a vector."""
    table = getattr(schema(), kind)
    return [
        (re.sub("(?<=.)(?=[A-Z])", "_", name).lower(), name, hasattr(table, f"{name}AsNumpy"))
        for name, member in vars(table).items()
        if isfunction(member) and not re.search("^Init$|(AsNumpy|Length|IsNone)$", name)
    ]
