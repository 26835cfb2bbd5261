"""Operators that only move data. They take every dtype."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from tvm import tirx

from ...ir import scalar
from ...ir.checks import require_at_most, require_equal, shape_text
from ...ir.graph import Tensor
from ...ir.operator import Kind, common_dtype, compute, normalize_axes, normalize_axis, operator
from ...ir.symbolic import (
    Expr,
    Extent,
    Shape,
    broadcast_indices,
    format_shape,
    is_negative,
    matching_axes,
    maximum,
    minimum,
    product,
)
from ...ir.te import Scalar, as_divisor, int64, to_tir
from ...runtime.errors import Error


def replaced(values: Sequence[Any], axis: int, value: Any) -> tuple[Any, ...]:
    return (*values[:axis], value, *values[axis + 1 :])


def unravel(flat: Scalar, shape: Sequence[Extent]) -> tuple[Scalar, ...]:
    """Return the indices of the element at a row-major position."""
    indices = []
    for extent in reversed(shape[1:]):
        divisor = as_divisor(extent)
        indices.append(flat % divisor)
        flat = flat // divisor
    return (flat, *reversed(indices))[: len(shape)]


@operator(Kind.VIEW, move=lambda x, shape: x.reshape(shape))
def reshape(x: Tensor, *, shape: Shape) -> Tensor:
    require_equal(
        x.size,
        product(shape),
        *("cannot reshape ", *shape_text(x.shape), " to ", *shape_text(shape)),
        "; the shapes must hold the same number of elements",
    )
    if shape == x.shape:
        return x

    def element(*at: Scalar) -> Scalar:
        indices: list[Scalar] = []
        for old, new in matching_axes(x.shape, shape):
            flat = int64(0)
            for index, extent in zip(at[new], shape[new], strict=True):
                flat = flat * to_tir(extent) + index
            indices += unravel(flat, x.shape[old])
        return x[indices]

    return compute(shape, x.dtype, element)


@operator(Kind.VIEW, move=lambda x, order: x.transpose(order))
def transpose(x: Tensor, *, order: tuple[int, ...]) -> Tensor:
    """Axis `i` of the result is axis `order[i]` of `x`."""
    if sorted(order) != list(range(x.rank)):
        raise Error(f"the permutation is {list(order)}; it must name each of {x.rank} axes once")
    if order == tuple(range(x.rank)):
        return x
    shape = [x.shape[axis] for axis in order]
    return compute(shape, x.dtype, lambda *at: x[[at[order.index(i)] for i in range(x.rank)]])


@operator(Kind.VIEW, move=lambda x, shape: np.broadcast_to(x, shape))
def broadcast_to(x: Tensor, *, shape: Shape) -> Tensor:
    message = (
        *("cannot broadcast ", *shape_text(x.shape), " to ", *shape_text(shape)),
        "; each extent must match or be a fixed 1",
    )
    require_at_most(x.rank, len(shape), *message)
    for have, want in zip(reversed(x.shape), reversed(shape), strict=False):
        if have != 1:
            require_equal(have, want, *message)
    if shape == x.shape:
        return x
    return compute(shape, x.dtype, lambda *at: x[broadcast_indices(x.shape, at)])


def _move_window(x: NDArray[Any], starts: Any, steps: Any, shape: Any) -> NDArray[Any]:
    started = x[(*(slice(start, None, step) for start, step in zip(starts, steps, strict=True)),)]
    return np.asarray(started[(*(slice(extent) for extent in shape),)])


@operator(Kind.VIEW, move=_move_window)
def strided_view(x: Tensor, *, starts: Shape, steps: tuple[int, ...], shape: Shape) -> Tensor:
    """Take `shape[i]` elements along each axis. The caller sees to it that they all exist."""
    if shape == x.shape and not any(starts) and set(steps) <= {1}:
        return x
    return compute(
        shape,
        x.dtype,
        lambda *at: x[
            [to_tir(a) + i * int64(s) for a, i, s in zip(starts, at, steps, strict=True)]
        ],
    )


def narrow(x: Tensor, axis: int, start: Extent, length: Extent, step: int = 1) -> Tensor:
    """Take `length` elements along one axis. The caller sees to it that they all exist."""
    return strided_view(
        x,
        starts=replaced((0,) * x.rank, axis, start),
        steps=replaced((1,) * x.rank, axis, step),
        shape=replaced(x.shape, axis, length),
    )


# No extent comes near this, so a bound beyond it is one of the usual ways to say "to the end".
BEYOND_ANY_EXTENT = 2**62
# A very long concatenation becomes a tree of this fan-in, whose kernels build quickly.
JOINED_IN_A_ROUND = 32


def slice_axis(
    x: Tensor, axis: int, start: Extent | None, stop: Extent | None, step: int = 1
) -> Tensor:
    """Apply `slice(start, stop, step)` to one axis, with Python's wrapping and clamping."""
    if step == 0:
        raise Error(f"the stride on axis {axis} is 0; strides must be positive or negative")
    step = max(-BEYOND_ANY_EXTENT, min(step, BEYOND_ANY_EXTENT))
    extent = x.shape[axis]
    low, high = (0, extent) if step > 0 else (-1, extent - 1)

    def resolve(bound: Extent | None, default: Extent) -> Extent:
        if bound is None:
            return default
        if isinstance(bound, int) and abs(bound) >= BEYOND_ANY_EXTENT:
            return high if bound > 0 else low
        wraps = is_negative(bound)
        if isinstance(wraps, Expr):
            return minimum(maximum(bound + wraps * extent, low), high)
        return maximum(bound + extent, low) if wraps else minimum(bound, high)

    first = resolve(start, low if step > 0 else high)
    end = resolve(stop, high if step > 0 else low)
    distance = maximum((end - first) * (1 if step > 0 else -1), 0)
    return narrow(x, axis, first, (distance + abs(step) - 1) // abs(step), step)


def expand_dims(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Insert extents of 1. The axes count in the result."""
    rank = x.rank + len(axes)
    new = normalize_axes(axes, rank)
    old = iter(x.shape)
    return reshape(x, shape=tuple(1 if axis in new else next(old) for axis in range(rank)))


def squeeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    gone = normalize_axes(axes, x.rank)
    for axis in gone:
        extent = x.shape[axis]
        require_equal(extent, 1, f"axis {axis} has extent ", extent, "; only a 1 can be removed")
    return reshape(x, shape=tuple(n for axis, n in enumerate(x.shape) if axis not in gone))


def resolve_shape(x: Tensor, wanted: Sequence[Extent], zero_copies: bool = True) -> Shape:
    """Work out the shape for a reshape, in which one -1 takes what is left and 0 may copy."""
    text, found = format_shape(wanted), ("the shape is ", *shape_text(tuple(wanted)))
    for extent in wanted:
        if isinstance(extent, Expr):
            require_at_most(0, extent, *found, "; a computed extent must not be negative")
    if any(isinstance(n, int) and n < -1 for n in wanted) or list(wanted).count(-1) > 1:
        raise Error(f"shape is {text}; it may hold one -1 and no other negative extent")
    if zero_copies and 0 in wanted[x.rank :]:
        raise Error(f"shape is {text}; a 0 copies an extent, and the input has only {x.rank}")
    shape = [x.shape[axis] if n == 0 and zero_copies else n for axis, n in enumerate(wanted)]
    if -1 in shape:
        if 0 in shape:
            raise Error(f"shape is {text} for {x}; -1 cannot go with an extent of 0")
        shape[shape.index(-1)] = x.size // product(n for n in shape if n != -1)
    return tuple(shape)


@operator(Kind.INDEX, move=lambda *xs, axis: np.concatenate(xs, axis))
def concat(*xs: Tensor, axis: int) -> Tensor:
    """Join along `axis`, which is not negative."""
    dtype, shape = common_dtype(*xs), list(xs[0].shape)
    for position, x in enumerate(xs[1:], 1):
        message = (
            *("input 0 is ", *shape_text(xs[0].shape), f" and input {position} is "),
            *(*shape_text(x.shape), f"; they must agree on every axis but {axis}"),
        )
        require_equal(x.rank, len(shape), *message)
        for i, extent in enumerate(x.shape):
            shape[i] = shape[i] + extent if i == axis else require_equal(shape[i], extent, *message)
    parts = [x for x in xs if x.shape[axis] != 0] or [xs[0]]
    if len(parts) == 1 and parts[0].shape == tuple(shape):
        return parts[0]

    def choose(parts: Sequence[Tensor], start: Extent, at: Sequence[Scalar]) -> Scalar:
        if len(parts) == 1:
            return parts[0][replaced(at, axis, at[axis] - to_tir(start))]
        half = len(parts) // 2
        middle = start + sum(part.shape[axis] for part in parts[:half])
        first, second = choose(parts[:half], start, at), choose(parts[half:], middle, at)
        return scalar.guarded(at[axis] < to_tir(middle), first, second)

    return compute(shape, dtype, lambda *at: choose(parts, 0, at))


def stack(xs: Sequence[Tensor], axis: int) -> Tensor:
    axis = normalize_axis(axis, xs[0].rank + 1)
    for position, x in enumerate(xs[1:], 1):
        message = (
            *("input 0 is ", *shape_text(xs[0].shape), f" and input {position} is "),
            *(*shape_text(x.shape), "; all must have one shape"),
        )
        require_equal(x.rank, xs[0].rank, *message)
        for a, b in zip(xs[0].shape, x.shape, strict=True):
            require_equal(a, b, *message)
    return concat(*(expand_dims(x, [axis]) for x in xs), axis=axis)


PadMode = Literal["constant", "reflect", "symmetric", "edge", "wrap"]


def _move_pad(x: NDArray[Any], before: Any, after: Any, mode: Any, value: Any) -> NDArray[Any]:
    options = {"constant_values": value} if mode == "constant" else {}
    return np.asarray(np.pad(x, list(zip(before, after, strict=True)), mode, **options))


@operator(Kind.INDEX, move=_move_pad)
def pad(x: Tensor, *, before: Shape, after: Shape, mode: PadMode, value: float) -> Tensor:
    """As `np.pad`, but a mirror reaches back at most once. `value` is for the constant mode."""
    padded = [axis for axis in range(x.rank) if before[axis] != 0 or after[axis] != 0]
    for axis in padded:
        extent = x.shape[axis]
        for amount in before[axis], after[axis]:
            found = ("the padding of axis ", axis, " is ", amount)
            require_at_most(0, amount, *found, "; it must not be negative")
            if mode in ("reflect", "symmetric"):
                most = maximum(extent - 1 if mode == "reflect" else extent, 0)
                require_at_most(amount, most, *found, f"; {mode} mode allows at most ", most)
            elif mode != "constant":
                message = f"axis {axis} is empty; {mode} mode needs an element"
                require_at_most(minimum(amount, 1), extent, message)
    if not padded:
        return x

    def element(*at: Scalar) -> Scalar:
        indices, inside = list(at), []
        for axis in padded:
            i, n = at[axis] - to_tir(before[axis]), to_tir(x.shape[axis])
            inside += [i >= 0, i < n]
            indices[axis] = _padded_index(i, as_divisor(x.shape[axis]), mode)
        if mode != "constant":
            return x[indices]
        return scalar.guarded(scalar.all_of(inside), x[indices], scalar.constant(value, x.dtype))

    shape = [n + lo + hi for n, lo, hi in zip(x.shape, before, after, strict=True)]
    return compute(shape, x.dtype, element)


def _padded_index(i: Scalar, n: Scalar, mode: PadMode) -> Scalar:
    if mode == "edge":
        return tirx.max(tirx.min(i, n - 1), int64(0))
    if mode == "wrap":
        return i % n
    if mode == "constant":
        return i
    repeat = int(mode == "symmetric")
    return tirx.min(tirx.max(i, -i - repeat), 2 * n - 2 + repeat - i)


@operator(Kind.INDEX, move=lambda x, indices, axis: np.asarray(np.take(x, indices, axis)))
def take(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    """As `np.take`, for indices that are known to be from 0 to the last. See `guards.gather`."""
    end = axis + indices.rank
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return compute(shape, x.dtype, lambda *at: x[(*at[:axis], indices[at[axis:end]], *at[end:])])


@operator(Kind.VIEW, move=lambda length: np.arange(length, dtype=np.int64))
def arange(*, length: Extent) -> Tensor:
    """The int64 numbers from 0 up to `length`."""
    return compute([length], "int64", lambda i: i)


@operator(Kind.ELEMENTWISE)
def copy(x: Tensor) -> Tensor:
    """The same elements in memory of their own."""
    return compute(x.shape, x.dtype, lambda *at: x[at])
