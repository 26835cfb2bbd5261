"""Procedures that pick out elements, of which data decides how many there are."""

from __future__ import annotations

from ...ir import scalar
from ...ir.graph import Tensor
from ...ir.operator import Kind, operator
from ...ir.symbolic import Extent, product
from ...ir.te import Scalar, int64, to_tir
from .detection import keep_best, overlap
from .heaps import Heap, sorts_before
from .movement import unravel
from .procedures import Array, Procedure, procedure


@operator(Kind.OPAQUE)
def coordinates(mask: Tensor, *, count: Extent) -> Tensor:
    """The indices of the set elements, as `[rank, count]`. There must be just that many."""
    *outer, length = mask.shape

    def scan(p: Procedure, task: Scalar, mask: Array, found: Array) -> None:
        size = p.variable(0)
        with p.loop(product(outer)) as row:
            start = [p.let(index) for index in unravel(row, outer)]
            with p.loop(length) as i, p.when(mask[(*start, i)]):
                for axis, index in enumerate((*start, i)):
                    found[axis, size.value] = index
                size.set(size.value + 1)

    return procedure([mask], [Tensor("int64", (mask.rank, count))], 1, scan)[0]


@operator(Kind.OPAQUE)
def distinct_rows(x: Tensor, *, ordered: bool) -> tuple[Tensor, ...]:
    """Number the distinct rows of a matrix: from the least if `ordered`, or else as they appear.

    Return each one's first position and its count, both padded with zeros; the number of each row;
    and how many there are. NaNs are equal, and after every number.
    """
    rows, width = x.shape

    def group(
        p: Procedure,
        task: Scalar,
        x: Array,
        firsts: Array,
        counts: Array,
        numbers: Array,
        total: Array,
    ) -> None:
        def compare(a: Scalar, b: Scalar) -> Scalar:
            """Return -1, 0 or 1."""
            sign, column = p.variable(0), p.variable(0)
            is_tied = scalar.equal(sign.value, 0)
            with p.repeat_while(scalar.logical_and(is_tied, column.value < to_tir(width))):
                u, v = p.let(x[a, column.value]), p.let(x[b, column.value])
                after, before = (scalar.cast(sorts_before(*y), "int64") for y in ((v, u), (u, v)))
                sign.set(after - before)
                column.set(column.value + 1)
            return sign.value

        def precedes(a: Scalar, b: Scalar) -> Scalar:
            sign = compare(a, b)
            return scalar.select(scalar.equal(sign, 0), a < b, scalar.less(sign, 0))

        def enter(row: Scalar) -> None:
            numbers[row], firsts[size.value] = size.value, row
            size.set(size.value + 1)

        heap, leaders, size = Heap(p, rows, precedes), p.array("int64", [rows]), p.variable(0)
        with p.loop(rows) as i:
            heap.append(i)
            firsts[i] = counts[i] = int64(0)
        heap.arrange()
        leader = p.variable(0)
        with p.loop(rows) as i:
            row = heap.pop()
            differs = scalar.logical_not(scalar.equal(compare(row, leader.value), 0))
            with p.when(scalar.logical_or(scalar.equal(i, 0), differs)):
                leader.set(row)
                if ordered:
                    enter(row)
            leaders[row] = leader.value
        with p.loop(rows) as i:
            if not ordered:
                with p.when(scalar.equal(leaders[i], i)):
                    enter(i)
            number = p.let(numbers[leaders[i]])
            numbers[i], counts[number] = number, counts[number] + 1
        total[0] = size.value

    return procedure([x], [Tensor("int64", (n,)) for n in (rows, rows, rows, 1)], 1, group)


@operator(Kind.OPAQUE)
def surviving_boxes(
    corners: Tensor, scores: Tensor, competes: Tensor, max_overlap: Tensor, *, limit: Extent
) -> Tensor:
    """For each image and class, keep the best boxes that overlap no better kept one.

    `corners` is `[images, boxes, 4]`, low ones first. `scores` and `competes` are `[images,
    classes, boxes]`. The result is `[images, classes, limit]`, padded with -1.
    """
    images, classes, count = scores.shape

    def choose(
        p: Procedure,
        task: Scalar,
        corners: Array,
        scores: Array,
        competes: Array,
        most: Array,
        kept: Array,
    ) -> None:
        image, c = map(p.let, unravel(task, (images, classes)))

        def keep(place: Scalar, box: Scalar) -> None:
            kept[image, c, place] = box

        def corner(box: Scalar, side: int) -> Scalar:
            return corners[image, box, side]

        with p.loop(limit) as i:
            keep(i, int64(-1))
        keep_best(
            *(p, count, limit),
            score=lambda i: scores[image, c, i],
            competes=lambda i: competes[image, c, i],
            hides=lambda a, b: scalar.less(most[()], overlap(p, corner, a, b)),
            kept=lambda place: kept[image, c, place],
            keep=keep,
        )

    operands, result = [corners, scores, competes, max_overlap], (images, classes, limit)
    return procedure(operands, [Tensor("int64", result)], images * classes, choose)[0]
