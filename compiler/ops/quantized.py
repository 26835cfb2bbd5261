"""Exact integer products of 8-bit tensors."""

from __future__ import annotations

from ...schedules.problems import Window
from ..graph import Tensor
from .definition import require_dtype
from .elementwise import cast, subtract
from .linear import matmul
from .windows import convolve

BYTES = ("int8", "uint8")


def _centred(x: Tensor, zero: Tensor) -> Tensor:
    require_dtype(x, BYTES)
    return subtract(cast(x, dtype="int32"), cast(zero, dtype="int32"))


def integer_matmul(a: Tensor, a_zero: Tensor, b: Tensor, b_zero: Tensor) -> Tensor:
    """Return `(a - a_zero) @ (b - b_zero)` as int32. Each zero point broadcasts to its tensor."""
    return matmul(_centred(a, a_zero), _centred(b, b_zero))


def integer_convolve(
    x: Tensor, x_zero: Tensor, weight: Tensor, weight_zero: Tensor, window: Window, groups: int = 1
) -> Tensor:
    """Convolve `x - x_zero` with `weight - weight_zero`, as int32. Padding counts as `x_zero`."""
    return convolve(_centred(x, x_zero), _centred(weight, weight_zero), window, groups)
