"""Activation functions that are compositions of element-wise operators."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

from ...ir.graph import Tensor
from ...ir.operator import number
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


@rounded_once
def leaky_relu(x: Tensor, *, slope: float) -> Tensor:
    return below_zero(x, affine(x, slope, 0))


@rounded_once
def hard_sigmoid(x: Tensor, *, slope: float = 1 / 6, offset: float = 0.5) -> Tensor:
    return clip(affine(x, slope, offset), 0, 1)


@rounded_once
def hard_swish(x: Tensor) -> Tensor:
    return e.multiply(x, hard_sigmoid(x))


@rounded_once
def swish(x: Tensor, *, slope: float = 1.0) -> Tensor:
    return e.multiply(x, e.sigmoid(affine(x, slope, 0)))
