"""Pooling over regions of interest."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from .....ir.checks import require_at_most
from .....ir.graph import Tensor, constant
from .....ir.operator import from_known, number
from .....runtime.errors import Error
from ....ops import elementwise as e
from ....ops import regions
from ....ops.arithmetic import affine
from ....ops.gathering import positions, within
from ....ops.movement import broadcast_to, concat, expand_dims, narrow, squeeze
from ....ops.reduction import widened
from ....ops.requirements import require_rank, require_shape
from ....ops.resizing import as_float
from ...common.operands import require_choice
from ..registry import converter
from .convolution import from_core, to_core

# Along one side of a bin. No image is so large, and a wild region would run for hours.
_MAX_SAMPLES = 4096


def _check(x: Tensor, rois: Tensor, columns: int, bins: Sequence[int]) -> None:
    require_rank(x, 4, exact=True)
    require_rank(rois, 2, "rois", exact=True)
    require_shape(rois, (rois.shape[0], columns), "rois")
    if len(bins) != 2 or min(bins) < 1:
        raise Error(f"the pooled shape is {list(bins)}; it must be 2 positive numbers")


def _images(indices: Tensor, x: Tensor) -> Tensor:
    return within(indices, x.shape[0] - 1, "a batch index", allowed=x.shape[0])


def _whole(x: Tensor, low: float, high: Tensor) -> Tensor:
    """Return floats as int64, between two bounds. NaN becomes the lower."""
    least = number(low, x.dtype)
    return e.cast(e.minimum(e.where(e.less(least, x), x, least), high), dtype="int64")


def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    transform, bins = coordinate_transformation_mode, (output_height, output_width)
    require_choice(transform, ("half_pixel", "output_half_pixel"), "coordinate_transformation_mode")
    require_choice(mode.lower(), ("avg", "max"), "mode")
    _check(x, rois, 4, bins)
    require_shape(batch_indices, rois.shape[:1], "batch_indices")
    require_at_most(1, x.shape[2] * x.shape[3], "the input is empty; it needs a pixel to sample")
    if not 0 <= sampling_ratio <= _MAX_SAMPLES:
        raise Error(f"sampling_ratio is {sampling_ratio}; it must be from 0 to {_MAX_SAMPLES}")
    corners = affine(widened(rois), spatial_scale, -0.5 if transform == "half_pixel" else 0)
    starts, ends = (narrow(corners, 1, row, 2, -1) for row in (1, 3))
    lengths = e.subtract(ends, starts)
    if transform != "half_pixel":
        lengths = e.maximum(lengths, number(1, lengths.dtype))
    sides = e.quotient(lengths, constant(bins, lengths.dtype))
    if sampling_ratio:
        counts = broadcast_to(number(sampling_ratio, "int64"), shape=sides.shape)
    else:
        counts = _whole(e.ceil(sides), 0, number(2**62, sides.dtype))
        counts = within(counts, _MAX_SAMPLES, "the side of a region's bin")
    operands = to_core(widened(x)), _images(batch_indices, x), starts, sides, counts
    pooled = regions.sample_boxes(*operands, bins=bins, averages=mode.lower() == "avg")
    return from_core(e.cast(pooled, dtype=x.dtype))


converter("RoiAlign")(partial(roi_align, coordinate_transformation_mode="output_half_pixel"))
converter("RoiAlign", since=16)(roi_align)


@converter("MaxRoiPool")
def max_roi_pool(
    x: Tensor, rois: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Tensor:
    _check(x, rois, 5, pooled_shape)
    wide = widened(rois)

    def corner(column: int) -> Tensor:
        """Halves round away from zero."""
        place = affine(expand_dims(narrow(wide, 1, column, 1), [2]), spatial_scale, 0)
        size = e.absolute(place)
        is_up = e.less_equal(number(0.5, wide.dtype), e.subtract(size, e.floor(size)))
        size = e.where(is_up, e.ceil(size), e.floor(size))
        return e.where(e.less(place, number(0, wide.dtype)), e.negative(size), size)

    tables = []
    for axis, bins in enumerate(pooled_shape):
        start, extent = corner(2 - axis), as_float(x.shape[2 + axis], wide.dtype)
        length = e.maximum(affine(e.subtract(corner(4 - axis), start), 1, 1), number(1, wide.dtype))
        side = e.quotient(length, number(bins, wide.dtype))
        counted = e.cast(positions((bins,), 0), dtype=wide.dtype)
        first = _whole(e.add(e.floor(e.multiply(counted, side)), start), 0, extent)
        end = _whole(e.add(e.ceil(e.multiply(affine(counted, 1, 1), side)), start), 0, extent)
        pixels = from_known(x.shape[2 + axis], "int64")  # as a float, it may have rounded up
        first, end = e.minimum(first, pixels), e.minimum(end, pixels)
        tables.append(concat(first, e.relu(e.subtract(end, first)), axis=1))
    batch = _whole(squeeze(narrow(wide, 1, 0, 1), [1]), -(2**31), number(2**31, wide.dtype))
    return from_core(regions.pool_boxes(to_core(x), _images(batch, x), *tables))
