"""Joins a convolution or a pool with the change of layout after it, so that it may write planes."""

from __future__ import annotations

from collections.abc import Collection

from ...ir.graph import Graph, Node, Tensor
from ...ir.operator import Kind
from ..ops.convolution import average_pool, correlate, max_pool
from ..ops.movement import reshape, transpose
from .groups import Group


def fuse_output_transposes(
    graph: Graph, groups: list[Group], stored: Collection[Tensor]
) -> list[Group]:
    """A schedule that keeps channels in its lanes still does the transpose in a second kernel."""
    producers = {group.root.outputs[0]: group for group in groups}
    fused: dict[Group, Group | None] = {}
    for group in groups:
        path = _path_to_root(graph, group)
        views = [node for node in path if node.operator.kind is Kind.VIEW]
        if not any(node.operator is transpose for node in views):
            continue
        (between,) = _full_operands(path[0])
        first = producers.get(between)
        if not first or not first.anchor or first in fused or between in stored:
            continue
        is_in_block = graph.blocks.get(first.root) == graph.blocks.get(group.root)
        if is_in_block and first.anchor.operator in (correlate, max_pool, average_pool):
            both = Group(
                first.nodes + group.nodes, first.anchor, first.epilogue_views + views, first
            )
            fused[first], fused[group] = None, both
    return [found for group in groups if (found := fused.get(group, group))]


def _full_operands(node: Node) -> set[Tensor]:
    if node.operator.kind is Kind.VIEW:
        return set(node.inputs)
    return {x for x in node.inputs if x.size == node.output.size}


def _path_to_root(graph: Graph, group: Group) -> list[Node]:
    """Return the nodes that lead from a group's one large operand, if they can be an epilogue.

    A second such operand would have its channels last, and be gathered lane by lane.
    """
    kinds = {node.operator.kind for node in group.nodes}
    if not kinds <= {Kind.ELEMENTWISE, Kind.VIEW} or len(group.root.outputs) > 1:
        return []
    path, reached = list[Node](), {group.root.output}
    for node in reversed(group.nodes):
        if node.output not in reached:
            continue
        operands = _full_operands(node)
        if node.operator.kind is Kind.VIEW:
            # With several ways to the root, an element would have several places.
            if node.operator not in (reshape, transpose) or len(reached) > 1:
                return []
        elif any(x.shape != node.output.shape for x in operands):
            return []
        reached = reached - {node.output} | operands
        path.insert(0, node)
    if len(reached) != 1 or _full_operands(path[0]) != reached:
        return []
    inner = [*reached, *(node.output for node in path[:-1])]
    is_private = all(x not in graph.results and {*graph.readers[x]} <= {*path} for x in inner)
    return path if is_private else []
