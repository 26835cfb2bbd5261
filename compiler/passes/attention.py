"""Recognises `softmax(scores) @ value`, where the scores come from `query @ key` one by one."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...ir.builder import translating
from ...ir.graph import Graph, Node, Tensor
from ...ir.operator import Kind
from ..ops import elementwise as e
from ..ops.guards import guard
from ..ops.linear import ScoreStep, attention, dot
from ..ops.reduction import softmax
from .rewriting import Rule, scalar_value

# Enough for a scale, a soft cap, a position bias and two masks.
_MAX_STEPS = 8


def recognize_attention(graph: Graph) -> Rule:
    def rule(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
        if node.operator is not dot or node.output.dtype != "float32":
            return None
        weights, value = _without_nan_guard(inputs[0]), inputs[1]
        normalized = weights.made_by(softmax)
        if normalized is None or normalized.attributes["axis"] != weights.rank - 1:
            return None
        path = _path_from_product(normalized.inputs[0], _MAX_STEPS)
        if path is None or not graph.used_once(node.inputs[0]):
            return None
        product, *steps = (step for step, _ in path)
        # PyTorch's exporter scales the query and the key instead of their product.
        (query, first), (key, second) = map(_unscaled, product.inputs)
        scale, positions = first * second, [position for _, position in path[1:]]
        if steps and (found := _unscaled(steps[0].output))[0] is product.output:
            scale, steps, positions = scale * found[1], steps[1:], positions[1:]
        pairs = list(zip(steps, positions, strict=True))
        absorbed = [*(step for step, _ in path), normalized, node]
        sources = ", ".join(dict.fromkeys(part.source for part in absorbed))
        with translating(sources):
            return attention(
                *(query, key, value),
                *(x for step, at in pairs for i, x in enumerate(step.inputs) if i != at),
                scale=scale,
                steps=tuple(ScoreStep(step.operator, at, len(step.inputs)) for step, at in pairs),
                zero_nans=weights is not inputs[0],
            )

    return rule


def could_be_scores(x: Tensor) -> bool:
    """Say so of a tensor as it is imported, when a float16 product is still behind a cast."""
    return _path_from_product(x, _MAX_STEPS, through_casts=True) is not None


def _without_nan_guard(x: Tensor) -> Tensor:
    """Look through `where(is_nan(w), 0, w)`, which PyTorch adds for rows that are all masked."""
    if node := x.made_by(e.where):
        condition, filler, weights = node.inputs
        test = condition.made_by(e.is_nan)
        if test and test.inputs[0] is weights and scalar_value(filler) == 0:
            return weights if weights.shape == x.shape else x
    return x


def _path_from_product(
    scores: Tensor, most: int, through_casts: bool = False
) -> list[tuple[Node, int]] | None:
    """Return a matmul and the element-wise nodes after it, each with the input that leads on."""
    node = scores.node
    if node is None or node.operator is dot:
        return [(node, 0)] if node else None
    if through_casts and most and node.operator in (e.cast, e.explicit_cast):
        return _path_from_product(node.inputs[0], most - 1, through_casts)
    is_plain = node.operator.kind is Kind.ELEMENTWISE and node.operator is not guard
    for position, x in enumerate(node.inputs) if most and is_plain and not node.attributes else ():
        is_scores = (x.dtype, x.shape) == (scores.dtype, scores.shape) and node.inputs.count(x) == 1
        if is_scores and (path := _path_from_product(x, most - 1, through_casts)):
            return [*path, (node, position)]
    return None


def _unscaled(x: Tensor) -> tuple[Tensor, float]:
    """Split off a multiplication or a division by an ordinary number."""
    if node := x.made_by(e.multiply) or x.made_by(e.quotient):
        orders = [node.inputs, node.inputs[::-1]] if node.operator is e.multiply else [node.inputs]
        for inner, factor in orders:
            number = scalar_value(factor)
            is_ordinary = number and math.isfinite(number) and 2**-30 < abs(number) < 2**30
            if is_ordinary and inner.shape == x.shape:
                return inner, number if node.operator is e.multiply else 1 / number
    return x, 1.0
