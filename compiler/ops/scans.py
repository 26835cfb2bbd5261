"""Running totals along an axis."""

from __future__ import annotations

from ...schedules.expressions import Scalar
from ..graph import NUMBERS, Tensor
from . import scalar
from .definition import Kind, compute, operator, reduce_axis, require_dtype
from .movement import replaced


@operator(Kind.OPAQUE)
def running_sum(x: Tensor, *, axis: int, exclusive: bool, reverse: bool) -> Tensor:
    """Sum up to each position, or with `reverse` from it. The cost is quadratic in the axis."""
    require_dtype(x, NUMBERS)
    precedes = scalar.less if exclusive else scalar.less_equal

    def element(*at: Scalar) -> Scalar:
        k = reduce_axis(x.shape[axis])
        counts = precedes(at[axis], k.var) if reverse else precedes(k.var, at[axis])
        return scalar.reduce("sum", scalar.select(counts, x[replaced(at, axis, k)], 0), [k])

    return compute(x.shape, x.dtype, element)
