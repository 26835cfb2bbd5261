"""Slices as TensorFlow defines them, which TFLite, MindSpore Lite and NNRt follow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...ir.checks import require_at_most
from ...ir.graph import Tensor
from ...ir.operator import normalize_axes
from ...ir.symbolic import Extent, Shape, maximum
from ...runtime.errors import Error
from .arranging import select
from .movement import expand_dims, narrow, slice_axis
from .requirements import non_negative


class Masks(NamedTuple):
    """Bit `i` of each is for entry `i` of a strided slice."""

    begin: int
    end: int
    ellipsis: int
    new_axis: int
    shrink_axis: int


def slice_(x: Tensor, starts: Shape, sizes: Shape, axes: Sequence[int] | None = None) -> Tensor:
    """A size of -1 runs to the end. Nothing is clamped."""
    non_negative(starts, "input begin")
    if axes is None and len(starts) > x.rank:
        raise Error(f"input begin holds {len(starts)} values; x has only {x.rank} axes")
    along = normalize_axes(range(len(starts)) if axes is None else axes, x.rank, "axes")
    if not len(starts) == len(sizes) == len(along):
        found = f"{len(starts)}, {len(sizes)} and {len(along)}"
        raise Error(f"begin, size and axes hold {found} values; they must have one length")
    for axis, start, length in zip(along, starts, sizes, strict=True):
        length = maximum(x.shape[axis] - start, 0) if length == -1 else length
        require_at_most(0, length, "input size holds ", length, "; each must be -1 or more")
        x = window(x, axis, start, length, "begin and size")
    return x


def strided_slice(
    x: Tensor, starts: Shape, stops: Shape, steps: Sequence[int], masks: Masks
) -> Tensor:
    if not len(starts) == len(stops) == len(steps):
        found = f"{len(starts)}, {len(stops)} and {len(steps)}"
        raise Error(f"begin, end and strides hold {found} values; they must have one length")
    if 0 in steps:
        raise Error(f"input strides is {list(steps)}; each must be positive or negative")
    entries = (1 << len(steps)) - 1
    if (masks.ellipsis & entries).bit_count() > 1:
        raise Error(f"ellipsis_mask is {masks.ellipsis}; it must be 0 or a power of two")
    indexing = (entries & ~(masks.ellipsis | masks.new_axis)).bit_count()
    spare = x.rank - indexing
    if spare < 0:
        raise Error(f"begin, end and strides index {indexing} axes; x has only {x.rank}")
    axis = 0
    for i, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        bit = 1 << i
        if masks.ellipsis & bit:
            axis += spare
        elif masks.new_axis & bit:
            x = expand_dims(x, [axis])
            axis += 1
        elif masks.shrink_axis & bit:
            x = select(x, axis, start, f"begin[{i}]")
        else:
            first = None if masks.begin & bit else start
            last = None if masks.end & bit else stop
            x = slice_axis(x, axis, first, last, step)
            axis += 1
    return x


def window(x: Tensor, axis: int, start: Extent, length: Extent, names: str) -> Tensor:
    end, extent = start + length, x.shape[axis]
    require_at_most(end, extent, f"{names} reach ", end, f" on axis {axis}; x has only ", extent)
    return narrow(x, axis, start, length)
