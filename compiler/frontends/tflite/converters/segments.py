"""Reductions of the rows that have the same segment id."""

from __future__ import annotations

import math

import numpy as np

from .....ir.graph import FLOATS, NUMBERS, Tensor
from .....ir.operator import from_known, number, require_dtype
from .....ir.symbolic import Extent
from ....ops import elementwise as e
from ....ops import scatter
from ....ops.gathering import within
from ....ops.movement import concat, expand_dims, narrow
from ....ops.reduction import reduce
from ....ops.requirements import as_scalar, require_rank, require_shape
from ...common.dynamic_shapes import shape_value
from ...common.indices import counts
from ..registry import converter

_COMBINERS: dict[str, scatter.Combiner] = {
    "UNSORTED_SEGMENT_SUM": "sum",
    "UNSORTED_SEGMENT_PROD": "product",
    "UNSORTED_SEGMENT_MAX": "max",
    "UNSORTED_SEGMENT_MIN": "min",
}


def _register(kind: str, combiner: scatter.Combiner) -> None:
    @converter(kind)
    def unsorted(x: Tensor, ids: Tensor, segments: Tensor) -> Tensor:
        role = "the number of segments"
        return _by_segment(x, ids, counts(as_scalar(segments, role), role)[0], combiner)


for _kind, _combiner in _COMBINERS.items():
    _register(_kind, _combiner)


@converter("SEGMENT_SUM")
def segment_sum(x: Tensor, ids: Tensor) -> Tensor:
    require_rank(ids, 1, "the tensor of ids", exact=True)
    require_dtype(ids, ("int32", "int64"), "the tensor of ids")
    # With a -1 among them, no ids give no segments.
    last = reduce(concat(number(-1, ids.dtype, (1,)), ids, axis=0), axes=(0,), reducer="max")
    (count,) = counts(e.add(last, number(1, ids.dtype)), "the number of segments")
    return _by_segment(x, ids, count, "sum")


def _by_segment(x: Tensor, ids: Tensor, count: Extent, combiner: scatter.Combiner) -> Tensor:
    """A negative id drops its row, and one that is too large fails the run."""
    require_dtype(x, NUMBERS)
    require_dtype(ids, ("int32", "int64"), "the tensor of ids")
    require_shape(ids, x.shape[: ids.rank], "the tensor of ids")
    if combiner == "product" and (sizes := _products_of_extents(x, ids, count)):
        return sizes
    is_dropped = e.less(ids, number(0, ids.dtype))
    shifted = e.where(is_dropped, number(0, "int64"), _one_more(ids))
    places = expand_dims(within(shifted, count, "a segment id, plus 1,"), range(ids.rank, x.rank))
    start = number(_identity(combiner, x.dtype), x.dtype)
    shape = (count + 1, *x.shape[ids.rank :])  # the first row takes what is dropped
    rows = scatter.place_slices(start, x, places, shape=shape, axis=0, combiner=combiner)
    return narrow(rows, 0, 1, count)


def _one_more(ids: Tensor) -> Tensor:
    return e.add(e.cast(ids, dtype="int64"), number(1, "int64"))


def _products_of_extents(x: Tensor, ids: Tensor, count: Extent) -> Tensor | None:
    """An einsum merges dynamic axes like this, and the products must stay extents."""
    values = shape_value(x)
    if values is None or values.dtype != object or values.ndim != 1 or ids.data is None:
        return None
    if ids.rank != 1 or not isinstance(count, int) or count > values.size:
        return None
    if ids.data.max(initial=-1) >= count:
        return None
    return from_known([math.prod(values[ids.data == i]) for i in range(count)], x.dtype)


def _identity(combiner: scatter.Combiner, dtype: str) -> object:
    limits = np.finfo(dtype) if dtype in FLOATS else np.iinfo(dtype)
    return {"sum": 0, "product": 1, "max": limits.min, "min": limits.max}[combiner]
