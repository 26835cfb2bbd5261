"""Reductions, and the normalisations built from them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from ...schedules.expressions import Scalar
from ...schedules.symbolic import product
from ..graph import FLOATS, NUMBERS, Tensor
from . import scalar
from .definition import Kind, compute, from_known, number, operator, reduce_axis, require_dtype
from .elementwise import add, cast, exp, log, multiply, quotient, sqrt, subtract

Reducer = Literal["sum", "product", "max", "min", "all", "any"]


def accumulator_dtype(dtype: str) -> str:
    return "float32" if dtype == "float16" else dtype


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


def mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Average each of `axes` to an extent of 1. Integers round toward zero."""
    wide = widened(x) if x.dtype in (*FLOATS, "uint64") else cast(x, dtype="int64")
    total = reduce(wide, axes=tuple(sorted(axes)), reducer="sum")
    count = product(x.shape[axis] for axis in axes)
    if isinstance(count, int):
        divisor = number(count, total.dtype)
    else:
        divisor = cast(from_known(count, "int64"), dtype=total.dtype)
    return cast(quotient(total, divisor), dtype=x.dtype)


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


def log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = _shifted(x, axis)
    total = reduce(exp(shifted), axes=(axis,), reducer="sum")
    return cast(subtract(shifted, log(total)), dtype=x.dtype)


def standardize(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    """Return `(x - mean) / sqrt(variance + epsilon)` over `axes`."""
    require_dtype(x, FLOATS)
    wide = widened(x)
    # Centring first keeps the variance of a row whose mean dwarfs its spread.
    centred = subtract(wide, mean(wide, axes))
    spread = sqrt(add(mean(multiply(centred, centred), axes), number(epsilon, wide.dtype)))
    return cast(multiply(centred, quotient(number(1, wide.dtype), spread)), dtype=x.dtype)
