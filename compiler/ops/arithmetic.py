"""Arithmetic that is a composition of element-wise operators."""

from __future__ import annotations

import math

import numpy as np
from tvm import tirx

from ...ir import scalar
from ...ir.checks import require_at_most
from ...ir.graph import FLOATS, INTEGERS, SIGNED, Tensor
from ...ir.operator import common_dtype, known_value, number, require_dtype
from ...ir.symbolic import maximum
from ...ir.te import Scalar, dtype_of
from . import elementwise as e
from .guards import guard, range_check
from .reduction import widened

# Up to this exponent, repeated multiplication loses at most a few units in the last place.
_MAX_MULTIPLIED_POWER = 8


def _nonzero(divisor: Tensor) -> Tensor:
    known = known_value(divisor)
    if divisor.dtype not in INTEGERS:
        return divisor
    if known is not None and np.all(known != 0):
        # Dynamic extents are checked with the shapes, so that the result can still be an extent.
        for extent in known.ravel() if known.dtype == object else ():
            require_at_most(1, maximum(extent, -extent), "integer division by zero: a divisor is 0")
        return divisor
    zero, message = number(0, divisor.dtype), ("integer division by zero: a divisor is ",)
    failed, _ = range_check(e.cast(e.equal(divisor, zero), dtype="uint8"), low=0, high=0)
    return guard(divisor, failed, zero, message=message, harmless=1)


def divide(a: Tensor, b: Tensor) -> Tensor:
    """Integers round toward zero, and a zero integer divisor fails the run."""
    return e.quotient(a, _nonzero(b))


def remainder(a: Tensor, b: Tensor) -> Tensor:
    """As `np.fmod`: the result has the sign of `a`. A zero integer divisor fails the run."""
    return e.fmod(a, _nonzero(b))


def _integer_power(base: Scalar, exponent: Scalar) -> Scalar:
    """Square and multiply, wrapping as NumPy does. A negative power rounds toward zero."""
    dtype = dtype_of(base)
    # Each square is named: spelled out, the last would hold 2**63 copies of the base.
    squares = [tirx.Var("square", dtype) for _ in range(np.iinfo(dtype).max.bit_length())]
    result = scalar.constant(1, dtype)
    for bit, square in enumerate(squares):
        is_set = scalar.cast(exponent & scalar.constant(1 << bit, dtype), "bool")
        result = scalar.multiply(result, scalar.select(is_set, square, 1))
    values = [base, *(scalar.multiply(square, square) for square in squares[:-1])]
    for square, value in zip(reversed(squares), reversed(values), strict=True):
        result = tirx.Let(square, value, result)
    if dtype not in SIGNED:
        return result
    is_unit = scalar.logical_or(scalar.equal(base, 1), scalar.equal(base, -1))
    vanishes = scalar.logical_and(scalar.less(exponent, 0), scalar.logical_not(is_unit))
    return scalar.select(vanishes, 0, result)


integer_power = e.well_known("integer_power", _integer_power, INTEGERS)


def power(base: Tensor, exponent: Tensor) -> Tensor:
    """A negative base works with whole exponents."""
    dtype = common_dtype(base, exponent)
    if exponent.data is not None and exponent.size == 1 and exponent.rank <= base.rank:
        value = exponent.data.item()
        if 1 <= value <= _MAX_MULTIPLIED_POWER and value == int(value) and dtype != "bool":
            result = factor = widened(base)
            for _ in range(int(value) - 1):
                result = e.multiply(result, factor)
            return e.cast(result, dtype=dtype)
    return integer_power(base, exponent) if dtype in INTEGERS else e.float_power(base, exponent)


def squared_difference(a: Tensor, b: Tensor) -> Tensor:
    difference = e.subtract(widened(a), widened(b))
    return e.cast(e.multiply(difference, difference), dtype=common_dtype(a, b))


def clip(x: Tensor, low: float, high: float) -> Tensor:
    return e.minimum(e.maximum(x, number(low, x.dtype)), number(high, x.dtype))


def affine(x: Tensor, scale: float, shift: float) -> Tensor:
    """Return `scale * x + shift`, leaving out a step that changes nothing."""
    if scale != 1:
        x = e.multiply(x, number(scale, x.dtype))
    return e.add(x, number(shift, x.dtype)) if shift != 0 else x


def _exact_gelu(x: Scalar) -> Scalar:
    error = scalar.function("erf", scalar.multiply(x, math.sqrt(0.5)))
    return scalar.multiply(x, scalar.add(scalar.multiply(error, 0.5), 0.5))


exact_gelu = e.well_known("exact_gelu", _exact_gelu)
gated = e.well_known("gated", lambda x, gate: scalar.multiply(x, scalar.function("sigmoid", gate)))


def gelu(x: Tensor, approximate: bool = False) -> Tensor:
    require_dtype(x, FLOATS)
    wide = widened(x)
    if not approximate:
        return e.cast(exact_gelu(wide), dtype=x.dtype)
    # 0.5 * (1 + tanh(u)) is sigmoid(2 * u), which is cheaper and keeps the digits of the tail.
    twice = 2 * math.sqrt(2 / math.pi)
    gate = e.multiply(wide, affine(e.multiply(wide, wide), 0.044715 * twice, twice))
    return e.cast(gated(wide, gate), dtype=x.dtype)
