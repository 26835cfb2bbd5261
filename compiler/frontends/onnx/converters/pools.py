"""Pools, their inverse, and local response normalisation."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce as fold

from .....ir.checks import require_at_most
from .....ir.graph import Tensor
from .....ir.operator import from_known, number
from .....ir.problems import Window
from .....ir.symbolic import minimum, product
from .....runtime.errors import Error
from ....ops import convolution
from ....ops import elementwise as e
from ....ops.arithmetic import affine, power
from ....ops.gathering import positions, within
from ....ops.movement import narrow, pad, replaced, reshape
from ....ops.normalization import sliding_sum
from ....ops.reduction import mean, reduce, widened
from ....ops.requirements import non_negative, require_rank, require_shape
from ....ops.scatter import place_slices
from ...common.operands import known_shape, require_choice
from ..registry import converter
from .convolution import from_core, read_window, to_core

# Up to this many channels, LRN's sum is written out and fused. Real models sum 3 to 11.
_MAX_TAPS = 32


def _rounded(x: Tensor, window: Window, ceil_mode: int, auto_pad: str) -> Window:
    """The SAME modes fix the output's extents, whatever the rounding."""
    if ceil_mode and not auto_pad.startswith("SAME"):
        return convolution.ceil_padding(x.shape[2:], window)
    return window


@converter("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    output_count: int,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    storage_order: int = 0,
    strides: Sequence[int] = (),
) -> Sequence[Tensor]:
    window = read_window(x, kernel_shape, strides, dilations, pads, auto_pad)
    window, image = _rounded(x, window, ceil_mode, auto_pad), to_core(x)
    largest = convolution.max_pool(image, window=window)
    if output_count == 1:
        return [from_core(largest)]
    require_choice(storage_order, (0, 1), "storage_order")
    places = convolution.find_in_windows(image, largest, window=window)
    if storage_order:
        rest, places = places, number(0, "int32")
        for side in (from_known(extent, "int32") for extent in reversed(x.shape[2:])):
            rest, places = (
                e.quotient(rest, side),
                e.add(e.multiply(places, side), e.fmod(rest, side)),
            )
    channels, pixels = (from_known(n, "int64") for n in (x.shape[1], product(x.shape[2:])))
    plane = e.add(e.multiply(positions(x.shape, 0), channels), positions(x.shape, 1))
    indices = e.add(from_core(e.cast(places, dtype="int64")), e.multiply(plane, pixels))
    return from_core(largest), indices


@converter("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    window = read_window(x, kernel_shape, strides, (), pads, "NOTSET")
    require_shape(indices, x.shape, "I")
    if output_shape is None:
        sides = zip(
            x.shape[2:], window.strides, window.size, window.before, window.after, strict=True
        )
        image = [(n - 1) * step + size - lo - hi for n, step, size, lo, hi in sides]
        shape = non_negative((*x.shape[:2], *image), "the output's shape")
    else:
        require_shape(output_shape, (x.rank,), "output_shape")
        shape = known_shape(output_shape, "output_shape")
    size = product(shape)
    places, zero = within(indices, size - 1, "an index", allowed=size), number(0, x.dtype)
    flat = place_slices(zero, x, places, shape=(size,), axis=0, combiner="last")
    return reshape(flat, shape=shape)


@converter("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    stated = read_window(x, kernel_shape, strides, dilations, pads, auto_pad)
    window = _rounded(x, stated, ceil_mode, auto_pad)
    # ONNX's own cases count what ceil_mode adds to a dilated window with no pads. ONNX Runtime does
    # not, and neither counts it for any other window.
    padding = window if not any(pads) and max(stated.dilations) > 1 else stated
    counted = padding if count_include_pad else None
    return from_core(convolution.average_pool(to_core(x), window=window, counted=counted))


def _norm(x: Tensor, p: int, add_up: Callable[[Tensor], Tensor]) -> Tensor:
    if p < 1:
        raise Error(f"p is {p}; it must be positive")
    wide = widened(x)
    total = add_up(power(e.absolute(wide), number(p, wide.dtype)))
    root = e.sqrt(total) if p == 2 else power(total, number(1 / p, wide.dtype))
    return e.cast(root, dtype=x.dtype)


@converter("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    p: int = 2,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    window = read_window(x, kernel_shape, strides, dilations, pads, auto_pad)
    window = _rounded(x, window, ceil_mode, auto_pad)

    def add_up(terms: Tensor) -> Tensor:
        means = convolution.average_pool(terms, window=window, counted=window)
        return affine(means, math.prod(window.size), 0)

    return from_core(_norm(to_core(x), p, add_up))


def _image_axes(x: Tensor) -> tuple[int, ...]:
    require_rank(x, 2)
    return tuple(range(2, x.rank))


@converter("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return mean(x, _image_axes(x))


@converter("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return reduce(x, axes=_image_axes(x), reducer="max")


@converter("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return _norm(x, p, lambda terms: reduce(terms, axes=_image_axes(x), reducer="sum"))


@converter("LRN")
def local_response(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    require_rank(x, 2)
    require_at_most(1, size, f"size is {size}; it must be positive")
    wide = widened(x)
    total = _sum_nearby_channels(e.multiply(wide, wide), size)
    base = affine(total, alpha / size, bias)
    if bias > 0 and alpha >= 0 and beta != 0:  # these stay in float32, where `pow` does not
        scaled = e.multiply(wide, e.exp(affine(e.log(base), -beta, 0)))
    else:
        scaled = e.quotient(wide, power(base, number(beta, wide.dtype)))
    return e.cast(scaled, dtype=x.dtype)


def _sum_nearby_channels(x: Tensor, size: int) -> Tensor:
    channels, sides = x.shape[1], [(size - 1) // 2, size // 2]
    # Beyond the number of channels, a wider window adds only zeros.
    margins = [n if size <= _MAX_TAPS else minimum(n, channels) for n in sides]
    before, after = (replaced((0,) * x.rank, 1, n) for n in margins)
    padded = pad(x, before=before, after=after, mode="constant", value=0)
    if size <= _MAX_TAPS:
        return fold(e.add, (narrow(padded, 1, i, channels) for i in range(size)))
    return from_core(sliding_sum(to_core(padded), length=sum(margins) + 1))
