"""Bounds the dynamic sizes of all tensors, even of those that fusion never stores."""

from __future__ import annotations

from dataclasses import replace

from ...ir.checks import Check, shape_text
from ...ir.graph import Graph
from ...ir.limits import MAX_ELEMENTS
from ...ir.symbolic import Expr, Extent


def with_size_checks(graph: Graph) -> Graph:
    """A kernel counts through such a tensor in int64, so a size that wraps would cut it short."""
    checks: dict[Extent, Check] = {}
    for node in graph.nodes:
        for x in node.outputs:
            if isinstance(size := x.size, Expr) and size not in checks:
                found = (f"{node.source}: a tensor has the shape ", *shape_text(x.shape))
                message = (*found, f"; it may hold at most {MAX_ELEMENTS:,} elements")
                checks[size] = Check(size, "<=", MAX_ELEMENTS, message)
    return replace(graph, checks=(*graph.checks, *checks.values())) if checks else graph
