"""Recognises `softmax(scale * query @ key + bias) @ value`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..graph import Graph, Node, Tensor
from ..ops import elementwise as e
from ..ops.linear import attention, dot
from ..ops.reduction import softmax
from .rewriting import Rule, scalar_value


def recognize_attention(graph: Graph) -> Rule:
    def rule(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
        if node.operator is not dot or node.output.dtype != "float32":
            return None
        weights, value = inputs
        normalized = weights.made_by(softmax)
        if normalized is None or normalized.attributes["axis"] != weights.rank - 1:
            return None
        if not graph.used_once(node.inputs[0]):
            return None
        (scores,) = normalized.inputs
        splits: list[tuple[Tensor, ...]] = [(scores,)]
        if biased := scores.made_by(e.add):
            splits += [biased.inputs, biased.inputs[::-1]]
        for scaled, *bias in splits:
            products, scale = _unscaled(scaled)
            if (product := products.made_by(dot)) and products.shape == weights.shape:
                # PyTorch's exporter scales the query and the key instead.
                (query, first), (key, second) = map(_unscaled, product.inputs)
                scale *= first * second
                return attention(query, key, value, *bias, scale=scale)
        return None

    return rule


def _unscaled(x: Tensor) -> tuple[Tensor, float]:
    """Split off a multiplication or a division by an ordinary number."""
    if node := x.made_by(e.multiply) or x.made_by(e.quotient):
        orders = [node.inputs, node.inputs[::-1]] if node.operator is e.multiply else [node.inputs]
        for inner, factor in orders:
            number = scalar_value(factor)
            if (
                number
                and math.isfinite(number)
                and 2**-30 < abs(number) < 2**30
                and inner.shape == x.shape
            ):
                return inner, number if node.operator is e.multiply else 1 / number
    return x, 1.0
