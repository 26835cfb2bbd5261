"""From a detector's raw boxes and scores to its detections."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx

from ...ir import scalar
from ...ir.checks import require_at_most
from ...ir.graph import Tensor
from ...ir.operator import Kind, compute, number, operator, require_dtype
from ...ir.symbolic import Extent, minimum
from ...ir.te import Scalar, dtype_of, int64, to_tir
from . import elementwise as e
from .movement import broadcast_to, concat, narrow, pad, reshape, squeeze, take
from .procedures import Array, Procedure, procedure
from .ranking import top_k
from .reduction import reduce
from .requirements import require_rank, require_shape
from .sorting import SortBuffer, sort_key

# Each kept box is compared with so many as vectors. More would be wasted once enough are kept.
_BOXES_AT_ONCE = 128


def decode_boxes(offsets: Tensor, anchors: Tensor, scales: Sequence[float]) -> Tensor:
    """Return corners `(ymin, xmin, ymax, xmax)`. Each argument has the columns `(y, x, h, w)`."""
    lows, highs = [], []
    for axis in range(2):
        shift, growth = (
            e.quotient(narrow(offsets, 1, i, 1), number(scales[i], offsets.dtype))
            for i in (axis, axis + 2)
        )
        size = narrow(anchors, 1, axis + 2, 1)
        centre = e.add(e.multiply(shift, size), narrow(anchors, 1, axis, 1))
        half = e.multiply(e.multiply(e.exp(growth), size), number(0.5, offsets.dtype))
        lows.append(e.subtract(centre, half))
        highs.append(e.add(centre, half))
    return concat(*lows, *highs, axis=1)


def _overlap(a: Sequence[Scalar], b: Sequence[Scalar]) -> Scalar:
    """Return the intersection over the union, which is 0 if either box has no area."""

    def area(box: Sequence[Scalar]) -> Scalar:
        return scalar.multiply(*(scalar.subtract(box[axis + 2], box[axis]) for axis in range(2)))

    def shared_side(axis: int) -> Scalar:
        low, high = scalar.maximum(a[axis], b[axis]), scalar.minimum(a[axis + 2], b[axis + 2])
        return scalar.maximum(scalar.subtract(high, low), 0)

    first, second, shared = area(a), area(b), scalar.multiply(shared_side(0), shared_side(1))
    ratio = scalar.divide(shared, scalar.subtract(scalar.add(first, second), shared))
    is_flat = scalar.logical_or(scalar.less_equal(first, 0), scalar.less_equal(second, 0))
    return scalar.select(is_flat, 0, ratio)


def keep_best(
    p: Procedure,
    count: Extent,
    limit: Extent,
    score: Callable[[Scalar], Scalar],
    competes: Callable[[Scalar], Scalar],
    corner: Callable[[Scalar, int], Scalar],
    most_overlap: Scalar | float,
    kept: Callable[[Scalar], Scalar],
    keep: Callable[[Scalar, Scalar], None],
) -> None:
    """Go through the boxes that compete, best first, and keep each that no kept one hides.

    `keep` puts a box in a place, from which `kept` reads it.
    """
    waiting = SortBuffer(p, count)
    with p.loop(count) as i:
        waiting.append(sort_key(score(i), descending=True), i, is_kept=competes(i))
    waiting.sort()
    corners = p.array(dtype_of(corner(int64(0), 0)), [4, _BOXES_AT_ONCE])
    stands, size, first = p.array("int32", [_BOXES_AT_ONCE]), p.variable(0), p.variable(0)
    has_room = size.value < to_tir(limit)
    with p.repeat_while(scalar.logical_and(first.value < waiting.size.value, has_room)):
        boxes = p.let(tirx.min(waiting.size.value - first.value, int64(_BOXES_AT_ONCE)))

        def hide_under(box: Scalar, start: Scalar) -> None:
            sides = [p.let(corner(box, side)) for side in range(4)]
            with p.loop(boxes - start, independent=True) as j:
                overlap = _overlap([corners[side, start + j] for side in range(4)], sides)
                is_hidden = scalar.less(most_overlap, overlap)
                stands[start + j] = scalar.select(is_hidden, 0, stands[start + j])

        with p.loop(boxes) as i:
            stands[i] = scalar.constant(1, "int32")
            for side in range(4):
                corners[side, i] = corner(waiting.item(first.value + i), side)
        with p.loop(size.value) as place:
            hide_under(kept(place), int64(0))
        with p.loop(boxes) as i, p.when(scalar.logical_and(stands[i] > 0, has_room)):
            keep(size.value, waiting.item(first.value + i))
            hide_under(waiting.item(first.value + i), i + 1)
            size.set(size.value + 1)
        first.set(first.value + boxes)


@operator(Kind.OPAQUE)
def suppress(
    boxes: Tensor, scores: Tensor, *, limit: int, most_overlap: float, least_score: float
) -> tuple[Tensor, ...]:
    """For each column of `scores [A, C]`, keep the best boxes that overlap no better kept one.

    Return their indices and their scores, both `[C, limit]`, padded with -1 and NaN.
    """
    count, classes = scores.shape

    def column(
        p: Procedure, c: Scalar, boxes: Array, scores: Array, kept: Array, kept_scores: Array
    ) -> None:
        def keep(place: Scalar, box: Scalar) -> None:
            kept[c, place], kept_scores[c, place] = box, scores[box, c]

        with p.loop(limit) as i:
            kept[c, i], kept_scores[c, i] = int64(-1), scalar.constant(math.nan, scores.dtype)
        keep_best(
            *(p, count, limit),
            score=lambda i: scores[i, c],
            competes=lambda i: scalar.less_equal(least_score, scores[i, c]),
            corner=lambda *at: boxes[at],
            most_overlap=most_overlap,
            kept=lambda place: kept[c, place],
            keep=keep,
        )

    results = [Tensor(dtype, (classes, limit)) for dtype in ("int64", scores.dtype)]
    return procedure([boxes, scores], results, classes, column)


@operator(Kind.INDEX)
def rows_or_zeros(x: Tensor, rows: Tensor) -> Tensor:
    """Take rows of a matrix, with zeros for the row -1."""
    return compute(
        (*rows.shape, x.shape[1]),
        x.dtype,
        lambda i, j: scalar.guarded(rows[i] >= 0, x[rows[i], j], 0),
    )


@dataclass(frozen=True)
class Detections:
    """Three lists of one length. Unused entries come last, and have the box -1."""

    boxes: Tensor
    classes: Tensor
    scores: Tensor

    def tabulate(self, corners: Tensor, rows: int) -> tuple[Tensor, ...]:
        """Return `rows` corners, classes and scores, zero where unused, and how many are used."""
        is_used = e.less_equal(number(0, "int64"), self.boxes)

        def padded(x: Tensor) -> Tensor:
            before, after = (0,) * x.rank, (rows - x.shape[0], 0)[: x.rank]
            return pad(x, before=before, after=after, mode="constant", value=0)

        lists = (e.where(is_used, x, number(0, x.dtype)) for x in (self.classes, self.scores))
        used = reduce(e.cast(is_used, dtype="int64"), axes=(0,), reducer="sum")
        return *map(padded, (rows_or_zeros(corners, self.boxes), *lists)), used


def by_best_class(
    corners: Tensor, scores: Tensor, limit: int, each: int, **thresholds: float
) -> Detections:
    """Suppress once, by each box's best score, and list the `each` best classes of a kept box."""
    best = reduce(scores, axes=(1,), reducer="max")
    kept, _ = suppress(corners, best, limit=limit, **thresholds)
    candidates = rows_or_zeros(scores, _flat(kept))
    values, classes = top_k(candidates, 1, minimum(each, scores.shape[1]), "int64")
    boxes = broadcast_to(reshape(kept, shape=(limit, 1)), shape=values.shape)
    return Detections(_flat(boxes), _flat(classes), _flat(values))


def by_each_class(
    corners: Tensor, scores: Tensor, limit: int, each: int, **thresholds: float
) -> Detections:
    """Keep up to `each` boxes within a class, and list the best of them all."""
    each = min(each, limit)
    kept, values = map(_flat, suppress(corners, scores, limit=each, **thresholds))
    assert isinstance(kept.size, int)
    # Negated, so that the NaN of an unused entry ranks after every score.
    negated, order = top_k(e.negative(values), 0, min(limit, kept.size), "int64", largest=False)
    classes = e.quotient(order, number(each, "int64"))
    return Detections(take(kept, order, axis=0), classes, e.negative(negated))


def _flat(x: Tensor) -> Tensor:
    return reshape(x, shape=(x.size,))


def by_anchor(boxes: Tensor, scores: Tensor, anchors: Tensor, classes: int) -> list[Tensor]:
    """Return the boxes without any keypoints, and the scores without the background's."""
    for x, rank, role in (boxes, 3, "boxes"), (scores, 3, "scores"), (anchors, 2, "anchors"):
        require_rank(x, rank, f"the tensor of {role}", exact=True)
        require_dtype(x, ["float32"], f"the tensor of {role}")
    count, sides, columns = anchors.shape[0], boxes.shape[2], scores.shape[2]
    require_shape(anchors, (count, 4), "the tensor of anchors")
    require_shape(boxes, (1, count, sides), "the tensor of boxes")
    require_shape(scores, (1, count, columns), "the tensor of scores")
    require_at_most(4, sides, "a box has ", sides, " numbers; it must have at least 4")
    found = ("the scores have ", columns, f" columns, and num_classes is {classes}")
    for low, high in (classes, columns), (columns, classes + 1):
        require_at_most(low, high, *found, "; there must be one for each, and at most one more")
    parts = narrow(boxes, 2, 0, 4), narrow(scores, 2, columns - classes, classes)
    return [squeeze(part, [0]) for part in parts]
