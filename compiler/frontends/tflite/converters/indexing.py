"""Operators that pick or place elements by position."""

from __future__ import annotations

from .....ir.graph import Tensor
from .....ir.operator import normalize_axis, number
from .....ir.symbolic import maximum, minimum
from .....runtime.errors import Error
from ....ops import elementwise as e
from ....ops import gathering, guards, scatter, slicing
from ....ops.movement import broadcast_to, pad, reshape
from ....ops.requirements import as_scalar, non_negative, require_rank, require_shape
from ...common.dynamic_shapes import named
from ...common.indices import counts, extents, integers
from ...common.operands import exactly
from ..registry import Takes, converter


@converter("SLICE", takes=Takes.LEVELS)
def slice_(x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    return slicing.slice_(x, extents(begin, "begin"), extents(size, "size"))


@converter("STRIDED_SLICE", takes=Takes.LEVELS)
def strided_slice(
    x: Tensor,
    begin: Tensor,
    end: Tensor,
    strides: Tensor,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    offset: bool = False,
) -> Tensor:
    starts, stops = extents(begin, "begin"), extents(end, "end")
    if offset:
        lengths = exactly(len(starts), stops, "end")
        stops = tuple(start + n for start, n in zip(starts, lengths, strict=True))
        for i, (start, stop) in enumerate(zip(starts, stops, strict=True)):
            # A slice that starts from the end may run up to it, which 0 would not say.
            if isinstance(start, int) and isinstance(stop, int) and start < 0 <= stop:
                end_mask |= 1 << i
    # LiteRT masks the index of an axis that is removed too.
    masked = begin_mask & shrink_axis_mask
    starts = tuple(0 if masked & (1 << i) else start for i, start in enumerate(starts))
    masks = slicing.Masks(begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask)
    return slicing.strided_slice(x, starts, stops, integers(strides, "strides"), masks)


@converter("DYNAMIC_UPDATE_SLICE", takes=Takes.LEVELS)
def dynamic_update_slice(x: Tensor, update: Tensor, starts: Tensor) -> Tensor:
    """A start moves as far as it must for the update to fit. Loops write their rows like this."""
    require_rank(update, x.rank, "the update", exact=True)
    require_shape(starts, (x.rank,), "the tensor of starts")
    room = tuple(n - part for n, part in zip(x.shape, update.shape, strict=True))
    non_negative(room, "what the update leaves of each axis")
    pairs = zip(extents(starts, "the starts"), room, strict=True)
    before = named([maximum(minimum(start, most), 0) for start, most in pairs], "start")
    after = tuple(most - start for start, most in zip(before, room, strict=True))
    inside, placed = (
        pad(part, before=before, after=after, mode="constant", value=0)
        for part in (broadcast_to(number(True, "bool"), shape=update.shape), update)
    )
    return e.where(inside, placed, x)


@converter("GATHER", takes=Takes.LEVELS)
def gather(x: Tensor, indices: Tensor, *, axis: int = 0, batch_dims: int = 0) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    batch = batch_dims + indices.rank if batch_dims < 0 else batch_dims
    if not 0 <= batch <= min(axis, indices.rank):
        raise Error(f"batch_dims is {batch_dims}; it must be within the axis and {indices}")
    if not batch:
        return guards.gather(x, indices, axis)
    own = indices.shape[batch:]
    require_shape(indices, (*x.shape[:batch], *own), "the tensor of indices")
    chosen = guards.checked_indices(indices, x.shape[axis])
    chosen = reshape(chosen, shape=(*x.shape[:batch], *(1,) * (axis - batch), *own))
    outer = [gathering.positions((*x.shape[:axis], *own), i) for i in range(axis)]
    return gathering.pick(x, [*outer, chosen])


@converter("EMBEDDING_LOOKUP", takes=Takes.LEVELS)
def embedding_lookup(indices: Tensor, table: Tensor) -> Tensor:
    return guards.gather(table, indices, 0)


@converter("GATHER_ND", takes=Takes.LEVELS)
def gather_nd(x: Tensor, indices: Tensor) -> Tensor:
    return gathering.gather_nd(x, indices)


@converter("ONE_HOT", takes=Takes.LEVELS)
def one_hot(indices: Tensor, depth: Tensor, on: Tensor, off: Tensor, *, axis: int = 0) -> Tensor:
    (extent,) = counts(as_scalar(depth, "the depth"), "the depth")
    return gathering.one_hot(indices, extent, on, off, axis)


@converter("SCATTER_ND", takes=Takes.STORED)
def scatter_nd(indices: Tensor, updates: Tensor, shape: Tensor) -> Tensor:
    """Updates with one index are added up."""
    sides = counts(shape, "the shape")
    places, zero = scatter.slice_places(indices, updates, sides), number(0, updates.dtype)
    combiner: scatter.Combiner = "max" if updates.dtype == "bool" else "sum"
    return scatter.place_slices(zero, updates, *places, shape=sides, axis=0, combiner=combiner)


@converter("SPARSE_TO_DENSE", takes=Takes.LEVELS)
def sparse_to_dense(indices: Tensor, shape: Tensor, values: Tensor, default: Tensor) -> Tensor:
    return scatter.sparse_to_dense(indices, counts(shape, "the shape"), values, default)
