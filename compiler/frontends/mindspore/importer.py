"""Translating a MindSpore Lite model into a graph of core operators."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ....ir.builder import GraphBuilder, translating
from ....ir.graph import Graph, Tensor
from ....runtime.errors import Error
from ....runtime.feeds import named_shapes
from ...ops.guards import assertions_among
from ...ops.quantized import BYTES
from ...options import CompileOptions
from ..common.cycles import cycle_text, depth_first
from ..common.dynamic_shapes import shortened
from ..common.input_shapes import Declared, Shapes, resolve_shapes
from ..common.model_files import damaged, find_outputs
from ..common.unsupported import unsupported
from . import converters as converters  # importing them registers them
from .broadcasting import broadcast_operands, softmax_sources
from .constants import Constants
from .model import Entry, Model, Operation, usable
from .reading import read_model
from .registry import CONVERTERS
from .support import require_inference, require_one_graph, require_supported
from .values import Value


def import_model(path: Path, options: CompileOptions) -> Graph:
    """Return a model's graph. Nodes that no output needs are not looked at."""
    model = read_model(path)
    require_one_graph(model)
    outputs, asserts = model.outputs, []
    if options.output_names is None:
        require_inference(model.operations)
        asserts = [operation for operation in model.operations if operation.kind == "Assert"]
    else:
        known = {entry.name: entry for entry in model.entries} | dict(outputs)
        outputs = find_outputs(options.output_names, known)
    if not outputs:
        raise Error("the list of output names is empty; name at least one tensor")
    operations = _in_order(model, outputs.values(), asserts)
    require_supported(operations)
    inputs = _inputs(model.inputs, options.shapes or {})
    with GraphBuilder().active() as builder:
        builder.declare(inputs.values())
        translator = _Translator(model, inputs)
        translator.run(operations)
        results = {name: translator.result(entry) for name, entry in outputs.items()}
    return builder.finish(inputs, results, assertions=assertions_among(translator.asserted))


def _inputs(entries: Sequence[Entry], shapes: Shapes) -> dict[str, Tensor]:
    shapes = named_shapes(shapes, [entry.name for entry in entries])
    # These two are also how the converter says that it does not know the rank.
    declared: dict[str, list[Declared] | None] = {
        x.name: None if x.name in shapes and x.shape in ((), (None,)) else list(x.shape)
        for x in map(usable, entries)
    }
    resolved = resolve_shapes(declared, shapes)
    return {x.name: Tensor(x.dtype, resolved[x.name]) for x in entries}


def _in_order(
    model: Model, outputs: Iterable[Entry], others: Sequence[Operation]
) -> list[Operation]:
    """Return `others` and the nodes that make `outputs`, each after those that it reads."""
    makers: dict[Entry, Operation] = {}
    given = set(model.inputs)
    for operation in model.operations:
        for entry in operation.outputs:
            if entry in makers or entry in given:
                raise damaged(f'{operation} writes "{entry.name}", which is already defined')
            makers[entry] = operation

    def making(entries: Iterable[Entry]) -> list[Operation]:
        return [makers[entry] for entry in entries if entry in makers]

    order, cycle = depth_first([*others, *making(outputs)], lambda node: making(node.inputs))
    if cycle:
        raise damaged(f"the graph has a cycle: {cycle_text(list(map(str, cycle)))}")
    return order


class _Translator:
    def __init__(self, model: Model, inputs: Mapping[str, Tensor]) -> None:
        self._constants = Constants(model.version)
        self._values = {x: Value.of_stored(inputs[x.name], x) for x in model.inputs}
        self._left_out: dict[Entry, Operation] = {}
        self.asserted: list[Tensor] = []

    def run(self, operations: Sequence[Operation]) -> None:
        before_softmax = softmax_sources(operations)
        for operation in operations:
            with translating(str(operation)):
                values = self._translate(operation, operation in before_softmax)
            self._values.update(zip(operation.outputs, values, strict=False))
            self._left_out |= dict.fromkeys(operation.outputs[len(values) :], operation)

    def result(self, entry: Entry) -> Tensor:
        value = self._value(entry)
        return value.stored(entry) if value else self._constants.result(entry)

    def _translate(self, operation: Operation, is_before_softmax: bool) -> list[Value]:
        given = list(map(self._value, operation.inputs))
        if _changes_sign(operation) and given[0] and given[0].tensor.dtype in BYTES:
            return [given[0].with_other_sign(operation.outputs[0])]
        operands = [
            value.real if value else self._constants.operand(operation, position)
            for position, value in enumerate(given)
        ]
        operands = broadcast_operands(operation.kind, operands, is_before_softmax)
        results = CONVERTERS[operation.kind](operation, operands)
        if operation.kind == "Assert":
            self.asserted += results
        pairs = zip(results, operation.outputs, strict=False)
        return [Value.of_real(shortened(result), entry) for result, entry in pairs]

    def _value(self, entry: Entry) -> Value | None:
        """Return None for a constant."""
        if maker := self._left_out.get(entry):
            position = maker.outputs.index(entry)
            found = f'"{entry.name}" is output {position} of {maker}'
            raise unsupported(
                f"{found}, which inference does not compute; use only those before it"
            )
        return self._values.get(entry)


def _changes_sign(operation: Operation) -> bool:
    if (
        operation.kind != "QuantDTypeCast"
        or not len(operation.inputs) == len(operation.outputs) == 1
    ):
        return False
    return {operation.inputs[0].dtype, operation.outputs[0].dtype} == set(BYTES)
