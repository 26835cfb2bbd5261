"""Operators on int16 data, where LiteRT's roundings are too coarse for float32 to stand in.

It keeps 15 bits of a convolution's scale, which moves results by a step, and later layers add up
those steps.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ....ir.graph import Tensor, constant
from ....ir.operator import number
from ...ops import elementwise as e
from ...ops.bitwise import shift
from ...ops.fixed_point import rescale, rescale_coarsely
from ...ops.qlinear import Product, QuantizedTensor
from .model import Entry
from .values import Value, from_steps


def is_symmetric(*tensors: Value | Entry) -> bool:
    """Say whether all are int16, with one scale and a zero point of 0."""
    return all(
        x.dtype == "int16" and x.quant and not x.quant.per_channel and not x.quant.zero.any()
        for x in tensors
    )


def bytes_of(x: Value) -> list[QuantizedTensor]:
    """Return the high and the low byte of each element, both with the scale of `x`."""
    high = e.cast(shift(x.tensor, number(8, "int16"), left=False), dtype="int8")
    parts = high, e.cast(x.tensor, dtype="uint8")
    return [QuantizedTensor(part, constant(_scale(x)), number(0, part.dtype)) for part in parts]


def product(parts: Sequence[Product], bias: Tensor | None, output: Entry, activation: int) -> Value:
    """Put together the 8-bit products of the high and the low bytes."""
    high, low = (e.cast(part.accumulate().stored, dtype="int64") for part in parts)
    total = e.add(e.multiply(high, number(256, "int64")), low)
    if bias:
        total = e.add(total, e.cast(bias, dtype="int64"))
    data_scale, scales = parts[0].x.scale.data, parts[0].weight.scale.data
    assert data_scale is not None and scales is not None
    factors = scales.reshape(-1).astype(np.float64) * data_scale / _scale(output)
    if parts[0].axis:  # a matmul, which has the whole scale
        exact = e.multiply(e.cast(total, dtype="float64"), constant(factors))
        return from_steps(e.round_to_even(exact), output, activation)
    # A convolution's accumulators are as wide as its bias.
    scaled = rescale if bias and bias.dtype == "int32" else rescale_coarsely
    return from_steps(scaled(total, factors), output, activation)


def leaky_relu(x: Value, slope: float, output: Entry) -> Value:
    steps = e.cast(x.tensor, dtype="int64")
    with np.errstate(over="ignore"):  # `rescale` refuses what overflows
        factors = [_scale(x) * np.float32(factor) / _scale(output) for factor in (slope, 1)]
    sides = (rescale(steps, factor) for factor in factors)
    return from_steps(e.where(e.less(steps, number(0, "int64")), *sides), output)


def _scale(x: Value | Entry) -> np.float32:
    assert x.quant is not None
    return np.float32(x.quant.scale)
