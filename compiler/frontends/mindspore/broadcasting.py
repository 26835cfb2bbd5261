"""Which operands of a node broadcast against each other."""

from __future__ import annotations

from collections.abc import Sequence

from ....ir.graph import Tensor
from ...ops.broadcasting import stretched
from ...passes.attention import could_be_scores
from .model import Entry, Operation

_ELEMENTWISE = frozenset(
    {"AddFusion", "SubFusion", "MulFusion", "DivFusion", "RealDiv", "PowFusion", "Eltwise", "AddN"}
    | {"FloorDiv", "FloorMod", "Mod", "Maximum", "Minimum", "SquaredDifference", "Where"}
    | {"Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"}
    | {"LogicalAnd", "LogicalOr"}
)


def softmax_sources(operations: Sequence[Operation]) -> set[Operation]:
    """Return the nodes whose results reach a Softmax by element-wise nodes alone."""
    wanted: set[Entry] = set()
    found = set()
    for operation in reversed(operations):
        passes_on = operation.kind in (*_ELEMENTWISE, "Activation", "Cast", "ScaleFusion")
        if operation.kind == "Softmax" or (passes_on and not wanted.isdisjoint(operation.outputs)):
            wanted.update(operation.inputs)
            found.add(operation)
    return found


def broadcast_operands(kind: str, operands: list[Tensor], is_before_softmax: bool) -> list[Tensor]:
    """Let a dynamic extent of 1 broadcast, as a fixed one does.

    Attention's scores are the exception: stretched, they could not stay inside one kernel.
    """
    if kind not in _ELEMENTWISE:
        return operands
    scores = [i for i, x in enumerate(operands) if is_before_softmax and could_be_scores(x)]
    return stretched(operands, scores)
