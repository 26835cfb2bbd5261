"""Sync points: nodes at which a run gives values to extents, branches or loops.

Each ends a basic block. Its first result is an empty token, by which `Graph.sync_points` lists it.
`defines` are the symbols that it gives values to, with those of the sync points inside it. The
runtime does their work, so they have no rule. `frontends/common` makes them.
"""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import TypeAlias

from ...ir.graph import Graph, Node, Tensor
from ...ir.operator import Kind, operator
from ...ir.symbolic import Expr, Extent, Shape

# Symbols, each with its new value. All the values are taken before any symbol changes.
Assignments: TypeAlias = tuple[tuple[Expr, Extent], ...]
Types: TypeAlias = tuple[tuple[str, Shape], ...]


class Body:
    """A graph that a sync point may run, and the assignments that follow it.

    The inputs of a sync point's bodies, one after another, are the sync point's operands.
    """

    def __init__(self, graph: Graph, assignments: Assignments) -> None:
        self.graph, self.assignments = graph, assignments

    def __repr__(self) -> str:
        text = textwrap.indent(f"{self.graph}\nassign {self.assignments}", "    ")
        return f"{{\n{text}\n}}"


def _results(types: Sequence[tuple[str, Shape]] = ()) -> tuple[Tensor, ...]:
    return tuple(Tensor(dtype, shape) for dtype, shape in [("bool", (0,)), *types])


@operator(Kind.OPAQUE)
def read_extents(x: Tensor, *, defines: tuple[Expr, ...]) -> tuple[Tensor, ...]:
    """Give each symbol the value of an element of `x`, which is int64."""
    return _results()


@operator(Kind.OPAQUE)
def set_extents(*, values: Shape, defines: tuple[Expr, ...]) -> tuple[Tensor, ...]:
    return _results()


@operator(Kind.OPAQUE)
def branch(
    *captured: Tensor,
    condition: Extent,
    bodies: tuple[Body, ...],
    types: Types,
    defines: tuple[Expr, ...],
) -> tuple[Tensor, ...]:
    """Return the outputs of the first body if `condition` is above 0, and else of the second."""
    return _results(types)


@operator(Kind.OPAQUE)
def loop(
    *operands: Tensor,
    start: Assignments,
    condition: Extent,
    index: Expr,
    count: Expr,
    carried: int,
    bodies: tuple[Body, ...],
    types: Types,
    defines: tuple[Expr, ...],
) -> tuple[Tensor, ...]:
    """After `start`, run the one body for as long as `condition` is above 0.

    Its first `carried` outputs are its first inputs in the next iteration; the rest are stacked.
    `count` is the number of iterations that have ended, and inside the body so is `index`.
    """
    return _results(types)


def is_sync_point(node: Node) -> bool:
    return node.operator in (read_extents, set_extents, branch, loop)


def changing_extents(graph: Graph) -> list[Expr]:
    """Return the symbols that may take several values in one run."""
    found: list[Expr] = []
    for node in filter(None, (token.node for token in graph.sync_points)):
        if node.operator is loop:
            found += node.attributes["defines"]
        elif node.operator is branch:
            found += [x for body in node.attributes["bodies"] for x in changing_extents(body.graph)]
    return found
