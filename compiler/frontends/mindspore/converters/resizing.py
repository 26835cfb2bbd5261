"""Resizing an `[N, H, W, C]` feature map."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from .....ir.graph import FLOATS, Tensor
from .....ir.operator import require_dtype
from .....ir.symbolic import Extent, Shape
from .....runtime.errors import Error
from ....ops import elementwise as e
from ....ops import resizing, sampling
from ....ops.arithmetic import affine
from ....ops.movement import replaced, reshape
from ....ops.requirements import non_negative, require_rank
from ...common.indices import counts
from ...common.operands import known_numbers
from ...common.unsupported import unsupported
from ..registry import chosen, converter

_ALIGNMENTS: tuple[resizing.Alignment, ...] = ("asymmetric", "align_corners", "half_pixel")
_NORMAL, _HALF_UP, _FLOOR = 0, 2, 3
_ROUNDINGS: dict[int, Callable[[Tensor], Tensor]] = {
    1: lambda place: e.ceil(affine(place, 1, -0.5)),
    _HALF_UP: lambda place: e.floor(affine(place, 1, 0.5)),
    _FLOOR: e.floor,
    4: e.ceil,
}
# With no more than this, the float32 product of a scale and any usual extent is exact.
_MAX_DENOMINATOR = 256


@converter("Resize")
def resize(
    x: Tensor,
    size: Tensor | None = None,
    *,
    method: int,
    new_height: int,
    new_width: int,
    preserve_aspect_ratio: bool,
    coordinate_transform_mode: int,
    cubic_coeff: float,
    exclude_outside: int,
    nearest_mode: int,
) -> Tensor:
    require_rank(x, 4, exact=True)
    kind = chosen(method, ("LINEAR", "NEAREST", "CUBIC"), "method")
    alignment = chosen(coordinate_transform_mode, _ALIGNMENTS, "coordinate_transform_mode")
    if preserve_aspect_ratio or (exclude_outside and kind == "CUBIC"):
        raise unsupported("preserve_aspect_ratio or exclude_outside is set; convert without them")
    sides = _sides(x, size) if size else non_negative((new_height, new_width), "the new size")
    places = {
        axis: _places(x.shape[axis], new, alignment)
        for axis, new in enumerate(sides, 1)
        if new != x.shape[axis]
    }
    if kind == "CUBIC":
        for axis, place in places.items():
            x = _cubic(x, axis, e.relu(place), cubic_coeff)
        return x
    if kind == "NEAREST":
        if nearest_mode == _NORMAL:
            nearest_mode = _HALF_UP if alignment == "align_corners" else _FLOOR
        rounded = chosen(nearest_mode, _ROUNDINGS, "nearest_mode")
        places = {axis: rounded(place) for axis, place in places.items()}
    return resizing.resize(x, places, linear=kind == "LINEAR")


def _sides(x: Tensor, size: Tensor) -> Shape:
    """Integers are extents, or one of them Caffe's zoom. Floats are scales."""
    is_scale = size.dtype in FLOATS
    given: Sequence[Any] = (
        known_numbers(size, "the scales") if is_scale else counts(size, "the size")
    )
    if len(given) == 1 and not is_scale:
        return non_negative(tuple((n - 1) * given[0] + 1 for n in x.shape[1:3]), "the new size")
    if len(given) not in (2, 4):
        raise Error(f"the size is {size}; it must hold 2 or 4 numbers")
    pair = given[1:3] if len(given) == 4 else given
    return tuple(map(_scaled, x.shape[1:3], pair) if is_scale else pair)


def _scaled(extent: Extent, scale: float) -> Extent:
    """Return the product, rounded to the nearest."""
    if not 0 < scale < 2**31:
        raise Error(f"a scale is {scale}; it must be positive")
    if isinstance(extent, int):
        return int(float(np.float32(scale) * np.float32(extent)) + 0.5)
    ratio = Fraction(scale)
    if ratio.denominator > _MAX_DENOMINATOR:
        raise unsupported(f"a dynamic extent is scaled by {scale}; fix it with --shape")
    return (extent * ratio.numerator + ratio.denominator // 2) // ratio.denominator


def _places(old: Extent, new: Extent, alignment: resizing.Alignment) -> Tensor:
    scale = e.quotient(resizing.as_float(new, "float32"), resizing.as_float(old, "float32"))
    return resizing.positions(old, new, scale, alignment)


def _cubic(x: Tensor, axis: int, place: Tensor, coefficient: float) -> Tensor:
    require_dtype(x, ["float32"], "the input of a cubic resize")
    resizing.require_resizable(axis, x.shape[axis], place.size)
    whole, distance = sampling.neighbours(place, 2)
    tables = sampling.clamped(whole, x.shape[axis]), sampling.cubic_weights(distance, coefficient)
    shape = replaced((1,) * x.rank, axis, whole.size)
    pixels, weights = (reshape(table, shape=shape) for table in tables)
    return sampling.blend(x, pixels, weights, axis=axis, taps=whole.shape[0], length=place.size)
