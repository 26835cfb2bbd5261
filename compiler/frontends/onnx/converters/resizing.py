"""Resize and Upsample. Positions are in float32, so that ties fall as in ONNX Runtime."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce as fold
from typing import TypeAlias

import numpy as np

from .....ir.checks import require_at_most
from .....ir.graph import FLOATS, Tensor
from .....ir.operator import normalize_axes, number
from .....ir.symbolic import Extent, ceil_div, estimate, maximum
from .....runtime.errors import Error
from ....evaluate import constant_value
from ....ops import elementwise as e
from ....ops import resizing, sampling
from ....ops.arithmetic import affine
from ....ops.arranging import select
from ....ops.movement import arange, concat, replaced, reshape, stack
from ....ops.reduction import reduce, widened
from ...common.operands import known_shape, require_choice
from ..registry import converter

# A float32 that is known now, or else only in the run.
_Number: TypeAlias = float | Tensor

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
_USUAL_EXTENT, _MAX_TRIED = 1 << 12, 1 << 20


@dataclass(frozen=True)
class _Stretch:
    """What happens to one axis. Without a `factor`, the scale is `new / old`."""

    old: Extent
    new: Extent
    factor: _Number | None = None

    @property
    def is_identity(self) -> bool:
        return self.new == self.old and self.factor in (None, 1)

    @property
    def scale(self) -> Tensor:
        if self.factor is None:
            return e.quotient(_float(self.new), _float(self.old))
        return _number(self.factor)

    def widened(self, reach: int) -> Extent:
        """Return a bound on the pixels that `reach` outputs span, if that is more."""
        if isinstance(self.factor, float):
            return max(math.ceil(reach / self.factor), reach)
        # With a factor, `new` may have been rounded up.
        doubled = 2 * self.new if self.factor is None else 2 * self.new - 1
        return maximum(ceil_div(2 * reach * self.old, maximum(doubled, 1)), reach)


def _float(extent: Extent) -> Tensor:
    return resizing.as_float(extent, "float32")


def _number(value: _Number) -> Tensor:
    return value if isinstance(value, Tensor) else number(value, "float32")


def _numbers(operand: Tensor, count: int, role: str) -> list[_Number]:
    """Return each element. Exporters join constants for the batch and channels to the others."""
    if operand.size != count:
        raise Error(f"{role} is {operand}; it must hold {count} numbers")
    if (value := constant_value(operand)) is not None:
        return list(map(float, value.flat))
    if operand.rank == 1 and (node := operand.made_by(concat)):
        return [x for part in node.inputs for x in _numbers(part, estimate(part.size), role)]
    flat = e.cast(reshape(operand, shape=(count,)), dtype="float32")
    return [select(flat, 0, i, role) for i in range(count)]


def _by_scales(x: Tensor, axes: Sequence[int], scales: Sequence[_Number]) -> dict[int, _Stretch]:
    if len(scales) != len(axes) or not all(isinstance(s, Tensor) or 0 < s < 2**31 for s in scales):
        raise Error(f"scales is {list(scales)}; for {x} it must be {len(axes)} positive numbers")
    factors = dict(zip(axes, scales, strict=True))
    new = {i: None if isinstance(s, Tensor) else _scaled(x.shape[i], s) for i, s in factors.items()}
    late = _scaled_in_run(x, {i: factors[i] for i in axes if new[i] is None}, 0)
    return {i: late.get(i) or _Stretch(x.shape[i], new[i] or 0, factors[i]) for i in axes}


def _scaled(extent: Extent, scale: float) -> Extent | None:
    """Return the float32 product, rounded down, or None if no integer formula gives it."""
    if scale == int(scale):
        return extent * int(scale)
    if isinstance(extent, int):
        return int(np.float32(extent) * np.float32(scale))
    ratio = Fraction(scale).limit_denominator(_USUAL_EXTENT)
    tried = np.arange(_MAX_TRIED + 1)
    products = (tried.astype(np.float32) * np.float32(scale)).astype(np.int64)
    misses = np.flatnonzero(products != tried * ratio.numerator // ratio.denominator)
    longest = int(misses[0]) - 1 if misses.size else _MAX_TRIED
    if longest < _USUAL_EXTENT:
        return None
    found = ("a scaled axis has ", extent, " pixels")
    require_at_most(extent, longest, *found, f"; with the scale {scale} it may have {longest}")
    return extent * ratio.numerator // ratio.denominator


def _scaled_in_run(x: Tensor, factors: dict[int, _Number], offset: float) -> dict[int, _Stretch]:
    """Scale some axes to extents that a kernel works out, rounding down after `offset` is added."""
    if not factors:
        return {}
    scales = stack([_number(factor) for factor in factors.values()], 0)
    products = affine(
        e.multiply(stack([_float(x.shape[i]) for i in factors], 0), scales), 1, offset
    )
    is_valid = e.logical_and(e.less(_number(0), scales), e.less(products, _number(2**62)))
    sizes = e.cast(e.where(is_valid, products, _number(-1)), dtype="int64")
    new = known_shape(sizes, "the list of scaled extents, with -1 for a bad scale,")
    return {i: _Stretch(x.shape[i], n, factors[i]) for i, n in zip(factors, new, strict=True)}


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
    if len(fixed) < len(pairs) or not all(old * new for old, new in fixed):
        choose = e.minimum if policy == "not_larger" else e.maximum
        shared = fold(choose, (stretch.scale for stretch in stretches.values()))
        return _scaled_in_run(x, dict.fromkeys(axes, shared), 0.5)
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
    if transform == "tf_half_pixel_for_nn":  # an axis that keeps its scale is not shifted
        return e.where(e.equal(scale, _number(1)), place, affine(place, 1, 0.5))
    if transform == "pytorch_half_pixel":
        return e.where(e.less(_number(1), _float(new)), place, _number(0))
    if transform == "half_pixel_symmetric":
        filled = e.quotient(_float(new), e.multiply(scale, _float(old)))
        return e.add(place, e.multiply(affine(_float(old), 0.5, 0), affine(filled, -1, 1)))
    return place


def _cropped_positions(stretch: _Stretch, start: Tensor, end: Tensor) -> Tensor:
    last = _float(stretch.old - 1)
    counted = e.cast(arange(length=stretch.new), dtype="float32")
    way = e.multiply(e.multiply(counted, e.subtract(end, start)), last)
    spread = e.add(e.quotient(way, _float(stretch.new - 1)), e.multiply(last, start))
    middle = e.multiply(last, affine(e.add(start, end), 0.5, 0))
    return e.where(e.less(_number(1), _float(stretch.new)), spread, middle)


def _crop(stretches: dict[int, _Stretch], roi: Tensor | None) -> dict[int, Tensor]:
    count = len(stretches)
    if roi is None or roi.size != 2 * count:
        raise Error(
            f"roi is {roi or 'missing'}; {_CROP} needs {count} starts and then {count} ends"
        )
    ends = _numbers(roi, 2 * count, "roi")
    boxes = zip(stretches.items(), ends[:count], ends[count:], strict=True)
    return {
        axis: _cropped_positions(stretch, _number(start), _number(end))
        for (axis, stretch), start, end in boxes
        if not stretch.is_identity or (start, end) != (0, 1)
    }


def _extrapolated(x: Tensor, result: Tensor, places: dict[int, Tensor], value: float) -> Tensor:
    for axis, place in places.items():
        outside = e.logical_or(e.less(place, _number(0)), e.less(_float(x.shape[axis] - 1), place))
        outside = reshape(outside, shape=replaced((1,) * x.rank, axis, place.size))
        result = e.where(outside, number(value, x.dtype), result)
    return result


@dataclass(frozen=True)
class _Filter:
    """How the pixels around a position are weighted."""

    mode: str
    antialias: bool = False
    exclude_outside: bool = False
    cubic_a: float = -0.75

    def apply(self, x: Tensor, stretches: dict[int, _Stretch], places: dict[int, Tensor]) -> Tensor:
        if not places:
            return x
        # With every axis listed, most turn out unchanged, and a pass for each reads fewer pixels.
        is_few = len(places) < min(x.rank, 4)
        if self.mode == "linear" and not self.antialias and is_few and x.dtype in FLOATS:
            return resizing.resize(x, places, linear=True)

        def priority(axis: int) -> int:
            """The innermost axis must gather, so it goes when the image is smallest."""
            shrinks = estimate(stretches[axis].new) < estimate(stretches[axis].old)
            return axis - 2 * x.rank if shrinks else -axis

        is_small = x.dtype in FLOATS or np.can_cast(x.dtype, "float32")
        result = (
            widened(x)
            if x.dtype in FLOATS
            else e.cast(x, dtype="float32" if is_small else "float64")
        )
        for axis in sorted(places, key=priority):
            result = self._along(result, axis, stretches[axis], places[axis])
        return sampling.saturated(result, x.dtype)

    def _along(self, x: Tensor, axis: int, stretch: _Stretch, place: Tensor) -> Tensor:
        resizing.require_resizable(axis, stretch.old, stretch.new)
        reach = 1 if self.mode == "linear" else 2
        whole, distance = sampling.neighbours(
            place, stretch.widened(reach) if self.antialias else reach
        )
        if self.antialias:
            distance = e.multiply(distance, e.minimum(stretch.scale, _number(1)))
        if self.mode == "linear":
            weights = sampling.linear_weights(distance)
        else:
            weights = sampling.cubic_weights(distance, self.cubic_a)
        if self.exclude_outside:
            weights = e.where(sampling.is_inside(whole, stretch.old), weights, _number(0))
        counts = e.logical_not(e.equal(weights, _number(0)))
        if self.antialias or self.exclude_outside:
            weights = e.quotient(weights, reduce(weights, axes=(0,), reducer="sum"))
        pixels = sampling.only_where(counts, sampling.clamped(whole, stretch.old))
        shape = replaced((1,) * x.rank, axis, pixels.size)
        tables = (reshape(table, shape=shape) for table in (pixels, e.cast(weights, dtype=x.dtype)))
        return sampling.blend(x, *tables, axis=axis, taps=pixels.shape[0], length=stretch.new)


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
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    transform = coordinate_transformation_mode
    require_choice(mode, ("nearest", "linear", "cubic"), "mode")
    require_choice(transform, _TRANSFORMS, "coordinate_transformation_mode")
    require_choice(nearest_mode, _ROUNDINGS, "nearest_mode")
    if antialias and mode == "nearest":
        raise Error("antialias is set and mode is 'nearest'; it must be 'linear' or 'cubic'")
    chosen = normalize_axes(axes, x.rank, "axes") or range(x.rank)
    scales, sizes = _given(scales), _given(sizes)
    if sizes and not scales:
        stretches = _by_sizes(x, chosen, sizes, keep_aspect_ratio_policy)
    elif sizes or not scales:
        raise Error(f"it has {'both' if sizes else 'neither of'} scales and sizes; give one")
    else:
        stretches = _by_scales(x, chosen, _numbers(scales, len(chosen), "scales"))
    if transform == _CROP:
        places = _crop(stretches, roi)
    else:
        places = {i: _positions(s, transform) for i, s in stretches.items() if not s.is_identity}
    if mode == "nearest":
        pixels = {axis: _ROUNDINGS[nearest_mode](place) for axis, place in places.items()}
        result = resizing.resize(x, pixels, linear=False)
    else:
        weighting = _Filter(mode, bool(antialias), bool(exclude_outside), cubic_coeff_a)
        result = weighting.apply(x, stretches, places)
    return _extrapolated(x, result, places, extrapolation_value) if transform == _CROP else result


@converter("Upsample")
def upsample(x: Tensor, *, scales: Sequence[_Number], mode: str = "nearest") -> Tensor:
    require_choice(mode, ("nearest", "linear"), "mode")
    stretches = _by_scales(x, range(x.rank), scales)
    places = {i: _positions(s, "asymmetric") for i, s in stretches.items() if not s.is_identity}
    if mode == "linear":
        return _Filter(mode).apply(x, stretches, places)
    # These opsets name no rounding. ONNX Runtime's is up when shrinking, and else down.
    pixels = {
        axis: e.where(e.less(stretches[axis].scale, _number(1)), e.ceil(place), e.floor(place))
        for axis, place in places.items()
    }
    return resizing.resize(x, pixels, linear=False)


@converter("Upsample", since=9)
@converter("Resize")
def upsample_by_operand(x: Tensor, scales: Tensor, *, mode: str = "nearest") -> Tensor:
    return upsample(x, scales=_numbers(scales, x.rank, "scales"), mode=mode)
