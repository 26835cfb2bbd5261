"""Translating the nodes of a subgraph in order, and following the model's state through them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from ....ir.builder import current_builder, translating
from ....ir.graph import constant
from ...ops.movement import broadcast_to
from ..common.dynamic_shapes import shortened
from ..common.unsupported import unsupported
from .broadcasting import broadcast_operands, softmax_sources
from .hybrid import with_signed_weights
from .model import RESOURCE, Entry, Operation, Subgraph, damaged, usable
from .registry import CONVERTERS
from .values import Value


@dataclass(frozen=True)
class Variable:
    """`final` is the latest value so far, and so in the end what a run leaves behind."""

    initial: Value | None  # None if the file gives none, so that a run must assign it first
    final: Value


@dataclass
class Translator:
    """`state` has each state tensor by its entry, and each resource variable by its name."""

    state: dict[Entry | str, Variable] = field(default_factory=dict)

    def initialize(self, operations: Sequence[Operation]) -> None:
        """Give the state of these nodes its initial values, by running what CALL_ONCE names."""
        every = with_nested(operations)
        for entry in dict.fromkeys(x for each in every for x in each.inputs if x and x.is_state):
            self.write(entry, _at_rest(usable(entry)))
        for operation in every:
            if operation.kind == "CALL_ONCE":
                with translating(str(operation)):
                    for graph in operation.subgraphs:
                        self.call(graph, ())
        self.state = {key: Variable(x.final, x.final) for key, x in self.state.items()}

    def read(self, key: Entry | str) -> Value:
        if key not in self.state:
            name = key if isinstance(key, str) else key.name
            raise unsupported(
                f'the variable "{name}" is read before it is assigned; give it an initial value'
            )
        return self.state[key].final

    def write(self, key: Entry | str, value: Value) -> None:
        self.state[key] = Variable(self.state[key].initial if key in self.state else None, value)

    def call(self, graph: Subgraph, arguments: Sequence[Value]) -> list[Value]:
        """Translate a subgraph in place, and return its results."""
        if len(arguments) != len(graph.inputs):
            found = f"subgraph {graph.index} has {len(graph.inputs)} inputs"
            raise damaged(f"{found}, and is given {len(arguments)}")
        current_builder().budget.spend_nodes(len(graph.operations))
        outputs = list(graph.outputs.values())
        given = {x: value.declared_as(x) for x, value in zip(graph.inputs, arguments, strict=True)}
        return self.run(graph.needed_for(outputs, state=True), given, outputs)

    def run(
        self, operations: Sequence[Operation], given: dict[Entry, Value], outputs: Iterable[Entry]
    ) -> list[Value]:
        values, before_softmax = _Values(self), softmax_sources(operations)
        for entry, value in given.items():
            values.define(entry, value)
        for operation in operations:
            with translating(str(operation)):
                self._translate(operation, values, operation in before_softmax)
        return [values[entry] for entry in outputs]

    def _translate(self, operation: Operation, values: _Values, is_before_softmax: bool) -> None:
        for entry in operation.outputs:
            if entry in values:
                raise damaged(f'it writes "{entry.name}", which is already defined')
            if entry.dtype != RESOURCE:
                usable(entry)
        operands = [values[entry] if entry else None for entry in operation.inputs]
        operands = with_signed_weights(operation, operands)
        operands = broadcast_operands(operation, operands, is_before_softmax)
        results = CONVERTERS[operation.kind](operation, operands, self)
        for entry, result in zip(operation.outputs, results, strict=True):
            if result.dtype != entry.dtype:
                raise unsupported(
                    f'its result is {result.dtype}, but "{entry.name}" is declared as '
                    f"{entry.dtype}; give the inputs and the output one type, with a scale for "
                    "each if they are quantised"
                )
            values.define(entry, replace(result, tensor=shortened(result.tensor)))


def with_nested(operations: Sequence[Operation]) -> list[Operation]:
    """Return these nodes, and those that are needed in the subgraphs that they call."""
    called = dict.fromkeys(graph for each in operations for graph in each.subgraphs)
    graphs = dict.fromkeys(inner for graph in called for inner in graph.reachable())
    nested = (graph.needed_for(list(graph.outputs.values()), state=True) for graph in graphs)
    return [*operations, *(operation for each in nested for operation in each)]


class _Values(dict[Entry, Value]):
    """Takes in each constant when it is first read. A state tensor is looked up each time."""

    def __init__(self, translator: Translator) -> None:
        self._translator = translator

    def define(self, entry: Entry, value: Value) -> None:
        if entry.is_state:
            self._translator.write(entry, value)
        else:
            self[entry] = value

    def __missing__(self, entry: Entry) -> Value:
        if usable(entry).is_state:
            return self._translator.read(entry)
        if entry.data is None:
            raise damaged(f'tensor "{entry.name}" is no input, constant or earlier result')
        return self.setdefault(entry, Value.of_constant(entry))


def _at_rest(entry: Entry) -> Value:
    """Return a state tensor's first value: its data, or else what stands for 0."""
    if entry.data is not None:
        return Value(constant(entry.data), entry.quant)
    zero = constant(entry.quant.zero if entry.quant else 0, entry.dtype)
    shape = tuple(1 if n is None else n for n in entry.shape)
    return Value(broadcast_to(zero, shape=shape), entry.quant)
