"""Turns products of dequantised tensors into exact integer products."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...ir.graph import HALVES, Node, Tensor, constant
from ..ops import elementwise as e
from ..ops.convolution import correlate, max_pool
from ..ops.linear import dot
from ..ops.movement import reshape, strided_view, transpose
from ..ops.quantized import BYTES, dequantize, integer_convolve, integer_matmul, quantize
from .rewriting import repeat, scalar_value

# With more terms than this, a sum of products of two 9-bit numbers could overflow int32.
_MAX_K = 2**31 // 255**2


def delay_dequantization(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
    """Move and pool the integers, and drop a round trip that changes nothing."""
    inner = inputs[0].made_by(dequantize) if inputs else None
    if inner is None:
        return None
    stored, *parameters = inner.inputs
    scale = scalar_value(parameters[0])
    if node.operator is quantize:
        is_ordinary = scale and 2**-60 < scale < 2**60 and inputs[0].dtype not in HALVES
        same = all(map(_same_number, parameters, inputs[1:])) and stored.dtype == node.output.dtype
        return stored if is_ordinary and same and stored.shape == node.output.shape else None
    if stored.shape != inputs[0].shape:
        return None
    if all(parameter.size == 1 for parameter in parameters):
        is_monotonic = node.operator is max_pool and scale and scale > 0
        if is_monotonic or node.operator in (reshape, transpose, strided_view):
            scalars = [reshape(parameter, shape=()) for parameter in parameters]
            return dequantize(repeat(node, [stored]), *scalars)
        return None
    aligned = [reshape(p, shape=(1,) * (stored.rank - p.rank) + p.shape) for p in parameters]
    if node.operator is transpose:
        return dequantize(*(repeat(node, [x]) for x in (stored, *aligned)))
    keeps_first = node.operator is reshape and node.output.shape[:1] == stored.shape[:1]
    if keeps_first and all(p.size == p.shape[0] for p in aligned):
        rest = (1,) * (node.output.rank - 1)
        along = [reshape(p, shape=(p.shape[0], *rest)) for p in aligned]
        return dequantize(repeat(node, [stored]), *along)
    return None


def multiply_integers(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
    if node.operator not in (dot, correlate):
        return None
    left, right = (x.made_by(dequantize) for x in inputs)
    if left is None or right is None:
        return None
    (x, x_scale, x_zero), (weight, scales, zeros) = left.inputs, right.inputs
    if (
        x.dtype not in BYTES
        or weight.dtype not in BYTES
        or (x.shape, weight.shape) != tuple(operand.shape for operand in inputs)
    ):
        return None
    if weight.data is None or scales.data is None or zeros.data is None:
        return None
    axis = weight.rank - 1 if node.operator is dot else 0
    channels = weight.data.shape[axis]
    by_channel = (channels, *(1,) * (weight.rank - 1 - axis))
    is_separable = x_scale.size == x_zero.size == 1 and all(
        p.size == 1 or (p.size == channels and p.shape[-len(by_channel) :] == by_channel)
        for p in (scales, zeros)
    )
    depth = weight.data.shape[-2] if node.operator is dot else np.prod(weight.data.shape[1:])
    if not is_separable or depth > _MAX_K:
        return None
    if node.operator is dot:
        sums = integer_matmul(x, x_zero, weight, zeros)
    else:
        sums = integer_convolve(x, x_zero, weight, zeros, **node.attributes)
    factors = e.multiply(reshape(x_scale, shape=()), constant(scales.data.reshape(-1)))
    return e.multiply(e.cast(sums, dtype=node.output.dtype), factors)


def _same_number(a: Tensor, b: Tensor) -> bool:
    return scalar_value(a) is not None and scalar_value(a) == scalar_value(b)
