"""Gives a convolution back the narrow filters that folding made float32, where nothing is lost."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np

from ...ir.graph import Graph, Node, Tensor, constant
from ..ops import elementwise as e
from ..ops.convolution import correlate
from ..ops.narrow import Array
from .rewriting import repeat, rewrite

# Smaller filters add little to a library, and schedules keep them as float32.
_MIN_ELEMENTS = 1 << 15
_LARGEST_CODE = 127
# A code times its scale may be a few roundings from the weight.
_TOLERANCE = 2.0**-21


def narrow_filters(graph: Graph) -> Graph:
    narrowed = cache(_narrowed)

    def rule(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
        if node.operator is not correlate or not (found := narrowed(inputs[1])):
            return None
        filters, scales = found
        result: Tensor = repeat(node, [inputs[0], filters])
        return e.multiply(result, scales) if scales else result

    has_any = any(x.operator is correlate and narrowed(x.inputs[1]) for x in graph.nodes)
    return rewrite(graph, rule) if has_any else graph


def _narrowed(x: Tensor) -> tuple[Tensor, Tensor | None] | None:
    """Return float16 filters, or symmetric int8 ones with the scales of their results."""
    weight = x.data
    if weight is None or weight.dtype != np.float32 or weight.ndim != 4:
        return None
    if weight.size < _MIN_ELEMENTS or weight.shape[-1] == 1:
        return None
    # The first filter settles it for nearly all that are really float32.
    with np.errstate(all="ignore"):
        for axes in (1, 2, 3), (0, 1, 2, 3):
            largest = np.maximum(weight.max(axes, keepdims=True), -weight.min(axes, keepdims=True))
            scales = np.where(largest == 0, np.float32(1), largest / np.float32(_LARGEST_CODE))
            is_likely = _as_codes(weight[:1], scales[:1]) is not None
            if is_likely and (codes := _as_codes(weight, scales)) is not None:
                return constant(codes), constant(scales.ravel())
        if _as_halves(weight[:1]) is not None and (halves := _as_halves(weight)) is not None:
            return constant(halves), None
    return None


def _as_halves(weight: Array) -> Array | None:
    halves = weight.astype(np.float16)
    return halves if np.array_equal(halves, weight) else None


def _as_codes(weight: Array, scales: Array) -> Array | None:
    codes = np.rint(weight / scales)
    is_exact = np.abs(codes * scales - weight) <= _TOLERANCE * np.abs(weight)
    return codes.astype(np.int8) if is_exact.all() else None
