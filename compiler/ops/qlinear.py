"""Quantised tensors, and their matmul or convolution with its bias and requantisation."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from ...ir.checks import require_at_most
from ...ir.graph import Tensor, constant
from ...ir.operator import number, require_dtype
from ...ir.problems import Window
from ...ir.symbolic import Extent, product
from . import convolution, linear
from . import elementwise as e
from .movement import reshape
from .quantized import BYTES, integer_convolve, integer_matmul, magnitude, quantize

# Where a tie goes: to the even integer, or away from zero.
Rounding: TypeAlias = Literal["even", "away"]
Zeros: TypeAlias = tuple[Tensor, Tensor] | None
# A matmul or convolution. Given its operands' zero points, it accumulates in int32.
Multiply: TypeAlias = Callable[[Tensor, Tensor, Zeros], Tensor]

_MAX_ACCUMULATOR = 2**31 - 1


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """Stands for `(stored - zero) * scale`. Both broadcast to `stored`, and may be computed."""

    stored: Tensor
    scale: Tensor
    zero: Tensor

    def centred(self, dtype: str) -> Tensor:
        """Return `stored - zero`, subtracted in a float dtype so that it cannot wrap."""
        steps = e.cast(self.stored, dtype=dtype)
        if self.zero.data is not None and not self.zero.data.any():
            return steps
        return e.subtract(steps, _converted(self.zero, dtype))

    def real(self) -> Tensor:
        return e.multiply(self.centred(self.scale.dtype), self.scale)

    def max_steps(self) -> int:
        """Return how far an element can be from its zero point."""
        limits, zero = np.iinfo(self.stored.dtype), self.zero.data
        if zero is None or not zero.size:
            return limits.max - limits.min
        return max(limits.max - int(zero.min()), int(zero.max()) - limits.min)


def matmul(a: Tensor, b: Tensor, zeros: Zeros) -> Tensor:
    return integer_matmul(a, zeros[0], b, zeros[1]) if zeros else linear.matmul(a, b)


def convolve(window: Window, groups: int, x: Tensor, weight: Tensor, zeros: Zeros) -> Tensor:
    if zeros:
        return integer_convolve(x, zeros[0], weight, zeros[1], window, groups)
    return convolution.convolve(x, weight, window, groups)


@dataclass(frozen=True, eq=False)
class Product:
    """A matmul or convolution of 8-bit tensors, whose scales do not vary along K."""

    multiply: Multiply
    x: QuantizedTensor
    weight: QuantizedTensor
    axis: int  # of the weight's output channels: 0 in filters, and the last in a matrix

    def __post_init__(self) -> None:
        require_dtype(self.x.stored, BYTES)
        require_dtype(self.weight.stored, BYTES)

    @property
    def k(self) -> Extent:
        shape = self.weight.stored.shape
        return shape[-2] if self.axis else product(shape[1:])

    def fits(self, bias: int = 0) -> bool:
        """Say whether int32 holds the accumulators of any input, with a bias up to this size."""
        allowed = (_MAX_ACCUMULATOR - bias) // self.x.max_steps()
        if isinstance(self.k, int) and self.k * self.weight.max_steps() <= allowed:
            return True
        data, zero = self.weight.stored.data, self.weight.zero.data
        if data is None or zero is None:
            return False
        others = tuple(axis for axis in range(data.ndim) if axis != self.axis)
        totals = np.abs(data.astype(np.int16) - zero).sum(others, np.int64)
        return bool(totals.max(initial=0) <= allowed)

    def require_fit(self) -> None:
        """Refuse a K that could overflow: now, or in the run if it is dynamic."""
        if not self.fits():
            max_k = _MAX_ACCUMULATOR // self.x.max_steps() // self.weight.max_steps()
            found = ("K is ", self.k, ", so the int32 accumulators could overflow")
            require_at_most(self.k, max_k, *found, f"; use at most {max_k}, or float tensors")

    def accumulate(self, bias: Tensor | None = None) -> QuantizedTensor:
        """Return the accumulators plus a bias in their scale. What may not fit int32 is float32."""
        x, weight = self.x, self.weight
        if isinstance(self.k, int) and not self.fits():
            total = self.multiply(x.centred("float32"), weight.centred("float32"), None)
        else:
            self.require_fit()
            total = self.multiply(x.stored, weight.stored, (x.zero, weight.zero))
        if bias is not None:
            is_known = bias.dtype == "int32" and bias.data is not None
            dtype = "int32" if is_known and self.fits(magnitude(bias)) else "float32"
            total = e.add(e.cast(total, dtype=dtype), _converted(bias, dtype))
        scale = weight.scale
        if self.axis == 0 and scale.rank:
            scale = reshape(scale, shape=(scale.size,))
        return QuantizedTensor(total, _times(x.scale, scale), number(0, total.dtype))


def requantize(
    x: QuantizedTensor,
    scale: Tensor,
    zero: Tensor,
    rounding: Rounding,
    activation: Callable[[Tensor], Tensor] = lambda steps: steps,
) -> Tensor:
    """Rescale by one float32 multiplication. `activation` sees steps from the new zero point."""
    if x.scale.data is None or scale.data is None:
        factor = e.quotient(x.scale, scale)
    else:
        with np.errstate(all="ignore"):
            ratio = np.minimum(x.scale.data / scale.data, np.finfo(np.float32).max)
        factor = constant(ratio, "float32")
    return round_steps(activation(e.multiply(x.centred("float32"), factor)), zero, rounding)


def round_steps(steps: Tensor, zero: Tensor, rounding: Rounding) -> Tensor:
    """Add the zero point, round, and saturate to its dtype. NaN becomes the lowest value."""
    if rounding == "even":
        return quantize(steps, number(1, steps.dtype), zero)
    return round_away(e.add(steps, _converted(zero, steps.dtype)), zero.dtype)


def round_away(x: Tensor, dtype: str) -> Tensor:
    """Round to an 8-bit or 16-bit integer, with ties away from zero, and saturate."""
    limits = np.iinfo(dtype)
    low, high = number(limits.min, x.dtype), number(limits.max, x.dtype)
    x = e.minimum(e.where(e.less(low, x), x, low), high)
    # The cast truncates. Adding a whole half would round up the number just below a half too.
    almost_half = np.nextafter(np.array(0.5, x.dtype), np.array(0, x.dtype))
    nudge = number(almost_half, x.dtype)
    if limits.min < 0:
        nudge = e.where(e.less(x, number(0, x.dtype)), number(-almost_half, x.dtype), nudge)
    return e.cast(e.cast(e.add(x, nudge), dtype="int32"), dtype=dtype)


# These two compute constants in NumPy, which saves building a kernel to fold them.
def _converted(x: Tensor, dtype: str) -> Tensor:
    return e.cast(x, dtype=dtype) if x.data is None else constant(x.data.astype(dtype))


def _times(a: Tensor, b: Tensor) -> Tensor:
    if a.data is None or b.data is None:
        return e.multiply(a, b)
    with np.errstate(all="ignore"):
        return constant(a.data * b.data, a.dtype)
