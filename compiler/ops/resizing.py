"""Resizing: a short table of input positions for each axis, and one operator that reads there."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal

from ...ir import scalar
from ...ir.checks import require_at_most
from ...ir.graph import FLOATS, Tensor
from ...ir.operator import Kind, compute, from_known, number, operator, require_dtype
from ...ir.symbolic import Extent, broadcast_indices, minimum
from ...ir.te import Scalar, to_tir
from . import elementwise as e
from .arithmetic import affine
from .movement import arange, replaced, reshape
from .reduction import widened

Alignment = Literal["asymmetric", "align_corners", "half_pixel"]

# float32 positions are whole numbers up to here, so that none can round to beyond the input.
_MAX_AXIS = 1 << 24


def as_float(extent: Extent, dtype: str) -> Tensor:
    if isinstance(extent, int):
        return number(extent, dtype)
    return e.cast(from_known(extent, "int64"), dtype=dtype)


def positions(old: Extent, new: Extent, scale: Tensor, alignment: Alignment) -> Tensor:
    """Return where each of `new` outputs lies among `old` inputs, in the dtype of `scale`."""
    dtype = scale.dtype
    counted = e.cast(arange(length=new), dtype=dtype)
    if alignment == "align_corners":
        gaps = e.maximum(as_float(new - 1, dtype), number(1, dtype))
        return e.quotient(e.multiply(counted, as_float(old - 1, dtype)), gaps)
    centre = 0.5 if alignment == "half_pixel" else 0
    return affine(e.quotient(affine(counted, 1, centre), scale), 1, -centre)


def require_resizable(axis: int, old: Extent, new: Extent) -> None:
    found = (f"axis {axis} has ", old, " pixels")
    require_at_most(minimum(new, 1), old, *found, "; there must be one to resize")
    require_at_most(old, _MAX_AXIS, *found, f"; at most {_MAX_AXIS} can be resized")


def resize(x: Tensor, places: Mapping[int, Tensor], linear: bool) -> Tensor:
    """Read `x` at a list of float positions on each of some axes, which are clamped to it.

    With `linear` the two pixels around a position are blended; without, it must be a whole number.
    """
    tables = []
    for axis, place in places.items():
        old, (new,) = x.shape[axis], place.shape
        require_resizable(axis, old, new)
        zero = number(0, place.dtype)
        # Unlike a maximum, this makes a NaN into a valid index.
        place = e.minimum(e.where(e.less(zero, place), place, zero), as_float(old - 1, place.dtype))
        table = place if linear else e.cast(place, dtype="int32")
        tables.append(reshape(table, shape=replaced((1,) * x.rank, axis, new)))
    axes = list(places)
    slots = tuple(axes.index(axis) if axis in places else None for axis in range(x.rank))
    return resample(x, *tables, slots=slots) if tables else x


@operator(Kind.INDEX)
def resample(x: Tensor, *tables: Tensor, slots: tuple[int | None, ...]) -> Tensor:
    """Read axis `i` at the positions in `tables[slots[i]]`, which lie along that axis too.

    Every position is within `x`. An integer picks a pixel, and a float blends two.
    """
    chosen = {axis: tables[slot] for axis, slot in enumerate(slots) if slot is not None}
    blends = any(table.dtype in FLOATS for table in tables)
    if blends:
        require_dtype(x, FLOATS, "the input of a linear resize")
    source = widened(x) if blends else x

    def element(*at: Scalar) -> Scalar:
        pixels, blended = list(at), []
        for axis, table in chosen.items():
            place = table[broadcast_indices(table.shape, at)]
            pixels[axis] = low = scalar.cast(place, "int32")
            if table.dtype in FLOATS:
                last = scalar.cast(to_tir(x.shape[axis] - 1), "int32")
                share = scalar.subtract(place, scalar.cast(low, table.dtype))
                high = scalar.minimum(scalar.add(low, 1), last)
                blended.append((axis, high, scalar.cast(share, source.dtype)))
        return scalar.cast(_blend(source, pixels, blended), x.dtype)

    shape = [chosen.get(axis, x).shape[axis] for axis in range(x.rank)]
    return compute(shape, x.dtype, element)


def _blend(
    x: Tensor, pixels: Sequence[Scalar], blended: Sequence[tuple[int, Scalar, Scalar]]
) -> Scalar:
    """Mix the element at `pixels` with, on each blended axis, a share of the next one."""
    if not blended:
        return x[pixels]
    (axis, high, share), *rest = blended
    first, second = _blend(x, pixels, rest), _blend(x, replaced(pixels, axis, high), rest)
    kept = scalar.subtract(1, share)
    return scalar.add(scalar.multiply(first, kept), scalar.multiply(second, share))
