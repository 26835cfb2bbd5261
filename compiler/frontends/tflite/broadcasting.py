"""Which operands of a node broadcast against each other."""

from __future__ import annotations

from collections.abc import Sequence

from ....ir.symbolic import Shape
from ...ops.broadcasting import stretch, stretched
from ...passes.attention import could_be_scores
from .model import Entry, Operation
from .values import Value

_ELEMENTWISE = frozenset(
    {"ADD", "SUB", "MUL", "DIV", "POW", "FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM", "ATAN2"}
    | {"EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"}
    | {"LOGICAL_AND", "LOGICAL_OR", "SELECT_V2", "SQUARED_DIFFERENCE"}
)


def softmax_sources(operations: Sequence[Operation]) -> set[Operation]:
    """Return the nodes whose results reach a SOFTMAX by element-wise nodes alone."""
    wanted: set[Entry | None] = set()
    found = set()
    for operation in reversed(operations):
        passes_on = operation.kind in (*_ELEMENTWISE, "CAST", "TANH")
        if operation.kind == "SOFTMAX" or (passes_on and not wanted.isdisjoint(operation.outputs)):
            wanted.update(operation.inputs)
            found.add(operation)
    return found


def broadcast_operands(
    operation: Operation, operands: Sequence[Value | None], is_before_softmax: bool
) -> list[Value | None]:
    """Let a dynamic extent of 1 broadcast, as a fixed one does.

    Attention's scores are the exception: stretched, they could not stay inside one kernel.
    """
    given = [x for x in operands if x]
    if len(given) < len(operands):  # the converter will say which is missing
        return list(operands)
    tensors = [x.tensor for x in given]
    if operation.kind == "BATCH_MATMUL":
        tensors = stretched(tensors, kept=2)
    elif operation.kind == "PRELU":
        tensors = stretched(tensors, rigid=[0])
    elif operation.kind in _ELEMENTWISE:
        scores = [i for i, x in enumerate(tensors) if is_before_softmax and could_be_scores(x)]
        tensors = stretched(tensors, scores)
    return [_stretched(x, tensor.shape) for x, tensor in zip(given, tensors, strict=True)]


def _stretched(x: Value, shape: Shape) -> Value:
    if shape == x.tensor.shape:
        return x
    return Value(stretch(x.tensor, shape=shape), x.quant, x.twin and stretch(x.twin, shape=shape))
