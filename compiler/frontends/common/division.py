"""Division that rounds down, and its remainder, which has the divisor's sign."""

from __future__ import annotations

from ....ir.graph import FLOATS, Tensor
from ....ir.operator import number
from ....ir.symbolic import at_most
from ...ops import arithmetic
from ...ops import elementwise as e
from .dynamic_shapes import shape_value


def _overshoots(rest: Tensor, divisor: Tensor) -> Tensor:
    """Say where rounding a quotient toward zero rounded it up."""
    zero = number(0, rest.dtype)
    same_sign = e.equal(e.less(rest, zero), e.less(divisor, zero))
    return e.logical_not(e.logical_or(same_sign, e.equal(rest, zero)))


def _are_counts(*tensors: Tensor) -> bool:
    """Say whether all elements are known not to be negative. Plain division keeps extents such."""
    arrays = [shape_value(x) if x.dtype not in FLOATS else None for x in tensors]
    return all(a is not None and all(at_most(0, n) for n in a.ravel().tolist()) for a in arrays)


def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype in FLOATS:
        return e.floor(e.quotient(a, b))
    if _are_counts(a, b):
        return arithmetic.divide(a, b)
    excess = e.cast(_overshoots(e.fmod(a, b), b), dtype=a.dtype)
    return e.subtract(arithmetic.divide(a, b), excess)


def floor_remainder(a: Tensor, b: Tensor) -> Tensor:
    rest = arithmetic.remainder(a, b)
    return rest if _are_counts(a, b) else e.where(_overshoots(rest, b), e.add(rest, b), rest)
