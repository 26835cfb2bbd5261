"""Operators that pick out parts of a tensor."""

from __future__ import annotations

from collections.abc import Sequence

from .....ir.checks import require_at_most
from .....ir.graph import INTEGERS, Tensor
from .....ir.operator import from_known, known_value, normalize_axes, normalize_axis, number
from .....ir.symbolic import Extent, minimum
from .....runtime.errors import Error
from ....ops import arranging, gathering, guards
from ....ops import elementwise as e
from ....ops.gathering import pick, positions
from ....ops.movement import expand_dims, narrow, pad, replaced
from ....ops.requirements import require_rank, require_shape
from ...common.operands import known_count, known_shape
from ..registry import converter


@converter("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    index = known_value(indices)
    if index is not None and indices.rank == 0 and indices.dtype in INTEGERS:
        # This stays a view on a dynamic axis too, since the index is checked with the shapes.
        return arranging.select(x, normalize_axis(axis, x.rank), index.item(), "the index")
    return guards.gather(x, indices, axis)


@converter("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return gathering.gather_elements(x, indices, normalize_axis(axis, x.rank))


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


@converter("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    """An index out of range gives a row that is all off."""
    require_shape(values, (2,), "values")
    count = known_count(e.cast(depth, dtype="int64"), "depth")
    require_at_most(1, count, "depth is 0; it must be positive")
    axis = normalize_axis(axis, indices.rank + 1)
    given = expand_dims(e.cast(indices, dtype="int64"), [axis])
    wrapped = e.where(
        e.less(given, number(0, "int64")), e.add(given, from_known(count, "int64")), given
    )
    is_on = e.equal(wrapped, positions(replaced(given.shape, axis, count), axis))
    return e.where(is_on, *(arranging.select(values, 0, i, "the value") for i in (1, 0)))


@converter("Trilu")
def triangle(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    return gathering.triangle(x, k, bool(upper))
