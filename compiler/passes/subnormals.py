"""Makes zeros of the vanishing weights that weight decay leaves in a model's dead channels.

Intel's processors take about a hundred times as long over a subnormal operand or product.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np

from ...ir.graph import Graph, Node, Tensor, constant
from ..fusion.exactness import exact_results
from ..ops.convolution import correlate
from ..ops.elementwise import add
from ..ops.linear import dot
from .rewriting import repeat, rewrite

# Of the largest in its tensor. Rounding a sum with that one loses 2**76 times as much.
_NEGLIGIBLE = 2.0**-100
# Smaller weights cost little time, and may be a table in which each number is meant.
_MIN_WEIGHTS = 1024
# It takes many such weights to slow a layer, so a sample finds them. A prime meets every column.
_SAMPLE_STRIDE = 61


def flush_subnormal_weights(graph: Graph) -> Graph:
    exact = cache(lambda: exact_results(graph))

    def rule(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
        is_bias = node.operator is add and _is_layer(node.inputs[0].node)
        data = inputs[1].data if is_bias or _is_layer(node) else None
        if data is None or data.dtype != np.float32 or not data.size:
            return None
        sample = np.abs(data.flat[:: 1 if is_bias else _SAMPLE_STRIDE])
        if not ((sample > 0) & (sample < _NEGLIGIBLE * sample.max())).any():
            return None
        sizes = np.abs(data)
        if not np.isfinite(sizes.max()) or (node.inputs[0] if is_bias else node.output) in exact():
            return None
        flushed = np.where(sizes < _NEGLIGIBLE * sizes.max(), np.float32(0), data)
        result: Tensor = repeat(node, (inputs[0], constant(flushed)))
        return result

    return rewrite(graph, rule)


def _is_layer(node: Node | None) -> bool:
    if node is None or node.operator not in (dot, correlate):
        return False
    weight = node.inputs[1].data
    return weight is not None and weight.size >= _MIN_WEIGHTS
