"""From a detector's raw boxes and scores to its detections."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...ir import scalar
from ...ir.checks import require_at_most
from ...ir.graph import Tensor
from ...ir.operator import Kind, compute, number, operator, require_dtype
from ...ir.symbolic import Extent, minimum
from ...ir.te import Scalar, int64, to_tir
from . import elementwise as e
from .heaps import Heap, outranks
from .movement import broadcast_to, concat, narrow, pad, reshape, squeeze, take
from .procedures import Array, Procedure, procedure
from .ranking import top_k
from .reduction import reduce
from .requirements import require_rank, require_shape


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


def overlap(p: Procedure, boxes: Callable[[Scalar, int], Scalar], a: Scalar, b: Scalar) -> Scalar:
    """Return the intersection over the union, which is 0 if either box has no area."""

    def area(i: Scalar) -> Scalar:
        sides = (scalar.subtract(boxes(i, axis + 2), boxes(i, axis)) for axis in range(2))
        return p.let(scalar.multiply(*sides))

    def shared_side(axis: int) -> Scalar:
        low = scalar.maximum(boxes(a, axis), boxes(b, axis))
        high = scalar.minimum(boxes(a, axis + 2), boxes(b, axis + 2))
        return scalar.maximum(scalar.subtract(high, low), 0)

    first, second = area(a), area(b)
    shared = p.let(scalar.multiply(shared_side(0), shared_side(1)))
    ratio = scalar.divide(shared, scalar.subtract(scalar.add(first, second), shared))
    is_flat = scalar.logical_or(scalar.less_equal(first, 0), scalar.less_equal(second, 0))
    return scalar.select(is_flat, 0, ratio)


def keep_best(
    p: Procedure,
    count: Extent,
    limit: Extent,
    score: Callable[[Scalar], Scalar],
    competes: Callable[[Scalar], Scalar],
    hides: Callable[[Scalar, Scalar], Scalar],
    kept: Callable[[Scalar], Scalar],
    keep: Callable[[Scalar, Scalar], None],
) -> None:
    """Go through the boxes that compete, best first, and keep each that no kept one hides.

    `keep` puts a box in a place, from which `kept` reads it.
    """
    waiting = Heap(p, count, lambda i, j: outranks(scalar.less, score(j), score(i), i < j))
    with p.loop(count) as i, p.when(competes(i)):
        waiting.append(i)
    waiting.arrange()
    size = p.variable(0)
    with p.repeat_while(scalar.logical_and(waiting.size > 0, size.value < to_tir(limit))):
        box, rival = waiting.pop(), p.variable(0)
        with p.repeat_while(rival.value < size.value):
            rival.set(scalar.select(hides(box, kept(rival.value)), size.value, rival.value) + 1)
        with p.when(scalar.equal(rival.value, size.value)):  # it is one more if a rival hid it
            keep(size.value, box)
            size.set(size.value + 1)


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
            hides=lambda a, b: scalar.less(most_overlap, overlap(p, lambda *at: boxes[at], a, b)),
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
