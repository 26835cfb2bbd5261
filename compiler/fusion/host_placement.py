"""Finds the groups that a GPU's library does better to run on the host."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.graph import FLOATS, Graph, ancestors
from ...ir.symbolic import estimate
from ..ops.guards import guard
from .groups import Group

# A CPU goes through this many integers in the 2 us that each kernel costs a GPU at the least.
_MAX_ELEMENTS = 16384


def checks_of_inputs(graph: Graph, groups: Sequence[Group]) -> list[Group]:
    """Return, in order, the small groups that guard integers which come straight from the inputs.

    Checking token ids takes several tiny kernels. They need nothing of the others, so can go first.
    """
    guarded = set(ancestors(group.root.output for group in groups if group.root.operator is guard))
    on_host, found = set(graph.inputs.values()), []
    for group in groups:
        made = {output for node in group.nodes for output in node.outputs}
        read = {x for node in group.nodes for x in node.inputs if x.data is None} - made
        is_small = all(
            x.dtype not in FLOATS and estimate(x.size) <= _MAX_ELEMENTS for x in (*read, *made)
        )
        is_first = graph.blocks.get(group.root) == 0
        if group.root in guarded and is_small and is_first and read <= on_host:
            on_host.update(group.root.outputs)
            found.append(group)
    return found
