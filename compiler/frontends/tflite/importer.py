"""Translating a TFLite model into a graph of core operators."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ....ir.builder import GraphBuilder
from ....ir.graph import Graph, Tensor
from ....ir.limits import check_nodes
from ....runtime.errors import Error
from ...options import CompileOptions
from ..common.cycles import cycle_text, depth_first
from ..common.input_shapes import Declared, resolve_shapes
from ..common.unsupported import refuse_operators, unsupported
from . import converters as converters  # importing them registers them
from .model import Entry, Model, Operation, damaged, usable
from .reading import read_model
from .registry import CONVERTERS
from .states import Change, Key, States, changed_variables
from .translation import Translator, with_nested
from .values import Value

_MAX_TRANSLATIONS = 8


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
    operations = model.needed_for(list(outputs.values()), state=options.output_names is None)
    _require_supported(with_nested(operations))
    declared: dict[str, list[Declared] | None] = {
        x.name: list(usable(x).shape) for x in model.inputs
    }
    resolved = resolve_shapes(declared, options.shapes or {})
    inputs = {x.name: Tensor(x.dtype, resolved[x.name]) for x in model.inputs}
    # A variable that no run changes stays a constant. Which do change shows only in translating,
    # and more may once a branch on one of them is no longer decided here.
    changes: dict[Key, Change] = {}
    for _ in range(_MAX_TRANSLATIONS):
        graph, translator = _translate(model, operations, inputs, outputs, changes)
        if not options.keeps_variables:
            return graph
        known, changes = changes, changed_variables(translator, changes)
        if changes == known:
            return graph
    found = f"its variables depend on each other through more than {_MAX_TRANSLATIONS} runs"
    raise unsupported(f"{found}; assign each in every run")


def _translate(
    model: Model,
    operations: Sequence[Operation],
    inputs: Mapping[str, Tensor],
    outputs: Mapping[str, Entry],
    changes: Mapping[Key, Change],
) -> tuple[Graph, Translator]:
    given = {x: Value(inputs[x.name], x.quant) for x in model.inputs}
    with GraphBuilder().active() as builder:
        builder.declare(inputs.values())
        translator, states = Translator(), States({*inputs, *outputs})
        translator.initialize(operations)
        states.add(translator, changes)
        values = translator.run(operations, given, map(usable, outputs.values()))
    results = {name: value.tensor for name, value in zip(outputs, values, strict=True)}
    results |= states.outputs(translator)
    inputs = {**inputs, **states.inputs}
    return builder.finish(inputs, results, states=states.pairs, metadata=model.metadata), translator


def _require_no_cycle(model: Model, outputs: Iterable[Entry]) -> None:
    given = set(model.inputs)
    makers = {x: each for each in reversed(model.operations) for x in each.outputs}

    def making(entries: Iterable[Entry | None]) -> list[Operation]:
        computed = (x for x in entries if x and x.data is None and not x.is_state)
        return [makers[x] for x in computed if x in makers and x not in given]

    _, cycle = depth_first(making(outputs), lambda operation: making(operation.inputs))
    if cycle:
        raise damaged(f"the graph has a cycle: {cycle_text(list(map(str, cycle)))}")


def _require_supported(operations: Sequence[Operation]) -> None:
    uses = [
        (f"{x.kind} (a custom operator)" if x.is_custom else x.kind, x.name)
        for x in operations
        if x.kind not in CONVERTERS or CONVERTERS[x.kind].is_custom != x.is_custom
    ]
    refuse_operators(uses, "convert", "docs/tflite.md")
