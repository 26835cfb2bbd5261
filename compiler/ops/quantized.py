"""Affine quantisation, and exact int32 matmul and convolution of 8-bit tensors."""

from __future__ import annotations

import numpy as np

from ...ir import scalar
from ...ir.graph import FLOATS, INTEGERS, Tensor, constant
from ...ir.operator import Kind, common_dtype, number, operator, require_dtype
from ...ir.problems import NARROW_WEIGHT, Convolution, Matmul, Window
from ...ir.te import Scalar
from .convolution import convolve, correlate, in_two_dimensions
from .elementwise import add, cast, multiply, pointwise, subtract
from .linear import dot
from .movement import reshape
from .reduction import reduce

BYTES = ("int8", "uint8")


@operator(Kind.ELEMENTWISE)
def quantize(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """Round `x / scale` to even, add `zero` and saturate to its dtype. NaN becomes the lowest."""
    require_dtype(x, FLOATS)
    require_dtype(zero, (*BYTES, "int16", "uint16"), "the zero point")
    wide = "float64" if common_dtype(x, scale) == "float64" else "float32"
    limits = np.iinfo(zero.dtype)

    def rule(value: Scalar, step: Scalar, offset: Scalar) -> Scalar:
        steps = scalar.cast(scalar.divide(value, step), wide)
        level = scalar.add(scalar.function("nearbyint", steps), scalar.cast(offset, wide))
        level = scalar.select(scalar.less(limits.min, level), level, limits.min)
        level = scalar.select(scalar.less(level, limits.max), level, limits.max)
        return scalar.cast(scalar.cast(level, "int32"), zero.dtype)

    return pointwise(rule, (x, scale, zero), zero.dtype)


@operator(Kind.ELEMENTWISE)
def dequantize(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """Return `(x - zero) * scale`, in the dtype of `scale`."""
    require_dtype(x, INTEGERS)
    require_dtype(scale, FLOATS, "the scale")
    common_dtype(x, zero)
    wide = "float64" if scale.dtype == "float64" else "float32"
    steps = cast(_centred(x, zero), dtype=wide)
    return cast(multiply(steps, cast(scale, dtype=wide)), dtype=scale.dtype)


@operator(Kind.ANCHOR, problem=Matmul)
def byte_dot(a: Tensor, b: Tensor, zero: Tensor, *, is_narrow: bool) -> Tensor:
    """`(a - zero) @ b` as int32, for uint8 `a`, a scalar `zero` and int8 `b`."""
    return dot(_centred(a, zero), cast(b, dtype="int32"))


@operator(Kind.ANCHOR, problem=Convolution)
def byte_correlate(
    x: Tensor, weight: Tensor, zero: Tensor, *, window: Window, groups: int, is_narrow: bool
) -> Tensor:
    """Convolve `x - zero` as int32, for uint8 `x`, a scalar `zero` and an int8 `weight`."""
    return correlate(_centred(x, zero), cast(weight, dtype="int32"), window=window, groups=groups)


def integer_matmul(a: Tensor, a_zero: Tensor, b: Tensor, b_zero: Tensor) -> Tensor:
    """Return `(a - a_zero) @ (b - b_zero)` as int32. Each zero point broadcasts to its tensor."""
    for x in a, b:
        require_dtype(x, BYTES)
    is_by_column = b_zero.size in (1, *b_zero.shape[-1:])
    if a_zero.size != 1 or not is_by_column:
        return dot(_centred(a, a_zero), _centred(b, b_zero))
    a, a_zero = _unsigned(a), _unsigned(reshape(a_zero, shape=()))
    right, offsets = _signed(b, b_zero)
    is_narrow = right.data is not None and magnitude(right) <= NARROW_WEIGHT
    result = byte_dot(a, right, a_zero, is_narrow=is_narrow)
    if offsets is None:
        return result
    totals = reduce(_centred(a, a_zero), axes=(a.rank - 1,), reducer="sum")
    return subtract(result, multiply(totals, offsets))


def integer_convolve(
    x: Tensor, x_zero: Tensor, weight: Tensor, weight_zero: Tensor, window: Window, groups: int = 1
) -> Tensor:
    """Convolve `x - x_zero` with `weight - weight_zero`, as int32. Padding counts as `x_zero`."""
    for operand in x, weight:
        require_dtype(operand, BYTES)
    by_filter = (weight.shape[0], *(1,) * (weight.rank - 1))
    is_by_filter = weight_zero.size == 1 or weight_zero.shape == by_filter
    if weight.data is None or weight_zero.data is None or x_zero.size != 1 or not is_by_filter:
        return convolve(_centred(x, x_zero), _centred(weight, weight_zero), window, groups)
    zero = _unsigned(reshape(x_zero, shape=()))

    def apply(image: Tensor, filters: Tensor, window: Window) -> Tensor:
        narrow = magnitude(filters) <= NARROW_WEIGHT
        return byte_correlate(image, filters, zero, window=window, groups=groups, is_narrow=narrow)

    x, (filters, offsets) = _unsigned(x), _signed(weight, weight_zero)
    result = in_two_dimensions(apply, x, filters, window)
    if offsets is None:
        return result
    # The weights' zero points times the sum of each window, which a filter of ones gives.
    ones = np.ones((1 if groups == 1 else len(weight.data), *weight.data.shape[1:]), np.int8)
    totals = in_two_dimensions(apply, x, constant(ones), window)
    return subtract(result, multiply(totals, offsets))


def _centred(x: Tensor, zero: Tensor) -> Tensor:
    return subtract(cast(x, dtype="int32"), cast(zero, dtype="int32"))


def magnitude(x: Tensor) -> int:
    """Return the largest absolute value in a constant of integers."""
    assert x.data is not None
    return max(int(x.data.max(initial=0)), -int(x.data.min(initial=0)))


def _unsigned(x: Tensor) -> Tensor:
    """Move int8 up by 128. With its zero point moved too, it means what it did."""
    return x if x.dtype == "uint8" else add(cast(x, dtype="uint8"), number(128, "uint8"))


def _signed(x: Tensor, zero: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return bytes as int8, and their zero points as a vector of int32, unless all are 0."""
    shift = 128 if x.dtype == "uint8" else 0
    if shift and x.data is not None:
        x = constant((x.data ^ shift).view(np.int8))
    elif shift:
        x = cast(subtract(x, number(shift, "uint8")), dtype="int8")
    if zero.data is None:
        return x, _centred(reshape(zero, shape=(zero.size,)), number(shift, "int32"))
    offsets = zero.data.astype(np.int32).reshape(-1) - shift
    return x, constant(offsets) if offsets.any() else None
