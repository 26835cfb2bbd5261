"""Pooling over regions whose size the data gives. Images are `[N, H, W, C]`."""

from __future__ import annotations

from functools import reduce as fold

from ...ir import scalar
from ...ir.graph import Tensor
from ...ir.operator import Kind, operator
from ...ir.symbolic import Extent
from ...ir.te import Scalar, dtype_of, to_tir
from .movement import unravel
from .procedures import Array, Procedure, procedure


@operator(Kind.OPAQUE)
def pool_boxes(x: Tensor, images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Return the largest pixel in each bin of each region, or 0 if the bin is empty.

    `rows` and `columns` are `[R, 2, bins]`: each bin's first pixel and its count, within `x`.
    """
    shape = (images.shape[0], rows.shape[2], columns.shape[2], x.shape[3])

    def row_of_bins(p: Procedure, task: Scalar, *arrays: Array) -> None:
        x, images, rows, columns, y = arrays
        r, i = unravel(task, shape[:2])
        with p.loop(shape[2]) as j:
            is_empty = scalar.equal(scalar.minimum(rows[r, 1, i], columns[r, 1, j]), 0)
            with p.loop(shape[3], independent=True) as c:
                y[r, i, j, c] = scalar.select(is_empty, 0, scalar.lowest(x.dtype))
            with p.loop(rows[r, 1, i]) as down, p.loop(columns[r, 1, j]) as across:
                row, column = p.let(rows[r, 0, i] + down), p.let(columns[r, 0, j] + across)
                with p.loop(shape[3], independent=True) as c:
                    y[r, i, j, c] = scalar.maximum(y[r, i, j, c], x[images[r], row, column, c])

    operands = [x, images, rows, columns]
    return procedure(operands, [Tensor(x.dtype, shape)], shape[0] * shape[1], row_of_bins)[0]


@operator(Kind.OPAQUE)
def sample_boxes(
    x: Tensor,
    images: Tensor,
    starts: Tensor,
    sides: Tensor,
    counts: Tensor,
    *,
    bins: tuple[int, int],
    averages: bool,
) -> Tensor:
    """Return the mean of bilinear samples in each bin, or else the largest of their terms.

    `starts` of the regions, `sides` of their bins and `counts` of samples are `[R, 2]`, rows first.
    """
    shape = (images.shape[0], *bins, x.shape[3])

    def row_of_bins(p: Procedure, task: Scalar, *arrays: Array) -> None:
        x, images, starts, sides, counts, y = arrays
        r, i = unravel(task, shape[:2])
        samples = p.let(scalar.cast(scalar.multiply(counts[r, 0], counts[r, 1]), x.dtype))

        def taps(axis: int, position: Scalar, sample: Scalar) -> list[tuple[Scalar, Scalar]]:
            side, count = sides[r, axis], scalar.cast(counts[r, axis], x.dtype)
            edge = scalar.multiply(scalar.cast(position, x.dtype), side)
            way = scalar.multiply(scalar.add(scalar.cast(sample, x.dtype), 0.5), side)
            place = scalar.add(scalar.add(starts[r, axis], edge), scalar.divide(way, count))
            return _two_pixels(p, p.let(place), x.shape[axis + 1])

        with p.loop(bins[1]) as j:
            lowest = scalar.select(scalar.equal(samples, 0), 0, scalar.lowest(x.dtype))
            with p.loop(shape[3], independent=True) as c:
                y[r, i, j, c] = scalar.constant(0, x.dtype) if averages else lowest
            with p.loop(counts[r, 0]) as down:
                rows = taps(0, i, down)
                with p.loop(counts[r, 1]) as across:
                    columns = taps(1, j, across)
                    corners = [
                        (row, column, p.let(scalar.multiply(a, b)))
                        for row, a in rows
                        for column, b in columns
                    ]
                    with p.loop(shape[3], independent=True) as c:
                        terms = [
                            scalar.multiply(x[images[r], row, column, c], weight)
                            for row, column, weight in corners
                        ]
                        combine = scalar.add if averages else scalar.maximum
                        y[r, i, j, c] = combine(y[r, i, j, c], fold(combine, terms))
            if averages:
                with p.loop(shape[3], independent=True) as c:
                    y[r, i, j, c] = scalar.divide(y[r, i, j, c], scalar.maximum(samples, 1))

    operands = [x, images, starts, sides, counts]
    return procedure(operands, [Tensor(x.dtype, shape)], shape[0] * shape[1], row_of_bins)[0]


def _two_pixels(p: Procedure, place: Scalar, extent: Extent) -> list[tuple[Scalar, Scalar]]:
    """Return the pixels around a position and their weights, which are 0 past a pixel outside."""
    dtype, last = dtype_of(place), to_tir(extent - 1)
    end = scalar.cast(to_tir(extent), dtype)
    counts = scalar.logical_and(scalar.less_equal(-1, place), scalar.less_equal(place, end))
    within = p.let(scalar.minimum(scalar.select(scalar.less(0, place), place, 0), end))
    low = p.let(scalar.minimum(scalar.cast(within, "int64"), last))
    share = scalar.subtract(within, scalar.cast(low, dtype))
    share = p.let(scalar.select(scalar.less(low, last), share, 0))
    high = p.let(scalar.minimum(scalar.add(low, 1), last))
    pairs = (low, scalar.subtract(1, share)), (high, share)
    return [(pixel, p.let(scalar.select(counts, weight, 0))) for pixel, weight in pairs]
