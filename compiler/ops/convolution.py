"""Convolution and pooling. Images are channels last: `[N, ..., C]`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

from tvm import tirx

from ...ir import scalar
from ...ir.checks import require_at_most, require_equal
from ...ir.graph import FLOATS, INTEGERS, NUMBERS, Tensor
from ...ir.operator import Kind, common_dtype, compute, operator, reduce_axis, require_dtype
from ...ir.problems import NARROW_FILTERS, Convolution, Pool, Window
from ...ir.symbolic import Extent, Shape, at_most, ceil_div, maximum, minimum, product
from ...ir.te import Scalar, TensorRef, as_divisor, int64, to_tir
from ...runtime.errors import Error
from .elementwise import cast
from .movement import expand_dims, squeeze
from .reduction import widened


def same_padding(image: Shape, window: Window, extra: Literal["after", "before"]) -> Window:
    """Pad so that each output extent is `ceil(input / stride)`. An odd pixel goes to `extra`."""
    totals = [
        maximum((ceil_div(n, stride) - 1) * stride + span - n, 0)
        for n, stride, span in zip(image, window.strides, window.spans, strict=True)
    ]
    less, more = tuple(n // 2 for n in totals), tuple(n - n // 2 for n in totals)
    before, after = (less, more) if extra == "after" else (more, less)
    return replace(window, before=before, after=after)


def ceil_padding(image: Shape, window: Window) -> Window:
    """Pad so that output extents round up, short of a window that starts past the input."""
    after: list[Extent] = []
    for axis, n in enumerate(image):
        before, span, stride = window.before[axis], window.spans[axis], window.strides[axis]
        last = ceil_div(n + before + window.after[axis] - span, stride)
        last -= minimum(maximum(last * stride - (n + before - 1), 0), 1)
        after.append(maximum(last * stride + span - n - before, 0))
    return replace(window, after=tuple(after))


def output_shape(x: Tensor, window: Window) -> Shape:
    """Check a window against an image, and return the spatial extents of the result."""
    count = len(window.size)
    if x.rank != count + 2:
        raise Error(f"the input is {x}; a window of {count} axes needs a rank of {count + 2}")
    for name in "size", "strides", "dilations":
        values = getattr(window, name)
        if len(values) != count or any(at_most(value, 0) for value in values):
            raise Error(f"the window has {name} {list(values)}; give {count} positive numbers")
    if len(window.before) != count or len(window.after) != count:
        raise Error(f"the padding does not have two numbers for each of {count} axes")
    for axis, span in enumerate(window.spans):
        before, after = window.before[axis], window.after[axis]
        for amount in before, after:
            require_at_most(0, amount, "a padding is ", amount, "; it must not be negative")
        padded = x.shape[axis + 1] + before + after
        require_at_most(
            span,
            padded,
            *(f"spatial axis {axis} has ", padded, " pixels with its padding"),
            *("; the window needs at least ", span),
        )
    return window.output_shape(x.shape[1:-1])


def _pixels(
    x: Tensor, window: Window, at: Sequence[Scalar], taps: Sequence[Any]
) -> tuple[list[Scalar], Scalar]:
    """Return the pixel at offset `taps` in the window of the output `at`, and whether it exists."""
    pixels, inside = [], []
    for axis, tap in enumerate(taps):
        pixel = at[axis + 1] * int64(window.strides[axis]) + tap.var * int64(window.dilations[axis])
        pixel -= to_tir(window.before[axis])
        pixels.append(pixel)
        inside += [pixel >= 0, pixel < to_tir(x.shape[axis + 1])]
    return pixels, scalar.all_of(inside)


def _tap(
    x: Tensor, window: Window, at: Sequence[Scalar], taps: Sequence[Any], channel: Scalar, pad: Any
) -> Scalar:
    pixels, inside = _pixels(x, window, at, taps)
    return scalar.guarded(inside, x[(at[0], *pixels, channel)], pad)


def require_groups(outputs: Extent, groups: int) -> None:
    message = (f"group is {groups}; it must be positive and divide ", outputs, " output channels")
    require_at_most(1, groups, *message)
    require_equal(outputs % groups, 0, *message)


@operator(Kind.ANCHOR, problem=Convolution)
def correlate(x: Tensor, weight: Tensor, *, window: Window, groups: int) -> Tensor:
    """The convolution of operands that are already in their accumulator's dtype.

    Beside float32, the weight may also be float16 or int8, which that holds exactly.
    """
    is_narrow = x.dtype == "float32" and weight.dtype in NARROW_FILTERS
    dtype = x.dtype if is_narrow else common_dtype(x, weight)
    require_dtype(x, (*INTEGERS, "float32", "float64"))
    spatial = output_shape(x, window)
    if weight.shape[1:-1] != window.size:
        raise Error(f"weight is {weight}; its window must be {list(window.size)}")
    outputs, depth = weight.shape[0], weight.shape[-1]
    require_groups(outputs, groups)
    require_equal(
        x.shape[-1],
        depth * groups,
        *("the input has ", x.shape[-1], " channels; weight needs ", depth * groups),
        f" ({depth} for each of {groups} groups)" if groups > 1 else "",
    )

    def element(*at: Scalar) -> Scalar:
        taps, c = [reduce_axis(extent) for extent in window.size], reduce_axis(depth)
        channel = at[-1] // as_divisor(outputs // groups) * to_tir(depth) + c.var
        factor = scalar.cast(weight[(at[-1], *taps, c)], dtype)
        term = scalar.multiply(_tap(x, window, at, taps, channel, 0), factor)
        return scalar.reduce("sum", term, [*taps, c])

    return compute((x.shape[0], *spatial, outputs), dtype, element)


def convolve(x: Tensor, weight: Tensor, window: Window, groups: int = 1) -> Tensor:
    """Convolve with `weight [O, ..., C / groups]`, which is not flipped. Padding is zero."""

    def apply(image: Tensor, filters: Tensor, window: Window) -> Tensor:
        return correlate(image, filters, window=window, groups=groups)

    dtype = common_dtype(x, weight)
    return cast(in_two_dimensions(apply, widened(x), widened(weight), window), dtype=dtype)


def in_two_dimensions(
    apply: Callable[[Tensor, Tensor, Window], Tensor], x: Tensor, weight: Tensor, window: Window
) -> Tensor:
    """Apply a convolution. As an image of one row, a sequence gets the same schedules."""
    if len(window.size) != 1 or x.rank != 3 or weight.rank != 3:
        return apply(x, weight, window)
    row = Window(
        (1, *window.size),
        (1, *window.strides),
        (1, *window.dilations),
        (0, *window.before),
        (0, *window.after),
    )
    return squeeze(apply(expand_dims(x, [1]), expand_dims(weight, [1]), row), [1])


def _pool(x: Tensor, window: Window, reducer: str, pad: Any) -> Tensor:
    def element(*at: Scalar) -> Scalar:
        taps = [reduce_axis(extent) for extent in window.size]
        return scalar.reduce(reducer, _tap(x, window, at, taps, at[-1], pad), taps)

    return compute((x.shape[0], *output_shape(x, window), x.shape[-1]), x.dtype, element, "pool")


@operator(Kind.ANCHOR, problem=Pool)
def max_pool(x: Tensor, *, window: Window) -> Tensor:
    """Padding never wins."""
    require_dtype(x, NUMBERS)
    return _pool(x, window, "max", scalar.lowest(x.dtype))


@operator(Kind.ANCHOR)
def find_in_windows(x: Tensor, wanted: Tensor, *, window: Window) -> Tensor:
    """Return the first pixel of each window that holds `wanted`, as a row-major int32 index."""
    pixels, none = product(x.shape[1:-1]), 2**31 - 1
    require_at_most(pixels, none, "the input has ", pixels, f" pixels; the limit is {none}")

    def element(*at: Scalar) -> Scalar:
        taps = [reduce_axis(extent) for extent in window.size]
        place, inside = _pixels(x, window, at, taps)
        value, flat = x[(at[0], *place, at[-1])], int64(0)
        for pixel, extent in zip(place, x.shape[1:], strict=False):
            flat = flat * to_tir(extent) + pixel
        is_wanted = scalar.logical_or(scalar.equal(value, wanted[at]), scalar.is_nan(value))
        found = scalar.select(is_wanted, scalar.cast(flat, "int32"), none)
        return scalar.reduce("min", scalar.guarded(inside, found, none), taps)

    return compute(wanted.shape, "int32", element)


def _sums(result: TensorRef, x: TensorRef, *, window: Window, **_: object) -> Pool:
    return Pool(result.tagged("pool"), x, window, is_sum=True)


@operator(Kind.ANCHOR, problem=_sums)
def average_pool(x: Tensor, *, window: Window, counted: Window | None = None) -> Tensor:
    """Divide each sum by its pixels that lie in the input, or in the padding of `counted`."""
    require_dtype(x, FLOATS)
    total = _pool(widened(x), window, "sum", 0)

    def pixels(axis: int, position: Scalar) -> Scalar:
        before, size, apart = window.before[axis], window.size[axis], window.dilations[axis]
        low = -counted.before[axis] if counted else 0
        end = x.shape[axis + 1] + (counted.after[axis] if counted else 0)
        padded = before + x.shape[axis + 1] + window.after[axis]
        if at_most(low, -before) and at_most(padded - before, end):
            return to_tir(size)
        # Few processors have vectors that compare int64, or convert it.
        index = "int32" if at_most(padded + end - low + apart, 2**31 - 1) else "int64"
        start = position * int64(window.strides[axis]) - to_tir(before)
        first, stop = (
            scalar.cast((to_tir(bound + apart - 1) - start) // int64(apart), index)
            for bound in (low, end)
        )
        zero, most = scalar.constant(0, index), scalar.cast(to_tir(size), index)
        return tirx.max(tirx.min(stop, most) - tirx.max(first, zero), zero)

    def element(*at: Scalar) -> Scalar:
        count = scalar.constant(1, total.dtype)
        for axis, position in enumerate(at[1:-1]):
            count = scalar.multiply(count, scalar.cast(pixels(axis, position), total.dtype))
        return scalar.cast(scalar.divide(total[at], count), x.dtype)

    return compute(total.shape, x.dtype, element)


def channels_last(x: Tensor) -> tuple[int, ...]:
    """Return the order that transposes `[N, C, ...]` to `[N, ..., C]`."""
    return (0, *range(2, x.rank), 1)


def channels_first(x: Tensor) -> tuple[int, ...]:
    """Return the order that transposes `[N, ..., C]` to `[N, C, ...]`."""
    return (0, x.rank - 1, *range(1, x.rank - 1))
