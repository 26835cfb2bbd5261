"""Procedures that pick out elements, of which data decides how many there are."""

from __future__ import annotations

from ...ir import scalar
from ...ir.graph import Tensor
from ...ir.operator import Kind, operator
from ...ir.symbolic import Extent, product
from ...ir.te import Scalar, int64, to_tir
from .detection import keep_best
from .movement import unravel
from .procedures import Array, Procedure, procedure
from .sorting import SortBuffer, sort_key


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
        def enter(row: Scalar) -> None:
            numbers[row], firsts[size.value] = size.value, row
            size.set(size.value + 1)

        order, leaders, size = SortBuffer(p, rows), p.array("int64", [rows]), p.variable(0)
        with p.loop(rows) as i:
            order.append(int64(0), i)
            firsts[i] = counts[i] = int64(0)
        with p.loop(width) as column:  # from the last, since the sort is stable
            with p.loop(rows) as i:
                order.put(i, sort_key(x[order.item(i), to_tir(width - 1) - column]), order.item(i))
            order.sort()
        leader = p.variable(0)
        with p.loop(rows) as i:
            row, unlike = p.let(order.item(i)), p.variable(0)
            with p.loop(width) as column:
                keys = sort_key(x[row, column]), sort_key(x[leader.value, column])
                unlike.set(unlike.value | (keys[0] ^ keys[1]))
            differs = scalar.logical_not(scalar.equal(unlike.value, 0))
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
            corner=corner,
            most_overlap=most[()],
            kept=lambda place: kept[image, c, place],
            keep=keep,
        )

    operands, result = [corners, scores, competes, max_overlap], (images, classes, limit)
    return procedure(operands, [Tensor("int64", result)], images * classes, choose)[0]
