"""Joins a convolution or a pool with the change of layout after it, so that it may write planes."""

from __future__ import annotations

from collections.abc import Collection

from ...ir.graph import Graph, Tensor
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
        operators = {node.operator for node in group.nodes}
        if transpose not in operators or not operators <= {reshape, transpose}:
            continue
        between = group.nodes[0].inputs[0]
        first = producers.get(between)
        if not first or not first.anchor or first in fused or between in stored:
            continue
        is_alone = all(graph.used_once(x) for node in group.nodes for x in node.inputs)
        is_in_block = graph.blocks.get(first.root) == graph.blocks.get(group.root)
        if (
            is_alone
            and is_in_block
            and first.anchor.operator in (correlate, max_pool, average_pool)
        ):
            views = first.epilogue_views + group.nodes
            fused[first], fused[group] = (
                None,
                Group(first.nodes + group.nodes, first.anchor, views, first),
            )
    return [found for group in groups if (found := fused.get(group, group))]
