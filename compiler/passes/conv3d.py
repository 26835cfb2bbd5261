"""Turns a convolution of three or more axes into ones of two, which have the quick schedules."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce as fold

from ...ir.graph import Node, Tensor
from ...ir.limits import check_parts
from ...ir.problems import POINTWISE, Window
from ...ir.symbolic import estimate, product
from ..ops import elementwise as e
from ..ops.convolution import correlate
from ..ops.movement import concat, narrow, pad, replaced, reshape, squeeze, transpose
from ..ops.quantized import byte_correlate
from .rewriting import repeat, scalar_value

# Below this many channels a convolution has too little work for each result that it stores, and
# a copy of the input for each tap of the first axis is small beside that result.
_MIN_CHANNELS = 16


def convolve_by_planes(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
    if node.operator not in (correlate, byte_correlate) or node.output.rank <= 4:
        return None
    x, weight, *zero = inputs
    padding = scalar_value(zero[0]) if zero else 0
    if padding is None:
        return None

    def convolve(x: Tensor, weight: Tensor, window: Window) -> Tensor:
        if len(window.size) == 2:
            result: Tensor = repeat(node, [x, weight, *zero], window=window)
            return result
        shape = (x.shape[0], *window.output_shape(x.shape[1:-1]), weight.shape[0])
        first, rest = _axes(window, slice(1)), _axes(window, slice(1, None))
        if _is_pointwise(rest):
            filters = reshape(weight, shape=(*weight.shape[:2], 1, weight.shape[-1]))
            parts = zip(vars(first).values(), vars(POINTWISE).values(), strict=True)
            column = Window(*(ours + plain[:1] for ours, plain in parts))
            return reshape(convolve(_as_lines(x), filters, column), shape=shape)
        before, after = (replaced((0,) * x.rank, 1, n) for n in (*first.before, *first.after))
        padded = pad(x, before=before, after=after, mode="constant", value=padding)
        check_parts(math.prod(window.size[:-2]), "the number of planes in the window")
        starts = range(0, first.spans[0], first.dilations[0])
        slabs = [narrow(padded, 1, start, shape[1], first.strides[0]) for start in starts]
        planes = [squeeze(narrow(weight, 1, tap, 1), [1]) for tap in range(len(starts))]
        if node.attributes["groups"] == 1 and estimate(x.shape[-1]) < _MIN_CHANNELS:
            slabs, planes = [concat(*slabs, axis=x.rank - 1)], [concat(*planes, axis=x.rank - 2)]
        images = (reshape(slab, shape=(shape[0] * shape[1], *slab.shape[2:])) for slab in slabs)
        sums = (convolve(*pair, rest) for pair in zip(images, planes, strict=True))
        return reshape(fold(e.add, sums), shape=shape)

    return convolve(x, weight, node.attributes["window"])


def _as_lines(x: Tensor) -> Tensor:
    """Merge the later spatial axes. Channels that are first stay so, for a planar schedule."""
    samples, planes, *rest, channels = x.shape
    inner = x.made_by(transpose)
    if inner and inner.attributes["order"] == (0, *range(2, x.rank), 1):
        first = reshape(inner.inputs[0], shape=(samples, channels, planes, product(rest)))
        return transpose(first, order=(0, 2, 3, 1))
    return reshape(x, shape=(samples, planes, product(rest), channels))


def _axes(window: Window, chosen: slice) -> Window:
    return Window(*(values[chosen] for values in vars(window).values()))


def _is_pointwise(window: Window) -> bool:
    return {*window.size, *window.strides} == {1} and {*window.before, *window.after} == {0}
