"""Computes the query, key and value of an attention layer in one GEMM."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...ir.builder import translating
from ...ir.graph import Graph, Node, Tensor, constant
from ...ir.operator import Kind
from ..ops import elementwise as e
from ..ops.linear import attention, dot
from ..ops.movement import narrow
from .rewriting import Rule


@dataclass(frozen=True, eq=False)
class _Projection:
    """`x @ weight + bias`."""

    x: Tensor
    weight: NDArray[Any]
    bias: NDArray[Any]
    sources: tuple[str, ...]


def merge_projections(graph: Graph) -> Rule:
    """Merge only what attention reads: any other reader would lose its place in the epilogue."""
    families: dict[Tensor, dict[Node, _Projection]] = defaultdict(dict)
    for node in graph.nodes:
        for operand in node.inputs[:3] if node.operator is attention else ():
            while operand.node and operand.node.operator.kind is Kind.VIEW and operand.node.inputs:
                operand = operand.node.inputs[0]
            last = operand.node
            if last and graph.used_once(operand) and (found := _projection(last, last.inputs)):
                families[found.x][last] = found
    family_of = {node: family for family in families.values() if len(family) > 1 for node in family}
    merged: dict[Node, Tensor] = {}

    def rule(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
        if node in family_of and node not in merged and (found := _projection(node, inputs)):
            merged.update(_merge(found.x, family_of[node]))
        return merged.get(node)

    return rule


def _projection(node: Node, inputs: Sequence[Tensor]) -> _Projection | None:
    if node.operator is dot and (weight := inputs[1].data) is not None and weight.ndim == 2:
        # Adding -0.0 changes no number, not even a zero.
        return _Projection(
            inputs[0], weight, np.full(weight.shape[1], -0.0, weight.dtype), (node.source,)
        )
    for product, bias in (inputs, inputs[::-1]) if node.operator is e.add else ():
        inner = product.made_by(dot)
        found = inner and _projection(inner, inner.inputs)
        if found and bias.data is not None and bias.shape == found.bias.shape:
            return _Projection(found.x, found.weight, bias.data, (*found.sources, node.source))
    return None


def _merge(x: Tensor, family: dict[Node, _Projection]) -> dict[Node, Tensor]:
    weight = np.concatenate([member.weight for member in family.values()], 1)
    bias = np.concatenate([member.bias for member in family.values()])
    sources = dict.fromkeys(source for member in family.values() for source in member.sources)
    with translating(", ".join(sources)):
        whole = e.add(dot(x, constant(weight)), constant(bias))
    parts, start = {}, 0
    for node, member in family.items():
        with translating(""):  # the view does none of the nodes' work
            parts[node] = narrow(whole, whole.rank - 1, start, len(member.bias))
        start += len(member.bias)
    return parts
