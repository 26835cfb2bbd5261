"""Concatenation in place: each part is computed straight into its region of the result."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ...ir.builder import translating
from ...ir.graph import Graph, Node, Tensor
from ...ir.operator import Kind
from ...ir.problems import Region
from ...ir.symbolic import Extent, estimate, product
from ..ops.guards import guard
from ..ops.movement import JOINED_IN_A_ROUND, concat, copy, replaced, reshape
from .groups import Group, fuse

# Below this many elements in a part, its own launch costs more than one kernel for them all.
_MIN_PART_SIZE = 1024
# Parts that interleave in shorter runs than this would each touch every cache line of the whole.
_MIN_RUN_LENGTH = 8
# With so many parts of this size, that still beats a search among them for each element.
_MANY_PARTS, _MIN_SEARCHED_PART = 16, 256


@dataclass(frozen=True)
class Placement:
    whole: Tensor
    region: Region


def fuse_in_place(
    graph: Graph, stored: set[Tensor]
) -> tuple[list[Group], Mapping[Tensor, Placement]]:
    """As `fuse`, and say which tensors are stored inside others."""
    groups = fuse(graph, stored)
    counts = _part_counts(graph)
    roots = (group.root for group in groups)
    in_place = [x for x in roots if x in counts and _is_worthwhile(x, counts[x])]
    if not in_place:
        return groups, {}
    placements: dict[Tensor, Placement] = {}
    copies: dict[Node, list[Node]] = {}
    for node in reversed(in_place):  # so that a whole has its own place before its parts
        axis, whole, copies[node] = node.attributes["axis"], node.output, []
        outer = placements.get(whole, Placement(whole, Region(whole.shape, (0,) * whole.rank)))
        start: Extent = outer.region.start[axis]
        for part in node.inputs:
            if part in placements or part in stored or not _can_be_strided(graph, part, node):
                with translating(node.source):
                    part = copy(part)
                assert part.node is not None
                copies[node].append(part.node)
            region = Region(outer.region.whole, replaced(outer.region.start, axis, start))
            placements[part] = Placement(outer.whole, region)
            start += part.shape[axis]
    parts = {part for node in in_place for part in (node.output, *node.inputs) if part.node}
    groups = []
    for group in fuse(graph, stored | parts):
        if group.root in copies:
            groups += [Group([node]) for node in copies[group.root]]
        else:
            groups.append(group)
    return groups, placements


def _part_counts(graph: Graph) -> dict[Node, int]:
    """A concatenation that was split into a tree counts all of its leaves."""
    counts: dict[Node, int] = {}
    for node in graph.nodes:
        if node.operator is concat:
            inner = (x.made_by(concat) for x in node.inputs)
            counts[node] = sum(
                counts[x] if x and len(x.inputs) == JOINED_IN_A_ROUND else 1 for x in inner
            )
    return counts


def _is_worthwhile(node: Node, parts: int) -> bool:
    runs = (estimate(product(part.shape[node.attributes["axis"] :])) for part in node.inputs)
    size = estimate(node.output.size) // parts
    if max(runs) < _MIN_RUN_LENGTH:
        return parts >= _MANY_PARTS and size >= _MIN_SEARCHED_PART
    return size >= _MIN_PART_SIZE


def _can_be_strided(graph: Graph, part: Tensor, concatenation: Node) -> bool:
    """Say whether all that writes and reads a tensor can follow any strides."""
    if part.node is None or len(part.node.outputs) > 1:
        return False
    if graph.blocks[part.node] != graph.blocks[concatenation]:  # the whole has no size yet
        return False
    needs_dense = any(
        node.operator.kind is Kind.OPAQUE or node.operator is guard
        for node in (part.node, *graph.readers[part])
    )
    return not needs_dense and all(node.operator is not reshape for node in graph.readers[part])
