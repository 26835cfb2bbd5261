"""Fixed-point arithmetic that rounds as integer-only runtimes do, on int64 tensors.

A recurrence feeds each rounding back into itself, so only the same roundings give the same result.
A real factor is a multiplier in Q0.31, and an exponent of 2.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike, NDArray
from tvm import tirx

from ...ir import scalar
from ...ir.graph import Tensor, constant
from ...ir.operator import Kind, number, operator
from ...ir.te import Scalar, int64
from ...runtime.errors import Error
from . import elementwise as e
from .bitwise import shift
from .procedures import Array, Procedure, procedure

_NEWTON_STEPS = 5
_ROOT_OF_A_HALF = round(2**30.5)


def _high_product(a: Scalar, b: Scalar) -> Scalar:
    """Return `a * b / 2**31`. A tie rounds up."""
    return tirx.RShift(scalar.add(scalar.multiply(a, b), 2**30), int64(31))


def _rounding_shift(x: Scalar, bits: Scalar) -> Scalar:
    """Return `x / 2**bits`. A tie rounds away from 0."""
    is_negative = scalar.cast(scalar.less(x, 0), "int64")
    half = tirx.RShift(scalar.subtract(tirx.LShift(int64(1), bits), is_negative), int64(1))
    return tirx.RShift(scalar.add(x, half), bits)


def _multiply(x: Scalar, multiplier: Scalar, exponent: Scalar) -> Scalar:
    raised = tirx.LShift(x, scalar.maximum(exponent, 0))
    lowered = scalar.maximum(scalar.negative(exponent), 0)
    return _rounding_shift(_high_product(raised, multiplier), lowered)


rounding_shift = e.elementwise("rounding_shift", _rounding_shift, ["int64"])
multiply = e.elementwise("fixed_point_multiply", _multiply, ["int64"])


def rescale(x: Tensor, factor: ArrayLike, doublings: int = 0) -> Tensor:
    """Return `x * factor * 2**doublings`, for positive factors that broadcast to `x`."""
    multiplier, exponent = _encoded(factor, 30 - doublings)
    return multiply(x, constant(multiplier), constant(exponent + doublings, "int64"))


def rescale_coarsely(x: Tensor, factor: ArrayLike) -> Tensor:
    """As `rescale`, for `x` of up to 48 bits, which leave 15 for the multiplier."""
    multiplier, exponent = _encoded(factor, 13)
    short, bits = np.minimum((multiplier + 2**15) >> 16, 2**15 - 1), 15 - exponent
    total = e.add(e.multiply(x, constant(short, "int64")), constant(1 << (bits - 1), "int64"))
    return shift(total, constant(bits, "int64"), left=False)


def _encoded(factor: ArrayLike, max_exponent: int) -> list[NDArray[np.int64]]:
    """Return the multipliers and the exponents."""
    factors = np.asarray(factor, np.float64)
    if not np.all(factors < 2.0**max_exponent):
        raise Error(f"the scales have a ratio of {factors.max():g}; quantise the model again")
    fraction, exponent = np.frexp(factors)
    multiplier = np.floor(fraction * 2**31 + 0.5)
    carries = multiplier == 2**31
    multiplier, exponent = np.where(carries, 2**30, multiplier), exponent + carries
    return [np.where(exponent < -31, 0, part).astype(np.int64) for part in (multiplier, exponent)]


def saturate(x: Tensor, dtype: str) -> Tensor:
    """Clip to the range of `dtype`, and keep the dtype of `x`."""
    limits = np.iinfo(dtype)
    return e.minimum(e.maximum(x, number(limits.min, x.dtype)), number(limits.max, x.dtype))


@operator(Kind.OPAQUE)
def inverse_root(x: Tensor) -> tuple[Tensor, ...]:
    """Return `1 / sqrt(x)` as multipliers and exponents, for a column of positive int32 values."""

    def row(p: Procedure, i: Scalar, x: Array, multiplier: Array, exponent: Array) -> None:
        value, halvings = p.variable(scalar.maximum(x[i, 0], 1)), p.variable(11)
        with p.repeat_while(scalar.less_equal(2**29, value.value)):
            value.set(tirx.RShift(value.value, int64(2)))
            halvings.set(halvings.value + 1)
        with p.repeat_while(scalar.less(value.value, 2**27)):
            value.set(scalar.multiply(value.value, 4))
            halvings.set(halvings.value - 1)
        # Newton's method in Q3.28, from a guess of 1.
        half = p.let(_rounding_shift(tirx.RShift(value.value, int64(1)), int64(1)))
        guess = p.variable(2**28)
        with p.loop(_NEWTON_STEPS):
            square = _high_product(guess.value, guess.value)
            cube = scalar.minimum(
                scalar.multiply(_high_product(square, guess.value), 64), 2**31 - 1
            )
            terms = _high_product(int64(3 * 2**27), guess.value), _high_product(half, cube)
            guess.set(scalar.multiply(scalar.subtract(*terms), 8))
        root = _high_product(guess.value, int64(_ROOT_OF_A_HALF))
        root = tirx.LShift(root, scalar.maximum(scalar.negative(halvings.value), 0))
        is_one = scalar.less_equal(x[i, 0], 1)
        multiplier[i, 0] = scalar.select(is_one, int64(2**31 - 1), root)
        lowered = scalar.minimum(scalar.negative(halvings.value), 0)
        exponent[i, 0] = scalar.select(is_one, int64(0), lowered)

    return procedure([x], [Tensor("int64", x.shape) for _ in range(2)], x.shape[0], row)
