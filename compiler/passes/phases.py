"""Gives the phase of a Fourier transform the values of `atan2` where a part is zero.

PyTorch exports `atan2(y, x)` as `atan(y / x)`, plus or minus pi if `x < 0`, by whether `y > 0`.
That is NaN at the origin, and -pi where `atan2` is pi. Exported models work only because ONNX
Runtime's transform leaves rounding errors in place of zeros: in the imaginary part of the first
and middle bins, and in most bins of a constant frame. Here such an error counts as zero, so that
the phase does not depend on the order of a sum.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...ir.graph import Graph, Node, Tensor
from ...ir.operator import Kind, number
from ..ops import elementwise as e
from ..ops.arithmetic import affine
from ..ops.fourier import spectrum
from ..ops.movement import take
from ..ops.reduction import reduce
from .rewriting import Rule, repeat, rewrite, scalar_value

# A sum's rounding error, in units in the last place of its frame's largest.
_ERROR = 2


def complete_phases(graph: Graph) -> Graph:
    if not any(node.operator is spectrum for node in graph.nodes):
        return graph
    graph = rewrite(graph)  # which merges the parts that an exporter took twice
    return rewrite(rewrite(graph, _as_atan2(graph)), _drop_mark)


def _drop_mark(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
    return inputs[0] if node.operator is spectrum else None


def _as_atan2(graph: Graph) -> Rule:
    ratios = set(filter(None, map(_ratio_of_parts, graph.nodes)))
    parts = {x for ratio in ratios for x in ratio.inputs}

    def rule(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
        if node in ratios and graph.used_once(node.output):
            y, x = map(_without_errors, inputs)
            zero = number(0, y.dtype)
            is_origin = e.logical_and(e.equal(y, zero), e.equal(x, zero))
            return e.where(is_origin, zero, e.quotient(y, x))
        is_comparison = node.operator in (e.less, e.less_equal, e.equal)
        if is_comparison and parts.intersection(node.inputs) and 0 in map(scalar_value, inputs):
            compared: Tensor = repeat(node, [_without_errors(x) for x in inputs])
            return compared
        if _chooses_half_plane(node) and (test := inputs[0].made_by(e.less)):
            return e.where(e.less_equal(*test.inputs), *inputs[1:])
        return None

    return rule


def _ratio_of_parts(node: Node) -> Node | None:
    """Return the division, if this is `atan(y / x)` with `y` from a transform."""
    ratio = node.inputs[0].made_by(e.quotient) if node.operator is e.atan else None
    return ratio if ratio and _path_from_transform(ratio.inputs[0]) else None


def _chooses_half_plane(node: Node) -> bool:
    """Say whether this is `where(0 < y, atan(y / x) + pi, ...)`."""
    if node.operator is not e.where:
        return False
    test, turned = node.inputs[0].made_by(e.less), node.inputs[1].made_by(e.add)
    if test is None or turned is None or scalar_value(test.inputs[0]) != 0:
        return False
    ratios = (_ratio_of_parts(x.node) for x in turned.inputs if x.node)
    return any(ratio and ratio.inputs[0] is test.inputs[1] for ratio in ratios)


def _path_from_transform(x: Tensor) -> list[Node]:
    """Return a transform's mark and the moves, casts and scales from it to `x`, or nothing."""
    path = []
    while (node := x.node) and node.inputs:
        path.append(node)
        if node.operator is spectrum:
            return path[::-1]
        keeps_zeros = node.operator in (take, e.cast, e.multiply, e.quotient)
        if not keeps_zeros and node.operator.kind is not Kind.VIEW:
            break
        x = node.inputs[0]
    return []


def _without_errors(x: Tensor) -> Tensor:
    path = _path_from_transform(x)
    if not path:
        return x
    sums = path[0].output
    sizes = e.absolute(sums)
    largest = reduce(sizes, axes=(sums.rank - 2, sums.rank - 1), reducer="max")
    error = affine(largest, _ERROR * float(np.finfo(sums.dtype).eps), 0)
    x = e.where(e.less(sizes, error), number(0, sums.dtype), sums)
    for node in path[1:]:
        x = repeat(node, [x, *node.inputs[1:]])
    return x
