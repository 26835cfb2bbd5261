"""Fuses a depthwise convolution with the pointwise ones around it, to be computed row by row."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from ...ir.graph import Graph, Tensor
from ...ir.problems import POINTWISE
from ...ir.symbolic import estimate
from ..ops.convolution import correlate
from .groups import Group


def chain_convolutions(
    graph: Graph, groups: list[Group], stored: Collection[Tensor], cache_bytes: int
) -> list[Group]:
    """Fuse where the feature map between two would overflow the cache, but rows and weights fit."""
    producers = {group.root.outputs[0]: group for group in groups}
    fused: dict[Group, Group | None] = {}
    for group in groups:
        if not (_is_depthwise(group) or _is_pointwise(group)):
            continue
        assert group.anchor is not None
        between = group.anchor.inputs[0]
        first = producers.get(between)
        if not first or first.epilogue_views or between in stored or not graph.used_once(between):
            continue
        follows = _is_depthwise(first) if _is_pointwise(group) else _is_pointwise(first)
        earlier = fused.get(first) or first
        # A pointwise convolution belongs to one depthwise only.
        if not follows or (_is_depthwise(group) and earlier is not first):
            continue
        whole = replace(group, nodes=list(dict.fromkeys(earlier.nodes + group.nodes)))
        if _bytes(between) > cache_bytes // 2 and _working_bytes(whole) <= cache_bytes // 2:
            fused[first], fused[group] = None, whole
    return [found for group in groups if (found := fused.get(group, group))]


def _is_convolution(group: Group) -> bool:
    node = group.anchor
    if node is None or node.operator is not correlate or node.inputs[1].data is None:
        return False
    x, result = node.inputs[0], node.output
    is_static = all(isinstance(n, int) and n > 0 for n in (*x.shape[1:], *result.shape[1:]))
    return x.rank == 4 and x.dtype == "float32" and is_static


def _is_pointwise(group: Group) -> bool:
    attributes = group.anchor.attributes if group.anchor else {}
    return _is_convolution(group) and attributes == {"window": POINTWISE, "groups": 1}


def _is_depthwise(group: Group) -> bool:
    if not _is_convolution(group) or _is_pointwise(group):
        return False
    assert group.anchor is not None
    filters, *_, inputs = group.anchor.inputs[1].shape
    return inputs == 1 and group.anchor.attributes["groups"] == filters


def _bytes(tensor: Tensor) -> int:
    return estimate(tensor.size) * 4


def _working_bytes(group: Group) -> int:
    """The weights, and the rows under each window."""
    total = 0
    for node in group.nodes:
        if node.operator is correlate:
            *_, width, channels = node.inputs[0].shape
            span = node.attributes["window"].spans[0]
            total += _bytes(node.inputs[1]) + estimate(width * channels) * span * 4
    return total
