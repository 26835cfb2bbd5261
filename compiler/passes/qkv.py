"""Computes an attention's query, key and value in one GEMM, and likewise an MLP's gate and up."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...ir.builder import translating
from ...ir.graph import Graph, Node, Tensor, constant
from ...ir.operator import Kind
from ..ops import elementwise as e
from ..ops.arithmetic import gated
from ..ops.linear import attention, dot
from ..ops.movement import narrow
from ..ops.narrow import Array, NarrowMatrix, narrow_dot
from .rewriting import Rule

# From a projection to attention there may be a norm, a rotary embedding and a cache, spelled out.
_MAX_NODES_TO_ATTENTION = 96
# From the gate to the product with up there is an activation, which may be spelled out too.
_MAX_NODES_TO_PRODUCT = 16


@dataclass(frozen=True, eq=False)
class Projection:
    """`x @ weight + bias`."""

    x: Tensor
    weight: Array | NarrowMatrix
    bias: Array | None
    sources: tuple[str, ...]

    @property
    def columns(self) -> int:
        if isinstance(self.weight, NarrowMatrix):
            return self.weight.format.shape[0]
        return int(self.weight.shape[1])

    @property
    def kind(self) -> object:
        return self.weight.kind if isinstance(self.weight, NarrowMatrix) else None


def merge_projections(graph: Graph) -> Rule:
    """Merge only these: any other reader would lose its place in the epilogue."""
    projections = _find_projections(graph)
    families: dict[object, dict[Node, Projection]] = defaultdict(dict)
    for node in graph.nodes:
        if node.operator is attention:
            operands = node.inputs[:3]
            limit, kinds = _MAX_NODES_TO_ATTENTION, set(Kind) - {Kind.ANCHOR}
        elif node.operator in (e.multiply, gated):
            operands, limit, kinds = node.inputs, _MAX_NODES_TO_PRODUCT, {Kind.ELEMENTWISE}
        else:
            continue
        by_input: dict[object, dict[Node, Projection]] = defaultdict(dict)
        for operand in operands:
            for source in _projections_behind(operand, projections, kinds, limit):
                found = projections[source]
                if source.output not in graph.results:  # which would have to be copied out
                    by_input[found.x, found.kind][source] = found
        for key, members in by_input.items():
            if len(members) > 1:
                families[key] |= members
    family_of = {node: family for family in families.values() for node in family}
    merged: dict[Node, Tensor] = {}

    def rule(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
        if node in family_of and node not in merged and (found := projection_of(node, inputs)):
            merged.update(_merge(found.x, family_of[node]))
        return merged.get(node)

    return rule


def _find_projections(graph: Graph) -> dict[Node, Projection]:
    """Return those that share their input with another."""
    uses = Counter(node.inputs[0] for node in graph.nodes if node.operator in (dot, narrow_dot))
    found = ((node, projection_of(node, node.inputs)) for node in graph.nodes)
    return {
        node: projection
        for node, projection in found
        if projection and uses[projection.x] > 1 and not _is_scaled(graph, node, projection)
    }


def _is_scaled(graph: Graph, node: Node, projection: Projection) -> bool:
    """Say whether a constant factor follows. It folds into float weights, but not once merged."""
    readers = graph.readers[node.output]
    if isinstance(projection.weight, NarrowMatrix) or len(readers) != 1:
        return False
    (reader,) = readers
    if reader.operator is e.add and (biased := projection_of(reader, reader.inputs)):
        return _is_scaled(graph, reader, biased)
    return reader.operator is e.multiply and any(x.data is not None for x in reader.inputs)


def _projections_behind(
    tensor: Tensor, projections: dict[Node, Projection], kinds: set[Kind], limit: int
) -> list[Node]:
    pending = [tensor.node] if tensor.node and projections else []
    found = []
    for node in pending:
        if node in projections:
            found.append(node)
        elif node.operator.kind in kinds and len(pending) < limit:
            pending += [
                x.node for x in dict.fromkeys(node.inputs) if x.node and x.node not in pending
            ]
    return found


def projection_of(node: Node, inputs: Sequence[Tensor]) -> Projection | None:
    if node.operator is dot and (weight := inputs[1].data) is not None and weight.ndim == 2:
        return Projection(inputs[0], weight, None, (node.source,))
    if node.operator is narrow_dot:
        return Projection(inputs[0], NarrowMatrix.read_by(node, inputs), None, (node.source,))
    for product, bias in (inputs, inputs[::-1]) if node.operator is e.add else ():
        inner = product.made_by(dot) or product.made_by(narrow_dot)
        found = inner and projection_of(inner, inner.inputs)
        if found and bias.data is not None and bias.shape == (found.columns,):
            return Projection(found.x, found.weight, bias.data, (*found.sources, node.source))
    return None


def _merge(x: Tensor, family: dict[Node, Projection]) -> dict[Node, Tensor]:
    members = list(family.values())
    matrices = [member.weight for member in members if isinstance(member.weight, NarrowMatrix)]
    arrays = [member.weight for member in members if isinstance(member.weight, np.ndarray)]
    # Adding -0.0 changes no number, not even a zero.
    biases = [np.full(m.columns, -0.0, x.dtype) if m.bias is None else m.bias for m in members]
    sources = dict.fromkeys(source for member in members for source in member.sources)
    with translating(", ".join(sources)):
        if matrices:
            matrix = NarrowMatrix.stacked(matrices)
            whole = narrow_dot(x, *matrix.tensors(), format=matrix.format)
        else:
            whole = dot(x, constant(np.concatenate(arrays, 1)))
        whole = e.add(whole, constant(np.concatenate(biases)))
    parts, start = {}, 0
    for node, member in family.items():
        with translating(""):  # the view does none of the nodes' work
            parts[node] = narrow(whole, whole.rank - 1, start, member.columns)
        start += member.columns
    return parts
