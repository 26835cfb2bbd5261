"""Translating a TFLite model into a graph of core operators."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from ....ir.builder import GraphBuilder, translating
from ....ir.graph import Graph, Tensor, constant
from ....ir.limits import check_nodes
from ....runtime.errors import Error
from ...options import CompileOptions
from ..common.cycles import cycle_text, depth_first
from ..common.dynamic_shapes import shortened
from ..common.input_shapes import Declared, resolve_shapes
from ..common.unsupported import refuse_operators, unsupported
from . import converters as converters  # importing them registers them
from .model import Entry, Model, Operation, damaged
from .reading import read_model
from .registry import CONVERTERS
from .values import Value


def import_model(path: Path, options: CompileOptions) -> Graph:
    """Return a model's graph. Nodes that no output needs are not looked at."""
    model = read_model(path, options.signature)
    if options.signature is None and len(model.signatures) > 1:
        listed = ", ".join(f'"{name}"' for name in model.signatures)
        message = f"{path} has the signatures {listed}, and only its first subgraph is used"
        warnings.warn(f"{message}; choose one with --signature, or signature=", stacklevel=2)
    outputs = model.outputs if options.output_names is None else model.find(options.output_names)
    if not outputs:
        raise Error("the list of output names is empty; name at least one tensor")
    check_nodes(len(model.operations))
    _require_no_cycle(model, outputs.values())
    operations = model.needed_for(list(outputs.values()))
    _require_supported(operations)
    declared: dict[str, list[Declared] | None] = {
        x.name: list(_usable(x).shape) for x in model.inputs
    }
    resolved = resolve_shapes(declared, options.shapes or {})
    inputs = {x.name: Tensor(x.dtype, resolved[x.name]) for x in model.inputs}
    values = _Values({x: Value(inputs[x.name], x.quant) for x in model.inputs})
    values |= {x: Value(constant(0, x.dtype)) for x in _own_states(operations, outputs.values())}
    with GraphBuilder().active() as builder:
        builder.declare(inputs.values())
        for operation in operations:
            with translating(str(operation)):
                _translate(operation, values)
    results = {name: values[entry].tensor for name, entry in outputs.items()}
    return builder.finish(inputs, results)


class _Values(dict[Entry, Value]):
    """Takes in each constant when it is first read."""

    def __missing__(self, entry: Entry) -> Value:
        if _usable(entry).is_state:
            raise unsupported(
                f'"{entry.name}" is a variable that is not the state of one LSTM; make it an input'
            )
        if entry.data is None:
            raise damaged(f'tensor "{entry.name}" is no input, constant or earlier result')
        return self.setdefault(entry, Value(constant(entry.data), entry.quant))


def _require_no_cycle(model: Model, outputs: Iterable[Entry]) -> None:
    given = set(model.inputs)
    makers = {x: each for each in reversed(model.operations) for x in each.outputs}

    def making(entries: Iterable[Entry | None]) -> list[Operation]:
        computed = (x for x in entries if x and x.data is None and not x.is_state)
        return [makers[x] for x in computed if x in makers and x not in given]

    _, cycle = depth_first(making(outputs), lambda operation: making(operation.inputs))
    if cycle:
        raise damaged(f"the graph has a cycle: {cycle_text(list(map(str, cycle)))}")


def _translate(operation: Operation, values: _Values) -> None:
    for entry in operation.outputs:
        if _usable(entry) in values:
            raise damaged(f'it writes "{entry.name}", which is already defined')
    operands = [values[entry] if entry else None for entry in operation.inputs]
    results = CONVERTERS[operation.kind](operation, operands)
    for entry, result in zip(operation.outputs, results, strict=True):
        if result.tensor.dtype != entry.dtype:
            raise unsupported(
                f'its result is {result.tensor.dtype}, but "{entry.name}" is declared as '
                f"{entry.dtype}; give the inputs and the output one type, with a scale for each "
                "if they are quantised"
            )
        values[entry] = replace(result, tensor=shortened(result.tensor))


def _own_states(operations: Sequence[Operation], outputs: Iterable[Entry]) -> list[Entry]:
    """Return the variables that one LSTM reads and nothing else does. They start each run as 0."""
    reads = Counter([*outputs, *(x for operation in operations for x in operation.inputs)])
    layers = (operation for operation in operations if operation.kind.endswith("LSTM"))
    return [
        _usable(x) for layer in layers for x in layer.inputs if x and x.is_state and reads[x] == 1
    ]


def _usable(entry: Entry) -> Entry:
    if entry.obstacle:
        raise unsupported(entry.obstacle)
    return entry


def _require_supported(operations: Sequence[Operation]) -> None:
    uses = [
        (f"{x.kind} (a custom operator)" if x.is_custom else x.kind, x.name)
        for x in operations
        if x.is_custom or x.kind not in CONVERTERS
    ]
    refuse_operators(uses, "convert", "docs/tflite.md")
