"""Operator fusion: divides a graph into groups, whose intermediate tensors are never stored.

A group grows backwards from the tensor that it stores. A node is fused when nothing else reads its
result and no work is recomputed. A view is fused into every group that reads it, and so is the
subtraction of a mean where a norm takes several kernels.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from enum import IntEnum

from ...ir.graph import Graph, Node, Tensor
from ...ir.operator import Kind
from ...runtime.text import inert
from ..ops.caches import append_to_cache, decoder_attention
from ..ops.elementwise import subtract
from ..ops.gathering import take_along
from ..ops.guards import guard
from ..ops.movement import broadcast_to, concat, reshape, take, transpose
from ..ops.resizing import resample

# These keep a kernel quick to build. Only a wide concatenation meets the second,
# which also leaves room for the extents among the 128 arguments that OpenCL promises a kernel.
_MAX_NODES = 48
_MAX_OPERANDS = 120
# Each reshape on the way to the stored tensor may double the size of an index.
_MAX_RESHAPES = 4
# The operands that these anchors copy before they use them, so that a rotary embedding can fuse.
_READ_ONCE: dict[object, tuple[int, ...]] = {append_to_cache: (0, 1), decoder_attention: (0,)}


class _Access(IntEnum):
    """How a group reads a tensor. Each allows less to be fused than the one before."""

    ALIGNED = 0  # along the same axes as the stored tensor, so rows stay rows
    PLACED = 1  # each element ends up in one place of the stored tensor
    ONCE = 2  # each element at most once, in any order
    REPEATED = 3  # elements many times, so only a view is free
    OPERAND = 4  # by an anchor, which wants plain strides
    RESHAPED_OPERAND = 5  # so a transpose below would make the strides irregular
    STORED = 6


@dataclass(eq=False)
class Group:
    """`nodes` are in order, and the last one's outputs are stored."""

    nodes: list[Node]
    anchor: Node | None = None
    # The reshapes and transposes between the anchor and the stored tensor, in order.
    epilogue_views: list[Node] = field(default_factory=list)
    untransposed: Group | None = None  # what it was before it took in a change of layout

    @property
    def root(self) -> Node:
        return self.nodes[-1]

    def __str__(self) -> str:
        lines = [f"  {node.operator} -> {node.outputs[0]}  # {node.source}" for node in self.nodes]
        heading = f"group with anchor {self.anchor and self.anchor.operator}"
        return "\n".join(map(inert, [heading, *lines]))


@dataclass(frozen=True)
class _Use:
    access: _Access
    index_maps: tuple[Node, ...] = ()  # the nodes that reindex it on its way to the stored tensor
    is_full: bool = True  # whether it has as many elements as the stored tensor


def fuse(graph: Graph, stored: set[Tensor]) -> list[Group]:
    """Return groups in an order in which they can run. Each of `stored` ends a group."""
    uses: dict[Tensor, dict[Group, _Use]] = defaultdict(dict)
    groups: list[Group] = []
    reducing: set[Group] = set()
    epilogues, stored = _epilogues(graph), {*stored, *graph.assertions, *graph.sync_points}
    for node in reversed(graph.nodes):
        is_stored = not stored.isdisjoint(node.outputs)
        readers = {g: use for output in node.outputs for g, use in uses[output].items()}
        if not readers and not is_stored:
            continue
        # Beside an anchor's arithmetic, the loads of an epilogue cost nothing.
        is_epilogue = node in epilogues and not reducing.isdisjoint(readers)
        if is_stored or is_epilogue or not _can_fuse(graph, node, readers, reducing):
            groups.append(Group([]))
            readers = {groups[-1]: _Use(_Access.ALIGNED)}
        for group, use in readers.items():
            group.nodes.insert(0, node)
            if node.operator.kind is Kind.REDUCTION:
                reducing.add(group)
            if node.operator.kind is Kind.ANCHOR:
                group.anchor, group.epilogue_views = node, list(use.index_maps)
            for position, tensor in enumerate(node.inputs):
                new = _use_of_input(node, position, use)
                uses[tensor][group] = _merged(uses[tensor].get(group, new), new)
    return groups[::-1]


def _epilogues(graph: Graph) -> set[Node]:
    """Return the element-wise nodes at the end of an unshared chain from an anchor."""
    found: set[Node] = set()
    for node in graph.nodes:
        if node.operator.kind is Kind.ELEMENTWISE or node.operator is reshape:
            for x in node.inputs:
                follows = x.node in found or (x.node and x.node.operator.kind is Kind.ANCHOR)
                if follows and graph.used_once(x) and x.size == node.output.size:
                    found.add(node)
    return {node for node in found if node.operator is not reshape}


def _can_fuse(graph: Graph, node: Node, readers: dict[Group, _Use], reducing: set[Group]) -> bool:
    kind = node.operator.kind
    if len(node.outputs) > 1 or kind is Kind.OPAQUE or node.operator is guard:
        return False
    if any(len(group.nodes) >= _MAX_NODES for group in readers):
        return False
    if node.operator is concat and any(
        sum(len(x.inputs) for x in (node, *group.nodes)) > _MAX_OPERANDS for group in readers
    ):
        return False
    if node.operator is reshape and any(
        sum(x.operator is reshape for x in use.index_maps) >= _MAX_RESHAPES
        for use in readers.values()
    ):
        return False
    worst = max(use.access for use in readers.values())
    if kind is Kind.VIEW:
        is_transpose = node.operator is transpose
        return worst < (_Access.RESHAPED_OPERAND if is_transpose else _Access.STORED)
    if len(readers) > 1:
        is_for_variance = len(readers) == 2 and not reducing.isdisjoint(readers)
        return is_for_variance and worst <= _Access.ONCE and _centres(graph, node)
    ((group, use),) = readers.items()
    if kind is Kind.ANCHOR:
        is_free = group.anchor is None and group not in reducing
        return is_free and use.access <= _Access.PLACED and use.is_full
    if kind is Kind.REDUCTION:
        return use.access is _Access.ALIGNED and group.anchor is None
    if node.operator is resample and any(map(_permutes_last_axis, group.nodes)):
        return False  # each of its several loads would become a gather
    return use.access <= _Access.ONCE


def _centres(graph: Graph, node: Node) -> bool:
    """Say whether it takes columns' means off a stored tensor, which is quicker to do twice."""
    if node.operator is not subtract:
        return False
    x, mean = node.inputs
    is_by_column = mean.shape != x.shape and mean.shape[-1:] == x.shape[-1:]
    return is_by_column and x.shape == node.output.shape and not graph.used_once(x)


def _permutes_last_axis(node: Node) -> bool:
    return node.operator is transpose and node.attributes["order"][-1] != node.output.rank - 1


def _use_of_input(node: Node, position: int, use: _Use) -> _Use:
    operator, x = node.operator, node.inputs[position]
    if operator.kind is Kind.OPAQUE or (operator is guard and position > 0):
        return _Use(_Access.STORED)
    if position in _READ_ONCE.get(operator, ()):
        return _Use(_Access.ONCE)
    if operator.kind is Kind.ANCHOR:
        return _Use(_Access.OPERAND)
    if use.access >= _Access.OPERAND:
        return _Use(_Access.RESHAPED_OPERAND if operator is reshape else use.access)
    if operator.kind is Kind.REDUCTION:
        return _Use(use.access, is_full=False)
    if operator.kind is Kind.ELEMENTWISE or operator is broadcast_to:
        if x.size == node.output.size:
            return use if x.rank == node.output.rank else _through_view(node, use)
        # What is the same all along the innermost loop is computed outside it.
        is_hoisted = x.rank == 0 or x.shape[-1] == 1
        return _Use(use.access if is_hoisted else _Access.REPEATED, is_full=False)
    if operator is reshape:
        return _through_view(node, use)
    if operator is transpose and not _permutes_last_axis(node):
        return _through_view(node, use)
    is_lookup = operator in (take, resample) or (operator is take_along and position == 0)
    is_repeated = operator.kind is Kind.INDEX and (is_lookup or len(node.inputs) == 1)
    access = _Access.REPEATED if is_repeated or node.inputs.count(x) > 1 else _Access.ONCE
    return _Use(max(use.access, access), (node, *use.index_maps))


def _through_view(node: Node, use: _Use) -> _Use:
    return _Use(max(use.access, _Access.PLACED), (node, *use.index_maps), use.is_full)


def _merged(a: _Use, b: _Use) -> _Use:
    access = max(a.access, b.access)
    if a.index_maps != b.index_maps:
        # It would be computed once for each path, and layers of that double the kernel each time.
        access = max(access, _Access.REPEATED)
    return _Use(access, a.index_maps, a.is_full and b.is_full)
