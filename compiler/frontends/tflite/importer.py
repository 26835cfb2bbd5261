"""Translating a TFLite model into a graph of core operators."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from ....ir.checks import Check, translating
from ....ir.graph import Graph, Tensor, constant
from ....ir.limits import budgeted, check_nodes
from ....runtime.errors import Error
from ..common.cycles import cycle_text, depth_first
from ..common.dynamic_shapes import recording, shortened
from ..common.input_shapes import Shapes, resolve_shapes
from . import converters as converters  # importing them registers them
from .model import Entry, Model, Operation, damaged, unsupported
from .reading import read_model
from .registry import CONVERTERS
from .values import Value

_NAMES_SHOWN = 3


@budgeted()
def import_tflite(
    path: Path, shapes: Shapes | None = None, output_names: Sequence[str] | None = None
) -> Graph:
    """Return a model's graph. Nodes that no output needs are not looked at."""
    model = read_model(path)
    outputs = model.outputs if output_names is None else model.find(output_names)
    if not outputs:
        raise Error("the list of output names is empty; name at least one tensor")
    check_nodes(len(model.operations))
    _require_no_cycle(model, outputs.values())
    operations = model.needed_for(list(outputs.values()))
    _require_supported(operations)
    resolved = resolve_shapes({x.name: list(_usable(x).shape) for x in model.inputs}, shapes or {})
    inputs = {x.name: Tensor(x.dtype, resolved[x.name]) for x in model.inputs}
    values = _Values({x: Value(inputs[x.name], x.quant) for x in model.inputs})
    values |= {x: Value(constant(0, x.dtype)) for x in _own_states(operations, outputs.values())}
    checks: list[Check] = []
    with recording(inputs.values()) as record:
        for operation in operations:
            with translating(str(operation), checks):
                _translate(operation, values)
    results = {name: values[entry].tensor for name, entry in outputs.items()}
    return Graph(
        inputs, results, tuple(dict.fromkeys(checks)), sync_points=tuple(record.sync_points)
    )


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
    users: dict[str, list[str]] = defaultdict(list)
    for operation in operations:
        if operation.is_custom or operation.kind not in CONVERTERS:
            label = operation.kind + " (a custom operator)" * operation.is_custom
            users[label].append(f'"{operation.name}"')
    if not users:
        return
    count = "1 operator that is" if len(users) == 1 else f"{len(users)} operators that are"
    lines = [f"the model uses {count} not supported"]
    for label, names in users.items():
        rest = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
        lines.append(
            f"  {label}: node{'s' * (len(names) > 1)} {', '.join(names[:_NAMES_SHOWN])}{rest}"
        )
    lines.append(
        "try: convert the model with the operators in docs/tflite.md, or cut it short before "
        "these nodes with output_names"
    )
    raise unsupported("\n".join(lines))
