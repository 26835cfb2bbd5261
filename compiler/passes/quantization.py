"""Turns a matmul or convolution of dequantised tensors into an exact integer one."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ...ir.graph import HALVES, Node, Tensor
from ..ops import qlinear
from ..ops.convolution import correlate, max_pool
from ..ops.linear import dot
from ..ops.movement import reshape, strided_view, transpose
from ..ops.qlinear import Product, QuantizedTensor
from ..ops.quantized import BYTES, dequantize, quantize
from .rewriting import repeat, scalar_value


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
    if not is_separable:
        return None
    multiply: qlinear.Multiply = qlinear.matmul
    if node.operator is correlate:
        multiply = partial(qlinear.convolve, node.attributes["window"], node.attributes["groups"])
    scales = reshape(scales, shape=(scales.size, *by_channel[1:]))
    activations = QuantizedTensor(x, reshape(x_scale, shape=()), x_zero)
    product = Product(multiply, activations, QuantizedTensor(weight, scales, zeros), axis)
    return product.accumulate().real() if product.fits() else None


def _same_number(a: Tensor, b: Tensor) -> bool:
    return scalar_value(a) is not None and scalar_value(a) == scalar_value(b)
