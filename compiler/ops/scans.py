"""Running totals along an axis."""

from __future__ import annotations

from ...schedules.expressions import Scalar, to_tir
from ...schedules.symbolic import product
from ..graph import NUMBERS, Tensor
from . import scalar
from .definition import Kind, operator, require_dtype
from .procedures import Array, Procedure, procedure, unravel


@operator(Kind.OPAQUE)
def running_sum(x: Tensor, *, axis: int, exclusive: bool, reverse: bool) -> Tensor:
    """Sum up to each position, or with `reverse` from it."""
    require_dtype(x, NUMBERS)
    outer, length, inner = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]

    def scan(p: Procedure, task: Scalar, x: Array, y: Array) -> None:
        is_wide = product(inner) != 1
        totals = p.array(x.dtype, [product(inner)] if is_wide else [])
        with p.loop(product(inner), independent=True) as j:
            totals[(j,) * is_wide] = scalar.constant(0, x.dtype)
        with p.loop(length) as i, p.loop(product(inner), independent=True) as j:
            step, own = to_tir(length - 1) - i if reverse else i, (j,) * is_wide
            at = (*unravel(task, outer), step, *unravel(j, inner))
            if exclusive:
                y[at] = totals[own]
            totals[own] = scalar.add(totals[own], x[at])
            if not exclusive:
                y[at] = totals[own]

    return procedure([x], [Tensor(x.dtype, x.shape)], product(outer), scan)[0]
