"""Interpolation as a weighted sum of pixels, from tables that say which pixels and how much."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...ir import scalar
from ...ir.checks import require_at_most
from ...ir.graph import FLOATS, INTEGERS, Tensor
from ...ir.operator import (
    Kind,
    common_dtype,
    compute,
    from_known,
    number,
    operator,
    reduce_axis,
    require_dtype,
)
from ...ir.symbolic import Extent, broadcast_indices, product
from ...ir.te import Scalar, to_tir
from . import elementwise as e
from .arithmetic import affine, clip
from .movement import arange, expand_dims, replaced, reshape
from .resizing import as_float

_MAX_PIXELS = 2**31 - 1  # they are counted in int32


@operator(Kind.ANCHOR)
def blend(
    x: Tensor, pixels: Tensor, weights: Tensor, *, axis: int, taps: Extent, length: Extent
) -> Tensor:
    """Along `axis`, element `i` is the sum over `taps` of a weight times the `x` at a pixel.

    The tables have tap `k` at `k * length + i`, and broadcast along the other axes. A negative
    pixel adds nothing, and any other is within `x`.
    """
    common_dtype(x, weights)
    require_dtype(x, FLOATS)

    def element(*at: Scalar) -> Scalar:
        tap = reduce_axis(taps)
        entry = replaced(at, axis, tap.var * to_tir(length) + at[axis])
        pixel, weight = (
            table[broadcast_indices(table.shape, entry)] for table in (pixels, weights)
        )
        term = scalar.multiply(x[replaced(at, axis, scalar.maximum(pixel, 0))], weight)
        return scalar.reduce("sum", scalar.select(scalar.less(pixel, 0), 0, term), [tap])

    return compute(replaced(x.shape, axis, length), x.dtype, element)


@dataclass(frozen=True)
class Taps:
    """For positions `[..., n]` on one axis: int32 pixels and their weights, as `[..., taps, n]`."""

    pixels: Tensor
    weights: Tensor


def neighbours(place: Tensor, reach: Extent) -> tuple[Tensor, Tensor]:
    """Return the `reach` whole numbers on each side of positions, and how far away they are."""
    steps = e.add(arange(length=2 * reach), from_known(1 - reach, "int64"))
    offsets, place = expand_dims(e.cast(steps, dtype=place.dtype), [1]), expand_dims(place, [-2])
    whole = e.floor(place)
    return e.add(whole, offsets), e.absolute(e.subtract(offsets, e.subtract(place, whole)))


def linear_weights(distance: Tensor) -> Tensor:
    return e.relu(affine(distance, -1, 1))


def cubic_weights(distance: Tensor, a: float) -> Tensor:
    """Keys's kernel, in factors, so that it is exactly 0 at distances of 1 and from 2 on."""
    d = e.minimum(distance, number(2, distance.dtype))
    near = affine(e.multiply(affine(d, a + 2, -1), d), 1, -1)
    far = affine(e.multiply(affine(d, 1, -2), affine(d, 1, -2)), a, 0)
    return e.multiply(affine(d, 1, -1), e.where(e.less(d, number(1, d.dtype)), near, far))


def clamped(place: Tensor, extent: Extent) -> Tensor:
    """Return the nearest int32 pixel of an axis to each whole float. NaN becomes the first."""
    zero = number(0, place.dtype)
    within = e.minimum(e.where(e.less(zero, place), place, zero), as_float(extent, place.dtype))
    return e.minimum(e.cast(within, dtype="int32"), from_known(extent - 1, "int32"))


def is_inside(place: Tensor, extent: Extent) -> Tensor:
    above = e.less_equal(number(0, place.dtype), place)
    return e.logical_and(above, e.less(place, as_float(extent, place.dtype)))


def only_where(condition: Tensor, pixels: Tensor) -> Tensor:
    return e.where(condition, pixels, number(-1, "int32"))


def joined(outer: Tensor, inner: Tensor, extent: Extent) -> Tensor:
    """Return the row-major pixel of two axes, or a negative one if either is negative."""
    flat = e.add(e.multiply(outer, from_known(extent, "int32")), inner)
    return only_where(e.less_equal(number(0, "int32"), e.minimum(outer, inner)), flat)


def as_rows(image: Tensor) -> Tensor:
    """Return `[N, ..., C]` as `[N, pixels, C]`."""
    pixels = product(image.shape[1:-1])
    found = ("the feature map has ", pixels, " pixels")
    require_at_most(1, pixels, *found, "; there must be one to sample")
    require_at_most(pixels, _MAX_PIXELS, *found, f"; at most {_MAX_PIXELS} can be sampled")
    return reshape(image, shape=(image.shape[0], pixels, image.shape[-1]))


def interpolate(image: Tensor, by_axis: Sequence[Taps]) -> Tensor:
    """Sample `[N, ..., C]` to `[N, n, C]`, by taps `[N, taps, n]` for each axis of the image."""
    first, *others = by_axis
    pixels, weights = first.pixels, first.weights
    images, count, length = pixels.shape
    for taps, extent in zip(others, image.shape[2:-1], strict=True):
        count *= taps.pixels.shape[1]
        pixels = joined(expand_dims(pixels, [2]), expand_dims(taps.pixels, [1]), extent)
        weights = e.multiply(expand_dims(weights, [2]), expand_dims(taps.weights, [1]))
        pixels, weights = (reshape(x, shape=(images, count, length)) for x in (pixels, weights))
    tables = (
        reshape(table, shape=(images, count * length, 1))
        for table in (pixels, e.cast(weights, dtype=image.dtype))
    )
    return blend(as_rows(image), *tables, axis=1, taps=count, length=length)


def saturated(x: Tensor, dtype: str) -> Tensor:
    """Return interpolated floats in the image's dtype: integers round to even, and saturate."""
    if dtype in INTEGERS:
        # The largest 64-bit integers round up as floats, to beyond their range.
        limits = np.iinfo(dtype)
        highest = float(limits.max) if limits.bits < 64 else np.nextafter(float(limits.max), 0)
        x = clip(e.round_to_even(x), limits.min, highest)
    return e.cast(x, dtype=dtype)
