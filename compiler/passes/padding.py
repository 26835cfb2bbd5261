"""Lets a convolution do the padding that a node before it does, which then needs no copy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from operator import add

from ...ir.graph import Node, Tensor
from ..ops.convolution import correlate
from ..ops.movement import pad
from ..ops.quantized import byte_correlate
from .rewriting import repeat, scalar_value


def pad_in_window(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
    """TensorFlow can pad a window only one way, so its models often pad an image themselves."""
    inner = inputs[0].made_by(pad) if node.operator in (correlate, byte_correlate) else None
    if inner is None or inner.attributes["mode"] != "constant":
        return None
    (x,), before, after = inner.inputs, inner.attributes["before"], inner.attributes["after"]
    zero = scalar_value(inputs[2]) if node.operator is byte_correlate else 0
    is_spatial = not any((before[0], before[-1], after[0], after[-1]))
    if inner.attributes["value"] != zero or not is_spatial or 0 in x.shape:
        return None
    window = node.attributes["window"]
    window = replace(
        window,
        before=tuple(map(add, window.before, before[1:-1])),
        after=tuple(map(add, window.after, after[1:-1])),
    )
    padded: Tensor = repeat(node, [x, *inputs[1:]], window=window)
    return padded
