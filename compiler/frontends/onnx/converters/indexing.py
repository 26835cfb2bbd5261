"""Operators that pick out parts of a tensor."""

from __future__ import annotations

from collections.abc import Sequence

from .....runtime.errors import Error
from .....schedules.symbolic import Extent, ceil_div, format_shape, maximum, minimum
from ....checks import require_at_most, shape_text
from ....graph import INTEGERS, Tensor
from ....ops import arranging, gathering, guards
from ....ops import elementwise as e
from ....ops.definition import normalize_axes, normalize_axis, number
from ....ops.gathering import pick, positions
from ....ops.movement import expand_dims, narrow, pad, replaced, slice_axis
from ....ops.requirements import as_scalar, require_rank, require_shape
from ..operands import known_axes, known_extents, known_numbers, known_shape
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
        known_numbers(steps, "steps") if steps else None,
    )


def _slice(
    x: Tensor,
    starts: Sequence[Extent],
    ends: Sequence[Extent],
    axes: Sequence[int] | None,
    steps: Sequence[int] | None,
) -> Tensor:
    axes = normalize_axes(range(len(starts)) if axes is None else axes, x.rank, "axes")
    steps = [1] * len(starts) if steps is None else steps
    lengths = [len(starts), len(ends), len(axes), len(steps)]
    if len(set(lengths)) > 1:
        raise Error(f"starts, ends, axes and steps have the lengths {lengths}; they must be equal")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if step < 0 and start != -1:
            # Going backward from before the first element, ONNX takes that one; Python takes none.
            start = maximum(start, -x.shape[axis])
        x = slice_axis(x, axis, start, None if end == _LARGEST_INT32 and step > 0 else end, step)
    return x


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


@converter("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    if indices.data is not None and indices.rank == 0 and indices.dtype in INTEGERS:
        # This stays a view on a dynamic axis too, since the index is checked with the shapes.
        return arranging.select(x, normalize_axis(axis, x.rank), int(indices.data), "the index")
    return guards.gather(x, indices, axis)


@converter("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return pick(x, element_places(x, indices, normalize_axis(axis, x.rank)))


def element_places(x: Tensor, indices: Tensor, axis: int) -> tuple[Tensor, ...]:
    """Return, for each axis of `x`, the position that each element of `indices` stands for."""
    require_rank(indices, x.rank, "indices", exact=True)
    message = (
        *("indices is ", *shape_text(indices.shape), " and the data is ", *shape_text(x.shape)),
        f"; indices may be longer only on axis {axis}",
    )
    for wanted, extent in zip(replaced(indices.shape, axis, 0), x.shape, strict=True):
        require_at_most(wanted, extent, *message)
    at = [positions(indices.shape, i) for i in range(x.rank)]
    return replaced(at, axis, guards.checked_indices(indices, x.shape[axis]))


@converter("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    require_at_most(0, batch_dims, f"batch_dims is {batch_dims}; it must not be negative")
    return gathering.gather_nd(x, indices, batch_dims)


@converter("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    require_rank(x, 2)
    if {batch_axis, time_axis} != {0, 1}:
        raise Error(
            f"batch_axis is {batch_axis} and time_axis is {time_axis}; they must be 0 and 1"
        )
    require_shape(lengths, (x.shape[batch_axis],), "sequence_lens")
    lengths = gathering.within(lengths, x.shape[time_axis], "a length in sequence_lens")
    ends, at = expand_dims(lengths, [time_axis]), [positions(x.shape[:2], axis) for axis in (0, 1)]
    time = at[time_axis]
    mirrored = e.subtract(e.subtract(ends, number(1, "int64")), time)
    return pick(x, replaced(at, time_axis, e.where(e.less(time, ends), mirrored, time)))


@converter("CenterCropPad")
def center_crop_pad(x: Tensor, shape: Tensor, *, axes: Sequence[int] = ()) -> Tensor:
    chosen = normalize_axes(axes, x.rank, "axes") or range(x.rank)
    require_shape(shape, (len(chosen),), "shape")
    missing: list[Extent] = [0] * x.rank
    for axis, wanted in zip(chosen, known_shape(shape, "shape"), strict=True):
        kept = minimum(wanted, x.shape[axis])
        missing[axis], x = wanted - kept, narrow(x, axis, (x.shape[axis] - kept) // 2, kept)
    before, after = tuple(n // 2 for n in missing), tuple(n - n // 2 for n in missing)
    return pad(x, before=before, after=after, mode="constant", value=0)


@converter("Trilu")
def triangle(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    require_rank(x, 2)
    diagonal = as_scalar(k, "k") if k else number(0, "int64")
    offsets = e.subtract(positions(x.shape[-2:], 1), positions(x.shape[-2:], 0))
    kept = e.less_equal(diagonal, offsets) if upper else e.less_equal(offsets, diagonal)
    return e.where(kept, x, number(0, x.dtype))
