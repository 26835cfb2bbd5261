"""Constant folding."""

from __future__ import annotations

from typing import Any

from ...ir.builder import current_builder
from ...ir.graph import Graph, Node, Tensor, constant
from ...ir.operator import Kind, Operator, fits_in_array
from ..evaluate import check_elements, evaluate, fixed_bytes, is_dynamic, is_quick
from ..ops.narrow import decode
from .rewriting import rewrite

# A result larger than this and than its operands is cheaper to compute in each run than to store.
_FREE_ELEMENTS = 1 << 16


def fold_constants(graph: Graph, keep: Operator[..., Any] | None = None) -> Graph:
    """Replace what depends on constants alone by its value, except for the operator `keep`.

    What would take more memory than the budget has is left to the run.
    """
    for node in graph.nodes:
        check_elements(node)
    budget = current_builder().budget
    room = budget.room(x for node in graph.nodes for x in node.inputs)
    assertions = set(graph.assertions)  # they fail the run, not the compilation
    known: dict[Tensor, None] = {}
    for node in graph.nodes:
        is_kept = node.operator is keep or node.outputs[0] in assertions
        is_ready = all(x.data is not None or x in known for x in node.inputs)
        if is_ready and not is_kept and not is_dynamic(node) and _is_worth_folding(node, room):
            known.update(dict.fromkeys(node.outputs))
    needed = []
    for x in known:
        is_read = x in graph.results or any(n.outputs[0] not in known for n in graph.readers[x])
        if is_read and fixed_bytes(x) <= budget.room(()):
            budget.spend_bytes(fixed_bytes(x))
            needed.append(x)
    if not needed:
        return graph
    values = (budget.folded(constant(value)) for value in evaluate(needed))
    return rewrite(graph, replacing=dict(zip(needed, values, strict=True)))


def _is_worth_folding(node: Node, room: int) -> bool:
    if not all(fits_in_array(x.shape) and fixed_bytes(x) <= room for x in node.outputs):
        return False
    read, written = (sum(x.size for x in side) for side in (node.inputs, node.outputs))
    assert isinstance(read, int) and isinstance(written, int)
    if node.operator.kind is Kind.ANCHOR:
        return is_quick(node)
    # A matrix that is still decoded whole is a convolution's, which packs float32.
    return written <= max(read, _FREE_ELEMENTS) or node.operator is decode
