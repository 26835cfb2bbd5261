"""Resize and Upsample. Positions are in float32, so that ties fall as in ONNX Runtime."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from .....runtime.errors import Error
from .....schedules.symbolic import Extent
from ....checks import require_at_most
from ....graph import FLOATS, Tensor
from ....ops import elementwise as e
from ....ops import resizing
from ....ops.arithmetic import affine
from ....ops.definition import normalize_axes, number
from ....ops.movement import arange, replaced, reshape
from ..operands import known_numbers, known_shape, require_choice
from ..registry import converter, unsupported

_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda place: e.ceil(affine(place, 1, -0.5)),
    "round_prefer_ceil": lambda place: e.floor(affine(place, 1, 0.5)),
    "floor": e.floor,
    "ceil": e.ceil,
}
_CROP = "tf_crop_and_resize"
_TRANSFORMS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
    *("align_corners", "asymmetric", _CROP),
)
# A scale on a dynamic extent must act as a fraction on every extent up to the first of these, and
# is tried up to the second.
_USUAL_EXTENT, _LONGEST_TRIED = 1 << 12, 1 << 20


@dataclass(frozen=True)
class _Stretch:
    """What happens to one axis. Without a `factor`, the scale is `new / old`."""

    old: Extent
    new: Extent
    factor: float | None = None

    @property
    def is_identity(self) -> bool:
        return self.new == self.old and self.factor in (None, 1)

    @property
    def scale(self) -> Tensor:
        if self.factor is None:
            return e.quotient(_float(self.new), _float(self.old))
        return _number(self.factor)


def _float(extent: Extent) -> Tensor:
    return resizing.as_float(extent, "float32")


def _number(value: float) -> Tensor:
    return number(value, "float32")


def _by_scales(x: Tensor, axes: Sequence[int], scales: Sequence[float]) -> dict[int, _Stretch]:
    if len(scales) != len(axes) or not all(0 < scale < 2**31 for scale in scales):
        raise Error(f"scales is {list(scales)}; for {x} it must be {len(axes)} positive numbers")
    return {
        axis: _Stretch(x.shape[axis], _scaled(x.shape[axis], scale), scale)
        for axis, scale in zip(axes, scales, strict=True)
    }


def _scaled(extent: Extent, scale: float) -> Extent:
    """Return the float32 product, rounded down."""
    if scale == int(scale):
        return extent * int(scale)
    if isinstance(extent, int):
        return int(np.float32(extent) * np.float32(scale))
    ratio = Fraction(scale).limit_denominator(_USUAL_EXTENT)
    tried = np.arange(_LONGEST_TRIED + 1)
    products = (tried.astype(np.float32) * np.float32(scale)).astype(np.int64)
    misses = np.flatnonzero(products != tried * ratio.numerator // ratio.denominator)
    longest = int(misses[0]) - 1 if misses.size else _LONGEST_TRIED
    if longest < _USUAL_EXTENT:
        raise unsupported(
            f"the scale {scale} rounds irregularly on the dynamic extent {extent}; "
            "fix the extent with --shape, or give sizes"
        )
    found = ("a scaled axis has ", extent, " cells")
    require_at_most(extent, longest, *found, f"; with the scale {scale} it may have {longest}")
    return extent * ratio.numerator // ratio.denominator


def _by_sizes(x: Tensor, axes: Sequence[int], sizes: Tensor, policy: str) -> dict[int, _Stretch]:
    require_choice(policy, ("stretch", "not_larger", "not_smaller"), "keep_aspect_ratio_policy")
    wanted = known_shape(sizes, "sizes")
    if len(wanted) != len(axes):
        raise Error(f"sizes is {list(wanted)}; for {x} it must be {len(axes)} numbers")
    stretches = {i: _Stretch(x.shape[i], new) for i, new in zip(axes, wanted, strict=True)}
    if policy == "stretch":
        return stretches
    pairs = [(s.old, s.new) for s in stretches.values()]
    fixed = [(old, new) for old, new in pairs if isinstance(old, int) and isinstance(new, int)]
    if len(fixed) < len(pairs) or not all(old for old, _ in fixed):
        raise unsupported(
            f"keep_aspect_ratio_policy is {policy!r} on a dynamic or empty extent of {x}; "
            "fix the extents with --shape"
        )
    ratios = [np.float32(new) / np.float32(old) for old, new in fixed]
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return {
        axis: _Stretch(old, math.floor(float(scale * np.float32(old)) + 0.5), float(scale))
        for axis, (old, _) in zip(axes, fixed, strict=True)
    }


def _positions(stretch: _Stretch, transform: str) -> Tensor:
    old, new, scale = stretch.old, stretch.new, stretch.scale
    if transform == "align_corners":
        return resizing.positions(old, new, scale, "align_corners")
    if transform == "asymmetric":
        return resizing.positions(old, new, scale, "asymmetric")
    place = resizing.positions(old, new, scale, "half_pixel")
    if transform == "tf_half_pixel_for_nn":
        return affine(place, 1, 0.5)
    if transform == "pytorch_half_pixel":
        return e.where(e.less(_number(1), _float(new)), place, _number(0))
    if transform == "half_pixel_symmetric":
        filled = e.quotient(_float(new), e.multiply(scale, _float(old)))
        return e.add(place, e.multiply(affine(_float(old), 0.5, 0), affine(filled, -1, 1)))
    return place


def _cropped_positions(stretch: _Stretch, start: float, end: float) -> Tensor:
    last = _float(stretch.old - 1)
    counted = e.cast(arange(length=stretch.new), dtype="float32")
    way = e.multiply(e.multiply(counted, e.subtract(_number(end), _number(start))), last)
    spread = e.add(e.quotient(way, _float(stretch.new - 1)), affine(last, start, 0))
    middle = affine(last, (start + end) / 2, 0)
    return e.where(e.less(_number(1), _float(stretch.new)), spread, middle)


def _crop(stretches: dict[int, _Stretch], roi: Tensor | None) -> dict[int, Tensor]:
    ends, count = [] if roi is None else known_numbers(roi, "roi"), len(stretches)
    if len(ends) != 2 * count:
        raise Error(f"roi is {ends}; {_CROP} needs {count} starts and then {count} ends")
    boxes = zip(stretches.items(), ends[:count], ends[count:], strict=True)
    return {
        axis: _cropped_positions(stretch, start, end)
        for (axis, stretch), start, end in boxes
        if not stretch.is_identity or (start, end) != (0, 1)
    }


def _extrapolated(x: Tensor, result: Tensor, places: dict[int, Tensor], value: float) -> Tensor:
    for axis, place in places.items():
        outside = e.logical_or(e.less(place, _number(0)), e.less(_float(x.shape[axis] - 1), place))
        outside = reshape(outside, shape=replaced((1,) * x.rank, axis, place.size))
        result = e.where(outside, number(value, x.dtype), result)
    return result


def _is_linear(x: Tensor, mode: str) -> bool:
    require_choice(mode, ("nearest", "linear"), "mode")
    if mode == "linear" and x.dtype not in FLOATS:
        raise unsupported(f"mode is 'linear' for an input of {x}; cast it to a float dtype")
    return mode == "linear"


def _given(operand: Tensor | None) -> Tensor | None:
    """Before opset 13, an operand is left out by making it empty."""
    return None if operand is None or operand.size == 0 else operand


@converter("Resize", since=11)
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,  # bears only on the cubic mode, which is refused
    exclude_outside: int = 0,  # of two cells, leaving one out is the same as clamping
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    transform, linear = coordinate_transformation_mode, _is_linear(x, mode)
    require_choice(transform, _TRANSFORMS, "coordinate_transformation_mode")
    require_choice(nearest_mode, _ROUNDINGS, "nearest_mode")
    require_choice(antialias, [0], "antialias")
    chosen = normalize_axes(axes, x.rank, "axes") or range(x.rank)
    scales, sizes = _given(scales), _given(sizes)
    if sizes and not scales:
        stretches = _by_sizes(x, chosen, sizes, keep_aspect_ratio_policy)
    elif sizes or not scales:
        raise Error(f"it has {'both' if sizes else 'neither of'} scales and sizes; give one")
    elif transform == _CROP:
        raise unsupported(f"runtimes disagree on the extents of {_CROP} with scales; give sizes")
    else:
        stretches = _by_scales(x, chosen, known_numbers(scales, "scales"))
    if transform == _CROP:
        places = _crop(stretches, roi)
    else:
        places = {i: _positions(s, transform) for i, s in stretches.items() if not s.is_identity}
    read = places if linear else {i: _ROUNDINGS[nearest_mode](p) for i, p in places.items()}
    result = resizing.resize(x, read, linear)
    return _extrapolated(x, result, places, extrapolation_value) if transform == _CROP else result


@converter("Upsample")
def upsample(x: Tensor, *, scales: Sequence[float], mode: str = "nearest") -> Tensor:
    linear, places = _is_linear(x, mode), {}
    for axis, stretch in _by_scales(x, range(x.rank), scales).items():
        if not stretch.is_identity:
            place = _positions(stretch, "asymmetric")
            # These opsets name no rounding. ONNX Runtime's is up when shrinking, and else down.
            rounded = e.ceil if scales[axis] < 1 else e.floor
            places[axis] = place if linear else rounded(place)
    return resizing.resize(x, places, linear)


@converter("Upsample", since=9)
@converter("Resize")
def upsample_by_operand(x: Tensor, scales: Tensor, *, mode: str = "nearest") -> Tensor:
    return upsample(x, scales=known_numbers(scales, "scales"), mode=mode)
