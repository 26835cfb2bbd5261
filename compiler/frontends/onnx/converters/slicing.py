"""Operators that cut runs of elements out of a tensor."""

from __future__ import annotations

from collections.abc import Sequence

from .....ir.checks import require_at_most
from .....ir.graph import Tensor
from .....ir.operator import from_known, normalize_axes, normalize_axis
from .....ir.symbolic import Extent, ceil_div, format_shape, is_negative, maximum, minimum
from .....runtime.errors import Error
from ....ops import arranging
from ....ops import elementwise as e
from ....ops.movement import BEYOND_ANY_EXTENT, arange, narrow, slice_axis, take
from ...common.dynamic_shapes import is_from_data, named
from ...common.operands import known_axes, known_extents, known_shape
from ..registry import converter

# Exporters that think in 32 bits write this for "to the end".
_LARGEST_INT32 = 2**31 - 1


@converter("Slice")
def slice_by_attributes(
    x: Tensor, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] | None = None
) -> Tensor:
    return _slice(x, starts, ends, axes, None)


@converter("Slice", since=10)
def slice_by_inputs(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    return _slice(
        x,
        known_extents(starts, "starts"),
        known_extents(ends, "ends"),
        known_axes(axes) if axes else None,
        known_extents(steps, "steps") if steps else None,
    )


def _slice(
    x: Tensor,
    starts: Sequence[Extent],
    ends: Sequence[Extent],
    axes: Sequence[int] | None,
    steps: Sequence[Extent] | None,
) -> Tensor:
    axes = normalize_axes(range(len(starts)) if axes is None else axes, x.rank, "axes")
    steps = [1] * len(starts) if steps is None else steps
    lengths = [len(starts), len(ends), len(axes), len(steps)]
    if len(set(lengths)) > 1:
        raise Error(f"starts, ends, axes and steps have the lengths {lengths}; they must be equal")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if not isinstance(step, int) or is_from_data(start, end):
            x = _slice_at_run_time(x, axis, start, end, step)
            continue
        if step < 0 and start != -1:
            # Going backward from before the first element, ONNX takes that one; Python takes none.
            start = maximum(start, -x.shape[axis])
        x = slice_axis(x, axis, start, None if end == _LARGEST_INT32 and step > 0 else end, step)
    return x


def _slice_at_run_time(x: Tensor, axis: int, start: Extent, end: Extent, step: Extent) -> Tensor:
    """The host works out the window, so that no kernel has to wrap and clamp."""
    start, end, step = (
        maximum(minimum(value, BEYOND_ANY_EXTENT), -BEYOND_ANY_EXTENT)
        for value in (start, end, step)
    )
    extent, backward, stride = x.shape[axis], is_negative(step), maximum(step, -step)
    require_at_most(1, stride, f"the step on axis {axis} is 0; it must be positive or negative")
    first = maximum(minimum(start + is_negative(start) * extent, extent - backward), 0)
    last = maximum(minimum(end + is_negative(end) * extent, extent - backward), -backward)
    distance = minimum(maximum((last - first) * (1 - 2 * backward), 0), extent)
    first, length = named([first, ceil_div(distance, stride)], "slice")
    if isinstance(step, int):
        return narrow(x, axis, first, length, step)
    offsets = e.multiply(arange(length=length), from_known(step, "int64"))
    return take(x, e.add(offsets, from_known(first, "int64")), axis=axis)


@converter("Split")
def split_into(
    x: Tensor,
    sizes_input: Tensor | None = None,
    *,
    output_count: int,
    axis: int = 0,
    num_outputs: int | None = None,
    split: Sequence[int] = (),
) -> list[Tensor]:
    axis = normalize_axis(axis, x.rank)
    extent = x.shape[axis]
    sizes = known_shape(sizes_input, "split") if sizes_input else tuple(split)
    if num_outputs is not None:
        if sizes or num_outputs != output_count:
            raise Error(f"num_outputs is {num_outputs}; it must be {output_count}, without a split")
        most = ceil_div(extent, num_outputs)
        sizes = (*[most] * (num_outputs - 1), extent - most * (num_outputs - 1))
    sizes = sizes or (extent // output_count,) * output_count
    if len(sizes) != output_count:
        raise Error(f"split is {format_shape(sizes)}; it must hold {output_count} sizes")
    return arranging.split(x, axis, sizes)
