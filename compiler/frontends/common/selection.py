"""Selections whose data decides how large their results are."""

from __future__ import annotations

from ....ir.graph import Tensor
from ....ir.operator import number
from ....ir.symbolic import maximum, minimum
from ...ops import elementwise as e
from ...ops.arranging import select
from ...ops.gathering import pick
from ...ops.movement import broadcast_to, concat, narrow, stack
from ...ops.reduction import reduce
from ...ops.requirements import as_scalar, require_rank, require_shape
from ...ops.selection import coordinates, surviving_boxes
from .dynamic_shapes import is_from_data, named, read_as_extents
from .operands import known_extents, require_choice


def nonzero(x: Tensor) -> Tensor:
    mask = e.cast(x, dtype="bool")
    total = reduce(e.cast(mask, dtype="int64"), axes=tuple(range(x.rank)), reducer="sum")
    (count,) = read_as_extents(total, "count", signed=False)
    if x.rank == 0:
        return broadcast_to(number(0, "int64"), shape=(0, count))
    return coordinates(mask, count=count)


def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_boxes: Tensor | None = None,
    max_overlap: Tensor | None = None,
    least_score: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    require_choice(center_point_box, (0, 1), "center_point_box")
    require_rank(scores, 3, "scores", exact=True)
    images, _, count = scores.shape
    require_shape(boxes, (images, count, 4), "boxes")
    role = "max_output_boxes_per_class"
    (most,) = known_extents(as_scalar(max_boxes, role), role) if max_boxes else (0,)
    limit = minimum(maximum(most, 0), count)
    if least_score:
        competes = e.less(as_scalar(least_score, "score_threshold"), scores)
    else:
        competes = e.logical_not(e.is_nan(scores))
    kept = surviving_boxes(
        *(_corners(boxes, bool(center_point_box)), scores, competes),
        as_scalar(max_overlap, "iou_threshold") if max_overlap else number(0, boxes.dtype),
        limit=named([limit], "limit")[0] if is_from_data(limit) else limit,
    )
    places = nonzero(e.less_equal(number(0, "int64"), kept))
    at = [select(places, 0, axis, "the axis") for axis in range(3)]
    return stack([at[0], at[1], pick(kept, at)], 1)


def _corners(boxes: Tensor, are_centred: bool) -> Tensor:
    first, second = narrow(boxes, 2, 0, 2), narrow(boxes, 2, 2, 2)
    if not are_centred:  # either diagonal will do
        return concat(e.minimum(first, second), e.maximum(first, second), axis=2)
    half = e.multiply(second, number(0.5, boxes.dtype))
    return concat(e.subtract(first, half), e.add(first, half), axis=2)
