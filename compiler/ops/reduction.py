"""Reductions, and the normalisations built from them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from ...ir import scalar
from ...ir.graph import FLOATS, HALVES, NUMBERS, Tensor
from ...ir.operator import Kind, compute, from_known, number, operator, reduce_axis, require_dtype
from ...ir.symbolic import product
from ...ir.te import Scalar
from .elementwise import (
    add,
    cast,
    equal,
    exp,
    fmod,
    less,
    less_equal,
    log_of_one_plus,
    logical_and,
    multiply,
    quotient,
    sqrt,
    subtract,
    where,
)

Reducer = Literal["sum", "product", "max", "min", "all", "any"]


def accumulator_dtype(dtype: str) -> str:
    return "float32" if dtype in HALVES else dtype


def widened(x: Tensor) -> Tensor:
    """Return `x` in the dtype that sums of it are kept in."""
    return cast(x, dtype=accumulator_dtype(x.dtype))


@operator(Kind.REDUCTION)
def reduce(x: Tensor, *, axes: tuple[int, ...], reducer: Reducer) -> Tensor:
    """Reduce each of `axes`, which are sorted and not negative, to an extent of 1."""
    require_dtype(x, ["bool"] if reducer in ("all", "any") else NUMBERS)
    if all(x.shape[axis] == 1 for axis in axes):
        return x
    wide = widened(x)

    def element(*at: Scalar) -> Scalar:
        reduced = {axis: reduce_axis(x.shape[axis]) for axis in axes}
        value = wide[[reduced.get(axis, index) for axis, index in enumerate(at)]]
        return scalar.reduce(reducer, value, list(reduced.values()))

    shape = [1 if axis in axes else extent for axis, extent in enumerate(x.shape)]
    return cast(compute(shape, wide.dtype, element), dtype=x.dtype)


def sum_of_squares(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The result is in the accumulator's dtype."""
    wide = widened(x)
    return reduce(multiply(wide, wide), axes=axes, reducer="sum")


def mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Average each of `axes` to an extent of 1. Integers round toward zero."""
    wide = widened(x) if x.dtype in (*FLOATS, "uint64") else cast(x, dtype="int64")
    over, count = tuple(sorted(axes)), product(x.shape[axis] for axis in axes)
    if isinstance(count, int):
        divisor = number(count, wide.dtype)
    else:
        divisor = cast(from_known(count, "int64"), dtype=wide.dtype)
    if x.dtype in ("int64", "uint64"):
        return _mean_without_overflow(x, over, divisor)
    return cast(quotient(reduce(wide, axes=over, reducer="sum"), divisor), dtype=x.dtype)


def _mean_without_overflow(x: Tensor, axes: tuple[int, ...], count: Tensor) -> Tensor:
    """No dtype holds the sum of 64-bit integers, so their quotients and remainders go apart."""
    rest = reduce(fmod(x, count), axes=axes, reducer="sum")
    whole = add(reduce(quotient(x, count), axes=axes, reducer="sum"), quotient(rest, count))
    if x.dtype == "uint64":
        return whole
    # A remainder of the opposite sign takes the mean to the next integer toward zero.
    zero, rest = number(0, x.dtype), fmod(rest, count)
    up = cast(logical_and(less(whole, zero), less(zero, rest)), dtype=x.dtype)
    down = cast(logical_and(less(zero, whole), less(rest, zero)), dtype=x.dtype)
    return add(whole, subtract(up, down))


def _shifted(x: Tensor, axis: int) -> Tensor:
    require_dtype(x, FLOATS)
    wide = widened(x)
    return subtract(wide, reduce(wide, axes=(axis,), reducer="max"))


@operator(Kind.REDUCTION)
def softmax(x: Tensor, *, axis: int) -> Tensor:
    """Along `axis`, which is not negative."""
    powers = exp(_shifted(x, axis))
    total = reduce(powers, axes=(axis,), reducer="sum")
    return cast(multiply(powers, quotient(number(1, total.dtype), total)), dtype=x.dtype)


def log_of_exponentials(shifted: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Return `log(sum(exp(shifted)))`, in the accumulator's dtype, where the largest term is 1.

    That 1 is kept out of the sum, since it would round away the digits of the rest.
    """
    wide = widened(shifted)
    zero = number(0, wide.dtype)
    rest = reduce(where(equal(wide, zero), zero, exp(wide)), axes=axes, reducer="sum")
    peaks = reduce(cast(less_equal(zero, wide), dtype=wide.dtype), axes=axes, reducer="sum")
    return log_of_one_plus(add(rest, subtract(peaks, number(1, wide.dtype))))


def log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = _shifted(x, axis)
    return cast(subtract(shifted, log_of_exponentials(shifted, (axis,))), dtype=x.dtype)


def standardize(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    """Return `(x - mean) / sqrt(variance + epsilon)` over `axes`."""
    require_dtype(x, FLOATS)
    wide = widened(x)
    # Centring first keeps the variance of a row whose mean dwarfs its spread.
    centred = subtract(wide, mean(wide, axes))
    spread = sqrt(add(mean(multiply(centred, centred), axes), number(epsilon, wide.dtype)))
    return cast(multiply(centred, quotient(number(1, wide.dtype), spread)), dtype=x.dtype)
