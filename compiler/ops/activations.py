"""Activation functions that are compositions of element-wise operators."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from ...ir.graph import FLOATS, Tensor
from ...ir.operator import number, require_dtype
from . import elementwise as e
from .arithmetic import affine, clip
from .reduction import widened


def rounded_once(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Take all the steps of a function of a 16-bit float in float32."""

    @wraps(function)
    def wide(x: Tensor, **attributes: Any) -> Tensor:
        return e.cast(function(widened(x), **attributes), dtype=x.dtype)

    return wide


def below_zero(x: Tensor, value: Tensor) -> Tensor:
    """Return `x`, with `value` wherever it is negative."""
    return e.where(e.less(x, number(0, x.dtype)), value, x)


def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return below_zero(x, e.multiply(x, slope))


@rounded_once
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return below_zero(x, affine(e.exp(x), alpha, -alpha))


@rounded_once
def leaky_relu(x: Tensor, *, slope: float) -> Tensor:
    require_dtype(x, FLOATS)
    return below_zero(x, affine(x, slope, 0))


@rounded_once
def hard_sigmoid(x: Tensor, *, slope: float = 1 / 6, offset: float = 0.5) -> Tensor:
    require_dtype(x, FLOATS)
    return clip(affine(x, slope, offset), 0, 1)


@rounded_once
def hard_swish(x: Tensor) -> Tensor:
    return e.multiply(x, hard_sigmoid(x))


@rounded_once
def swish(x: Tensor, *, slope: float = 1.0) -> Tensor:
    return e.multiply(x, e.sigmoid(affine(x, slope, 0)))


@rounded_once
def softplus(x: Tensor) -> Tensor:
    t = e.exp(e.negative(e.absolute(x)))
    # 1 + t drops the digits of a small t, so there log(1 + t) comes from four terms of its series.
    series = affine(t, -1 / 4, 1 / 3)
    for coefficient in -1 / 2, 1, 0:
        series = affine(e.multiply(series, t), 1, coefficient)
    is_small = e.less(t, number(np.finfo(x.dtype).eps ** (1 / 5), x.dtype))
    return e.add(e.relu(x), e.where(is_small, series, e.log(affine(t, 1, 1))))


@rounded_once
def mish(x: Tensor) -> Tensor:
    # With p = exp(x), tanh(log(1 + p)) is n / (n + 2) for n = p * (p + 2), and is 1 from x = 20.
    p = e.exp(e.minimum(x, number(20, x.dtype)))
    n = e.multiply(p, affine(p, 1, 2))
    return e.multiply(x, e.quotient(n, affine(n, 1, 2)))


@rounded_once
def softsign(x: Tensor) -> Tensor:
    return e.quotient(x, affine(e.absolute(x), 1, 1))
