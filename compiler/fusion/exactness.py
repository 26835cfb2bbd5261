"""Finds the results that must keep exact zeros and whole numbers, which Winograd turns to noise.

The need starts where a small error makes a large one, and goes back through whatever hands an
error on, also into and out of loops and branches. It ends at a layer with learned weights, whose
result is not exact by any algorithm.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from ...ir.graph import FLOATS, Graph, Node, Tensor
from ..ops import elementwise as e
from ..ops.control_flow import is_sync_point, loop
from ..ops.convolution import average_pool, max_pool
from .continuity import COMPARISONS, is_continuous

# For each tensor, those whose errors it takes on.
_Sources: TypeAlias = dict[Tensor, list[Tensor]]

_ROUNDINGS = (e.floor, e.ceil, e.round_to_even, e.fmod)
# These magnify noise around zero in the operand at this position. Every norm has one, so they
# matter only after a layer that counts, as where a partial convolution divides by its mask's sum.
_SINGULAR_AT_ZERO = {e.quotient: 1, e.float_power: 0, e.sqrt: 0, e.log: 0}


def exact_results(model: Graph) -> set[Tensor]:
    """Return the tensors, of the model and of its bodies, that must be free of such noise."""
    sources: _Sources = defaultdict(list)
    stepped: list[Tensor] = []
    singular: list[Tensor] = []
    for graph in _with_bodies(model):
        for node in graph.nodes:
            if is_sync_point(node):
                for tensor, source in _handed_over(node):
                    sources[tensor].append(source)
                continue
            for output in node.outputs:
                sources[output] += node.inputs
            if _has_steps(graph, node):
                stepped += node.inputs
            elif node.operator in _SINGULAR_AT_ZERO:
                singular.append(node.inputs[_SINGULAR_AT_ZERO[node.operator]])
    counts = {x for x in _upstream(singular, sources) if x.node and _counts(x.node)}
    return _upstream(stepped, sources) | counts


def _with_bodies(model: Graph) -> list[Graph]:
    graphs = [model]
    for graph in graphs:
        for node in filter(is_sync_point, graph.nodes):
            graphs += [body.graph for body in node.attributes.get("bodies", ())]
    return graphs


def _handed_over(node: Node) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each tensor that a sync point sets, with each that it may be set to."""
    graphs = [body.graph for body in node.attributes.get("bodies", ())]
    inputs = [x for graph in graphs for x in graph.inputs.values()]
    results = node.outputs[1:]
    yield from zip(inputs, node.inputs, strict=False)
    for graph in graphs:
        yield from zip(results, graph.outputs.values(), strict=False)
    if node.operator is loop:
        carried = inputs[: node.attributes["carried"]]
        yield from zip(carried, graphs[0].outputs.values(), strict=False)
        yield from zip(results, carried, strict=False)


def _has_steps(graph: Graph, node: Node) -> bool:
    """Say whether a node's result jumps as an operand that is a float changes."""
    if node.operator is e.is_nan or not any(x.dtype in FLOATS for x in node.inputs):
        return False
    if node.operator in COMPARISONS:
        return not is_continuous(graph, node)
    return node.operator in _ROUNDINGS or any(x.dtype not in FLOATS for x in node.outputs)


def _upstream(starts: list[Tensor], sources: _Sources) -> set[Tensor]:
    found: set[Tensor] = set()
    pending = list(starts)
    while pending:
        tensor = pending.pop()
        if tensor in found or tensor.dtype not in FLOATS:
            continue
        found.add(tensor)
        if not (node := tensor.node) or not _is_product(node) or _counts(node):
            pending += sources[tensor]
    return found


def _is_product(node: Node) -> bool:
    return node.operator.problem is not None and node.operator not in (max_pool, average_pool)


def _counts(node: Node) -> bool:
    """Say whether a layer's weights are whole numbers, or all of one size as in a box filter."""
    weights = [x.data for x in node.inputs[:2] if x.data is not None]
    if not _is_product(node) or not weights:
        return False
    # The first few tell learned weights, of which there may be millions.
    return _are_plain(weights[-1].flat[:64]) and _are_plain(weights[-1])


def _are_plain(weights: np.ndarray) -> bool:
    sizes = np.abs(weights[weights != 0])
    return bool(np.all(sizes == np.floor(sizes)) or np.all(sizes == sizes[0]))
