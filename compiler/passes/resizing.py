"""Splits an enlarging resize, so that most of it is done on whole vectors."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.graph import HALVES, Graph, Node, Tensor
from ...ir.symbolic import estimate
from ..ops.movement import copy, transpose
from ..ops.resizing import resample
from .peephole import transposed
from .rewriting import Rule


def resize_rows_first(graph: Graph) -> Rule:
    """Along the innermost axis a resize must gather, so do that while the image is still small.

    This is the last layer of a segmentation network, whose result is channels first.
    """

    def rule(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
        if node.operator is resample:
            return _split(inputs, node.attributes["slots"], range(node.output.rank), node.output)
        inner = inputs[0].made_by(resample) if node.operator is transpose else None
        if inner is None or not graph.used_once(node.inputs[0]):
            return None
        order = node.attributes["order"]
        return _split(inner.inputs, inner.attributes["slots"], order, inner.output)

    return rule


def _split(
    operands: Sequence[Tensor], slots: Sequence[int | None], order: Sequence[int], result: Tensor
) -> Tensor | None:
    x, *tables = operands
    by_axis = {axis: tables[slot] for axis, slot in enumerate(slots) if slot is not None}
    innermost = next((axis for axis in reversed(order) if result.shape[axis] != 1), None)
    # A 16-bit result would be rounded twice.
    if innermost not in by_axis or x.dtype in HALVES:
        return None
    alone = tuple(0 if axis == innermost else None for axis in range(x.rank))
    rows = resample(x, by_axis.pop(innermost), slots=alone)
    if estimate(rows.size) >= estimate(result.size):
        return None
    others = list(by_axis)
    return resample(
        rows if list(order) == sorted(order) else copy(transposed(rows, order)),
        *(transposed(table, order) for table in by_axis.values()),
        slots=tuple(others.index(axis) if axis in others else None for axis in order),
    )
