"""What `precision` computes with: products of 16-bit floats, and rounding activations to bytes."""

from __future__ import annotations

from ...ir.graph import Tensor
from ...ir.operator import Kind, number, operator
from ...ir.problems import Convolution, Matmul, Window
from . import elementwise as e
from .bitwise import reinterpret
from .convolution import correlate
from .linear import dot
from .reduction import reduce, widened

# Adding this leaves a float's nearest integer in its low bits.
_ROUNDER = 1.5 * 2**23
# Rounding the zero point moves a row's range by up to half a step, so a step at each end is spare.
ROW_STEPS = 253
# Keeps the inverse of a scale finite.
_MIN_SPAN = 1e-30


@operator(Kind.ANCHOR, problem=Matmul)
def half_dot(a: Tensor, b: Tensor) -> Tensor:
    """The float32 matmul of float16 or bfloat16. Short sums of float16 may stay in float16."""
    return dot(widened(a), widened(b))


@operator(Kind.ANCHOR, problem=Convolution)
def half_correlate(x: Tensor, weight: Tensor, *, window: Window, groups: int) -> Tensor:
    """As `half_dot`."""
    return correlate(widened(x), widened(weight), window=window, groups=groups)


@operator(Kind.REDUCTION)
def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return uint8 codes, and for each row the scale and zero point: `x = (code - zero) * scale`.

    A NaN or an infinity reaches its row's scale.
    """

    # As integers, the extremes take one quick instruction each, and a NaN is the most extreme.
    def extreme(dtype: str, zero: int) -> Tensor:
        found = reduce(reinterpret(x, dtype=dtype), axes=(x.rank - 1,), reducer="max")
        return reinterpret(e.maximum(found, number(zero, dtype)), dtype="float32")

    high, low = extreme("int32", 0), extreme("uint32", 2**31)
    # Halves, since the span itself may overflow.
    half = number(0.5, "float32")
    span = e.subtract(e.multiply(high, half), e.multiply(low, half))
    span = e.maximum(span, number(_MIN_SPAN, "float32"))
    inverse = e.quotient(number(ROW_STEPS / 2, "float32"), span)
    rounder = number(_ROUNDER, "float32")
    offset = e.subtract(number(_ROUNDER + 1, "float32"), e.multiply(low, inverse))
    codes = _low_byte(e.add(e.multiply(x, inverse), offset))
    return codes, e.multiply(span, number(2 / ROW_STEPS, "float32")), e.subtract(offset, rounder)


@operator(Kind.ELEMENTWISE)
def round_to_byte(x: Tensor, *, lowest: int = 0) -> Tensor:
    """Round to the nearest uint8 from `lowest` up. A NaN becomes the lowest."""
    low, high = number(lowest, "float32"), number(255, "float32")
    x = e.minimum(e.where(e.less(low, x), x, low), high)
    return _low_byte(e.add(x, number(_ROUNDER, "float32")))


def _low_byte(x: Tensor) -> Tensor:
    return e.cast(reinterpret(x, dtype="int32"), dtype="uint8")
