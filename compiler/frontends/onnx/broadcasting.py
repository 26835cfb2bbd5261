"""Which operands of a node broadcast against each other."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import onnx

from ....ir.graph import Tensor
from ...ops.broadcasting import stretched
from ...passes.attention import could_be_scores

_ELEMENTWISE = frozenset(
    {"Add", "Sub", "Mul", "Div", "Pow", "Mod", "Max", "Min", "Sum", "Mean", "Where"}
    | {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Xor"}
    | {"BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor"}
)
# The positions of the two matrices.
_PRODUCTS = {"MatMul": (0, 1), "MatMulInteger": (0, 1), "QLinearMatMul": (0, 3)}


def softmax_sources(nodes: Sequence[onnx.NodeProto]) -> set[str]:
    """Return the values that reach a Softmax by element-wise nodes alone. `nodes` are in order."""
    found: set[str] = set()
    for node in reversed(nodes):
        passes_on = node.op_type in (*_ELEMENTWISE, "Cast", "Tanh", "Identity")
        if node.op_type == "Softmax" or (passes_on and not found.isdisjoint(node.output)):
            found.update(node.input)
    return found


def broadcast_operands(
    node: onnx.NodeProto, operands: Sequence[Tensor | None], before_softmax: Collection[str]
) -> list[Tensor | None]:
    """Let a dynamic extent of 1 broadcast, as a fixed one does.

    Attention's scores are the exception: stretched, they could not stay inside one kernel.
    """
    results, given = list(operands), [x for x in operands if x]
    if node.op_type in _PRODUCTS:
        a, b = _PRODUCTS[node.op_type]
        results[a], results[b] = stretched([given[a], given[b]], kept=2)
    elif node.op_type == "PRelu":
        results[:] = stretched(given, rigid=[0])
    elif node.op_type in _ELEMENTWISE:
        is_attention = any(name in before_softmax for name in node.output)
        results[:] = stretched(
            given, [i for i, x in enumerate(given) if is_attention and could_be_scores(x)]
        )
    return results
