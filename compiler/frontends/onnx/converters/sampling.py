"""Operators that read an image at positions that data gives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .....ir.graph import FLOATS, Tensor
from .....ir.operator import number
from .....ir.problems import POINTWISE
from .....ir.symbolic import Extent, format_shape, maximum, product
from .....runtime.errors import Error
from ....ops import convolution, sampling
from ....ops import elementwise as e
from ....ops.arithmetic import affine
from ....ops.gathering import pick, positions
from ....ops.movement import broadcast_to, expand_dims, narrow, reshape, transpose
from ....ops.reduction import widened
from ....ops.requirements import divided, require_rank, require_shape
from ....ops.resizing import as_float
from ....ops.sampling import Taps
from ...common.operands import known_shape, require_choice
from ..registry import converter
from .convolution import biased, filter_window, from_core, to_core

_CUBIC_A = -0.75  # GridSample has no attribute for it


def _indices(whole: Tensor, extent: Extent, padding: str, align_corners: int = 0) -> Tensor:
    """Return the pixel that each whole position reads, which is negative for a zero."""
    if padding == "reflection":
        period = as_float(
            maximum(2 * (extent - 1), 1) if align_corners else 2 * extent, whole.dtype
        )
        phase = e.subtract(whole, e.multiply(e.floor(e.quotient(whole, period)), period))
        whole = e.minimum(phase, e.subtract(affine(period, 1, 0 if align_corners else -1), phase))
    pixels = sampling.clamped(whole, extent)
    if padding == "zeros":
        return sampling.only_where(sampling.is_inside(whole, extent), pixels)
    return pixels


def _unnormalized(share: Tensor, extent: Extent, padding: str, align_corners: int) -> Tensor:
    side = as_float(extent - 1 if align_corners else extent, share.dtype)
    doubled = e.multiply(affine(share, 1, 1), side)
    place = affine(doubled if align_corners else affine(doubled, 1, -1), 0.5, 0)
    if padding != "border":
        return place
    # Further out nothing changes, and an infinity would make the weights NaN.
    return e.minimum(e.maximum(place, number(-2, place.dtype)), as_float(extent + 1, place.dtype))


@converter("GridSample", since=20)
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    require_choice(mode, ("nearest", "linear", "cubic"), "mode")
    require_choice(padding_mode, ("zeros", "border", "reflection"), "padding_mode")
    require_rank(x, 3)
    require_rank(grid, x.rank, "grid", exact=True)
    (images, channels, *image), wanted = x.shape, grid.shape[1:-1]
    require_shape(grid, (images, *wanted, len(image)), "grid")
    points = reshape(widened(grid), shape=(images, product(wanted), len(image)))
    by_axis = []
    for axis, extent in enumerate(image):
        share = reshape(narrow(points, 2, len(image) - 1 - axis, 1), shape=points.shape[:2])
        place = _unnormalized(share, extent, padding_mode, align_corners)
        if mode == "nearest":
            whole = weights = e.round_to_even(place)
        elif mode == "linear":
            whole, distance = sampling.neighbours(place, 1)
            weights = sampling.linear_weights(distance)
        else:
            whole, distance = sampling.neighbours(place, 2)
            weights = sampling.cubic_weights(distance, _CUBIC_A)
        by_axis.append(Taps(_indices(whole, extent, padding_mode, align_corners), weights))
    if mode == "nearest":
        samples = _nearest(to_core(x), [taps.pixels for taps in by_axis])
    else:
        wide = widened(x) if x.dtype in FLOATS else e.cast(x, dtype="float64")
        samples = sampling.saturated(sampling.interpolate(to_core(wide), by_axis), x.dtype)
    return from_core(reshape(samples, shape=(images, *wanted, channels)))


def _nearest(image: Tensor, by_axis: Sequence[Tensor]) -> Tensor:
    pixels = by_axis[0]
    for inner, extent in zip(by_axis[1:], image.shape[2:-1], strict=True):
        pixels = sampling.joined(pixels, inner, extent)
    at = positions(pixels.shape, 0), e.cast(e.relu(pixels), dtype="int64")
    is_outside = expand_dims(e.less(pixels, number(0, "int32")), [2])
    return e.where(is_outside, number(0, image.dtype), pick(sampling.as_rows(image), at))


@converter("GridSample")
def grid_sample_by_old_names(
    x: Tensor, grid: Tensor, *, mode: str = "bilinear", **others: Any
) -> Tensor:
    return grid_sample(x, grid, mode=mode.removeprefix("bi"), **others)


@converter("AffineGrid")
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    shape = known_shape(size, "size")
    if len(shape) not in (4, 5):
        raise Error(f"size is {format_shape(shape)}; it must hold 4 or 5 numbers")
    image, count, wide = shape[2:], len(shape) - 2, widened(theta)
    require_shape(theta, (shape[0], count, count + 1), "theta")

    def column(index: int) -> Tensor:
        return reshape(narrow(wide, 2, index, 1), shape=(theta.shape[0], *(1,) * count, count))

    grid = column(count)
    for axis, extent in enumerate(image):
        counted = e.cast(positions((*image, 1), axis), dtype=wide.dtype)
        gaps = as_float(maximum(extent - 1, 1) if align_corners else extent, wide.dtype)
        share = affine(e.quotient(affine(counted, 2, 0 if align_corners else 1), gaps), 1, -1)
        grid = e.add(grid, e.multiply(share, column(count - 1 - axis)))
    return e.cast(grid, dtype=theta.dtype)


@converter("DeformConv")
def deformable_conv(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **geometry: Any,
) -> Tensor:
    """Sample each pixel's taps into a row of their own, and convolve along those rows."""
    window = filter_window(x, weight, **geometry)
    if offset_group < 1:
        raise Error(f"offset_group is {offset_group}; it must be positive")
    (images, channels, *image), core = x.shape, to_core(widened(x))
    pixels, taps, count = convolution.output_shape(core, window), math.prod(window.size), len(image)
    depth = divided(channels, offset_group, "the channels")
    points = (images, *pixels, *window.size, offset_group)
    row = (images, product(points[1:]))

    def by_point(table: Tensor, role: str, numbers: int) -> list[Tensor]:
        require_shape(table, (images, offset_group * taps * numbers, *pixels), role)
        split = reshape(
            widened(table), shape=(images, offset_group, taps, numbers, product(pixels))
        )
        turned = transpose(split, order=(0, 3, 4, 2, 1))
        return [reshape(narrow(turned, 1, i, 1), shape=points) for i in range(numbers)]

    by_axis = []
    for axis, shift in enumerate(by_point(offset, "offset", count)):
        pixel, tap = (e.cast(positions(points, i + axis), dtype=core.dtype) for i in (1, 1 + count))
        start = e.subtract(
            affine(pixel, window.strides[axis], 0), as_float(window.before[axis], core.dtype)
        )
        place = e.add(e.add(start, affine(tap, window.dilations[axis], 0)), shift)
        whole, distance = sampling.neighbours(reshape(place, shape=row), 1)
        by_axis.append(
            Taps(_indices(whole, image[axis], "zeros"), sampling.linear_weights(distance))
        )
    # The offset groups are one more axis of the image, with a single tap that holds the mask.
    groups = broadcast_to(e.cast(positions(points, len(points) - 1), dtype="int32"), shape=points)
    factors = (
        by_point(mask, "mask", 1)[0] if mask else broadcast_to(number(1, core.dtype), shape=points)
    )
    by_axis.append(Taps(*(reshape(t, shape=(images, 1, row[1])) for t in (groups, factors))))
    samples = sampling.interpolate(
        reshape(core, shape=(images, *image, offset_group, depth)), by_axis
    )
    rows = reshape(samples, shape=(images, product(pixels), taps, channels))
    filters = reshape(to_core(widened(weight)), shape=(weight.shape[0], 1, taps, weight.shape[1]))
    sums = convolution.convolve(rows, filters, replace(POINTWISE, size=(1, taps)), group)
    result = reshape(sums, shape=(images, *pixels, weight.shape[0]))
    return e.cast(biased(result, bias and widened(bias)), dtype=x.dtype)
