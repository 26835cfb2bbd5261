"""Transposed convolution, as an ordinary one whose results are then put in their places.

Input pixel `i` adds its product with tap `p` to the output pixel `i * stride + p * dilation -
before`. A window's `before` and `after` are cut from the ends of the result, and a negative `after`
extends it. No zeros are put between the pixels or the taps, so no arithmetic is wasted.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ...ir import scalar
from ...ir.checks import require_at_most, require_equal
from ...ir.graph import Tensor
from ...ir.operator import Kind, common_dtype, compute, operator, reduce_axis
from ...ir.problems import Window
from ...ir.symbolic import Shape, ceil_div, maximum, product
from ...ir.te import Scalar, as_divisor, int64, to_tir
from .convolution import convolve, require_groups
from .elementwise import cast, multiply
from .movement import broadcast_to, expand_dims, narrow, pad, reshape, strided_view, transpose
from .quantized import integer_convolve
from .reduction import widened

# With a larger stride, a run of taps fills enough of a vector.
_MAX_PHASES = 4


def convolve_transposed(
    x: Tensor,
    weight: Tensor,
    window: Window,
    groups: int = 1,
    zeros: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Spread `x [N, ..., C]` with `weight [O, ..., C / groups]`, which is not flipped.

    With `zeros`, the zero points of `x` and of `weight`, both are 8-bit and the result is int32.
    """
    _check(x, weight, window, groups)
    dtype = "int32" if zeros else common_dtype(x, weight)
    x, weight, count = widened(x), widened(weight), len(window.size)
    if weight.shape[0] == groups and weight.shape[-1] == 1 and not zeros:
        by_tap = transpose(weight, order=(*range(1, count + 2), 0))
        taps = reshape(by_tap, shape=(math.prod(window.size), groups))
        return cast(spread_each_channel(x, taps, window=window), dtype=dtype)

    def convolved(phases: tuple[int, ...], part: Window) -> Tensor:
        filters = _filters(weight, groups, phases)
        if not zeros:
            return convolve(x, filters, part, groups)
        zero = zeros[1]
        if zero.size != 1:
            each = broadcast_to(zero, shape=(weight.shape[0], *phases, 1))
            zero = _filters(each, groups, phases)
        return integer_convolve(x, zeros[0], filters, zero, part, groups)

    geometry = zip(window.size, window.strides, window.dilations, strict=True)
    if all(stride == 1 or (dilation == 1 and k % stride == 0) for k, stride, dilation in geometry):
        part = _phase_window(window)
        result = _interleave(convolved(window.strides, part), window.strides, groups)
        return cast(_crop(result, x.shape[1:-1], window, part), dtype=dtype)
    ones, nothing = (1,) * count, (0,) * count
    products = convolved(window.size, Window(ones, ones, ones, nothing, nothing))
    apart = (*products.shape[:-1], groups, math.prod(window.size), weight.shape[0] // groups)
    return cast(overlap_add(reshape(products, shape=apart), window=window), dtype=dtype)


def _check(x: Tensor, weight: Tensor, window: Window, groups: int) -> None:
    outputs, channels = weight.shape[0], weight.shape[-1] * groups
    require_groups(outputs, groups)
    found = ("the input has ", x.shape[-1], " channels; weight needs ", channels)
    require_equal(x.shape[-1], channels, *found)
    for axis, extent in enumerate(_output_shape(x.shape[1:-1], window)):
        require_at_most(1, x.shape[axis + 1], f"spatial axis {axis} is empty; it needs a pixel")
        found_extent = (f"spatial axis {axis} of the result has ", extent, " pixels")
        require_at_most(1, extent, *found_extent, "; the padding must leave at least 1")


def _output_shape(image: Shape, window: Window) -> Shape:
    geometry = zip(image, window.strides, window.spans, window.before, window.after, strict=True)
    return tuple((n - 1) * step + span - lo - hi for n, step, span, lo, hi in geometry)


def _filters(weight: Tensor, groups: int, phases: tuple[int, ...]) -> Tensor:
    """Make filters of every `phases`th tap, flipped, in the order group, phase, channel."""
    outputs, *size, depth = weight.shape
    size = [k // phase for k, phase in zip(size, phases, strict=True)]
    pairs = [n for pair in zip(size, phases, strict=True) for n in pair]
    split = reshape(weight, shape=(groups, outputs // groups, *pairs, depth))
    tap_axes = range(2, split.rank - 1, 2)
    for axis, k in zip(tap_axes, size, strict=True):
        split = narrow(split, axis, k - 1, k, -1) if k != 1 else split
    order = (0, *(axis + 1 for axis in tap_axes), 1, *tap_axes, split.rank - 1)
    shape = (outputs * math.prod(phases), *size, depth)
    return reshape(transpose(split, order=order), shape=shape)


def _phase_window(window: Window) -> Window:
    """Return the convolution that makes each block of `strides` outputs that is not cut off."""
    size = tuple(k // stride for k, stride in zip(window.size, window.strides, strict=True))

    def padding(cuts: Shape) -> Shape:
        geometry = zip(size, window.dilations, window.strides, cuts, strict=True)
        return tuple(maximum((k - 1) * d - cut // stride, 0) for k, d, stride, cut in geometry)

    strides = (1,) * len(size)
    return Window(size, strides, window.dilations, padding(window.before), padding(window.after))


def _interleave(blocks: Tensor, strides: tuple[int, ...], groups: int) -> Tensor:
    """Move the phases from the channels into the image, which stays channels last."""
    if set(strides) == {1}:
        return blocks
    images, *image, depth = blocks.shape
    channels, count = depth // math.prod(strides), len(strides)
    split = reshape(blocks, shape=(images, *image, groups, *strides, channels // groups))
    pairs = [axis for i in range(1, count + 1) for axis in (i, i + count + 1)]
    placed = transpose(split, order=(0, *pairs, count + 1, split.rank - 1))
    larger = [n * stride for n, stride in zip(image, strides, strict=True)]
    return reshape(placed, shape=(images, *larger, channels))


def _crop(result: Tensor, image: Shape, window: Window, part: Window) -> Tensor:
    geometry = zip(window.before, window.strides, part.spans, part.before, strict=True)
    starts = [cut - (span - 1 - padded) * stride for cut, stride, span, padded in geometry]
    shape = (result.shape[0], *_output_shape(image, window), result.shape[-1])
    return strided_view(result, starts=(0, *starts, 0), steps=(1,) * result.rank, shape=shape)


@operator(Kind.ANCHOR)
def overlap_add(products: Tensor, *, window: Window) -> Tensor:
    """Sum, for each output, the `products [N, ..., groups, taps, O / groups]` that land on it."""
    images, *image, groups, _, depth = products.shape

    def element(*at: Scalar) -> Scalar:
        axes, pixels, lands, tap = [], [], [], int64(0)
        for axis, n in enumerate(image):
            counter, pixel, offset, conditions = _landing(window, axis, at[axis + 1])
            axes.append(counter)
            pixels.append(pixel)
            lands += [*conditions, pixel >= 0, pixel < to_tir(n)]
            tap = tap * to_tir(window.size[axis]) + offset
        group, channel = at[-1] // as_divisor(depth), at[-1] % as_divisor(depth)
        term = products[(at[0], *pixels, group, tap, channel)]
        return scalar.reduce("sum", scalar.guarded(scalar.all_of(lands), term, 0), axes)

    shape = (images, *_output_shape(tuple(image), window), groups * depth)
    return compute(shape, products.dtype, element)


def overlap_add_planes(x: Tensor, window: Window) -> Tensor:
    """As `overlap_add`, from `[planes, taps, ...]` to `[planes, ...]`.

    With a small stride along the width, each phase is summed apart, so that its loads are vectors.
    """
    (planes, taps, *image), size, stride = x.shape, window.size[-1], window.strides[-1]
    if not isinstance(size, int) or window.dilations[-1] != 1 or not 1 < stride <= _MAX_PHASES:
        spread = reshape(x, shape=(planes, 1, taps, 1, *image))
        sums = overlap_add(
            transpose(spread, order=(0, *range(4, spread.rank), 1, 2, 3)), window=window
        )
        return reshape(sums, shape=sums.shape[:-1])
    rows, reach, length = product(window.size[:-1]), -(-size // stride), product(image)
    x = reshape(x, shape=(planes, rows, size, length))
    x = pad(x, before=(0,) * 4, after=(0, 0, -size % stride, 0), mode="constant", value=0)
    x = transpose(reshape(x, shape=(planes, rows * reach, stride, length)), order=(0, 2, 1, 3))
    last = zip(vars(window).values(), (reach, 1, 1, 0, 0), strict=True)
    phases = Window(*((*values[:-1], value) for values, value in last))
    sums = overlap_add_planes(reshape(x, shape=(planes * stride, rows * reach, *image)), phases)
    _, *outer, width = sums.shape
    sums = reshape(sums, shape=(planes, stride, product(outer) * width))
    sums = reshape(transpose(sums, order=(0, 2, 1)), shape=(planes, *outer, width * stride))
    start, wanted, none = (
        window.before[-1],
        _output_shape(tuple(image), window)[-1],
        (0,) * sums.rank,
    )
    beyond = (*none[1:], maximum(start + wanted - width * stride, 0))
    sums = pad(sums, before=none, after=beyond, mode="constant", value=0)
    return narrow(sums, sums.rank - 1, start, wanted)


def _landing(
    window: Window, axis: int, position: Scalar
) -> tuple[Any, Scalar, Scalar, Sequence[Scalar]]:
    """Return a counter of the taps that reach an output, their pixel and tap, and when they do."""
    size, stride, dilation = window.size[axis], window.strides[axis], window.dilations[axis]
    place = position + to_tir(window.before[axis])
    # The taps that solve `tap * dilation == place`, modulo the stride, are `period` apart.
    common = math.gcd(stride, dilation)
    period = stride // common
    first = place // int64(common) * int64(pow(dilation // common, -1, period)) % int64(period)
    counter = reduce_axis(ceil_div(size, period))
    tap = first + counter.var * int64(period)
    pixel = (place - first * int64(dilation)) // int64(stride)
    pixel -= counter.var * int64(dilation // common)
    return counter, pixel, tap, [tap < to_tir(size), place % int64(common) < 1]


@operator(Kind.ANCHOR)
def spread_each_channel(x: Tensor, taps: Tensor, *, window: Window) -> Tensor:
    """With one product for each term, they are cheaper to compute in place than to store."""
    return overlap_add(multiply(expand_dims(x, [-2, -3]), taps), window=window)
