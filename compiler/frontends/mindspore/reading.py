"""Reading a MindSpore Lite file whole, so that nothing later meets a damaged flatbuffer."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ....ir.limits import check_nodes
from ....runtime.errors import Error, ReturnCode
from ....runtime.formats import MINDSPORE
from ..common.file_types import HEAD_BYTES, impostor
from ..common.model_files import OUT_OF_BOUNDS, damaged, read_content, reporting_damage, unique_name
from ..common.unsupported import unsupported
from .flatbuffer import Flatbuffer
from .model import Entry, Model, Operation
from .schema import ATTRIBUTES, META_GRAPH, NODE, PRIMITIVES
from .tensors import read_entry

_SHARED_WITH_2020 = dict(list(META_GRAPH.items())[: list(META_GRAPH).index("nodes") + 1])


def read_model(path: Path) -> Model:
    content = read_content(path, ".ms")
    if content[4:8] != MINDSPORE.identifier:
        raise _unmarked(content, path)
    with reporting_damage(path, content):
        return _model(Flatbuffer(content))


def _unmarked(content: bytes, path: Path) -> Error:
    if what := impostor(content[:HEAD_BYTES]):
        return Error(f"{path} is not a MindSpore Lite model: it is {what}", ReturnCode.INVALID_FILE)
    try:
        file = Flatbuffer(content)
        is_old = bool(file.read(file.root, _SHARED_WITH_2020)["nodes"])
    except OUT_OF_BOUNDS:
        is_old = False
    if is_old:
        return unsupported(
            f'{path} lacks the mark "MSL2", so it has MindSpore Lite\'s schema of 2020; convert '
            "the model again with version 1.2 or later"
        )
    found = f'{path} ({len(content)} bytes) lacks the mark "MSL2"'
    return damaged(
        f"{found}, so it is encrypted, of the schema of 2020, or no MindSpore Lite model"
    )


def _model(file: Flatbuffer) -> Model:
    graph = file.read(file.root, META_GRAPH)
    if graph["obfuscate"]:
        raise unsupported("the model is obfuscated; give the file from before its obfuscation")
    check_nodes(len(graph["nodes"]))
    names: dict[str, int] = {}
    entries = [
        read_entry(tensor, unique_name(tensor["name"] or f"tensor_{i}", names))
        for i, tensor in enumerate(graph["allTensors"])
    ]
    operations = [
        _operation(file, file.read(node, NODE), i, entries) for i, node in enumerate(graph["nodes"])
    ]
    first = graph["subGraph"][0] if graph["subGraph"] else {}
    inputs = _entries(graph["inputIndex"] or first.get("inputIndices", ()), entries)
    outputs: dict[str, Entry] = {}
    for entry in _entries(graph["outputIndex"] or first.get("outputIndices", ()), entries):
        outputs[unique_name(entry.name, names) if entry.name in outputs else entry.name] = entry
    if not outputs:
        raise damaged("its graph has no outputs")
    numbers = re.match(r"MindSpore Lite ([0-9]{1,9})\.([0-9]{1,9})", graph["version"])
    version = tuple(map(int, numbers.groups())) if numbers else None
    fed = [entry for entry in dict.fromkeys(inputs) if entry.data is None]
    return Model(version, len(graph["subGraph"]), entries, operations, fed, outputs)


def _operation(
    file: Flatbuffer, node: Mapping[str, Any], index: int, entries: Sequence[Entry]
) -> Operation:
    name, primitive = node["name"] or f"node_{index}", node["primitive"]
    if primitive is None or not primitive["type"]:
        raise damaged(f'node "{name}" has no primitive')
    kind = PRIMITIVES.get(primitive["type"], f"primitive {primitive['type']}")
    attributes = {}
    if kind in ATTRIBUTES:
        if primitive["value"] is None:
            raise damaged(f'node "{name}" ({kind}) has no attributes')
        attributes = file.read(primitive["value"], ATTRIBUTES[kind])
    for key, field in ATTRIBUTES.get(kind, {}).items():
        if field.kind == "table":  # rows of numbers, which converters take one after another
            rows = attributes[key]["data"] if attributes[key] else ()
            attributes[key] = tuple(n for row in rows for n in row["data"])
    inputs, outputs = (_entries(node[side], entries) for side in ("inputIndex", "outputIndex"))
    if not outputs and kind != "Assert":
        raise damaged(f'node "{name}" ({kind}) has no outputs')
    return Operation(name, kind, inputs, outputs, attributes)


def _entries(indices: Sequence[int], entries: Sequence[Entry]) -> tuple[Entry, ...]:
    if (last := max(indices, default=-1)) >= len(entries):
        raise damaged(f"it refers to tensor {last}, and has {len(entries)}")
    return tuple(entries[i] for i in indices)
