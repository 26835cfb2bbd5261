"""Operators whose data decides how large their results are."""

from __future__ import annotations

from .....ir.graph import Tensor
from .....ir.operator import normalize_axis
from .....ir.symbolic import minimum, product
from ....ops.movement import narrow, reshape, take, transpose
from ....ops.requirements import require_rank
from ....ops.selection import distinct_rows
from ...common.dynamic_shapes import read_as_extents
from ...common.selection import non_max_suppression, nonzero
from ..registry import converter

converter("NonZero")(nonzero)
converter("NonMaxSuppression")(non_max_suppression)


@converter("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    require_rank(condition, 1, "condition", exact=True)
    x, along = _along(x, axis)
    places = nonzero(narrow(condition, 0, 0, minimum(condition.size, x.shape[along])))
    return take(x, reshape(places, shape=places.shape[1:]), axis=along)


@converter("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, ...]:
    x, along = _along(x, axis)
    moved = transpose(x, order=(along, *(i for i in range(x.rank) if i != along)))
    rows = reshape(moved, shape=(moved.shape[0], product(moved.shape[1:])))
    firsts, counts, numbers, total = distinct_rows(rows, ordered=bool(sorted))
    (count,) = read_as_extents(total, "count", signed=False)
    firsts, counts = (narrow(column, 0, 0, count) for column in (firsts, counts))
    return take(x, firsts, axis=along), firsts, numbers, counts


def _along(x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """With no axis, the tensor is flattened."""
    return (reshape(x, shape=(x.size,)), 0) if axis is None else (x, normalize_axis(axis, x.rank))
