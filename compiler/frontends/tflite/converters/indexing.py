"""Operators that pick or place elements by position."""

from __future__ import annotations

from collections.abc import Sequence

from .....ir.graph import Tensor
from .....ir.operator import from_known, normalize_axis, number
from .....ir.symbolic import product
from .....runtime.errors import Error
from ....ops import elementwise as e
from ....ops import gathering, guards, scatter
from ....ops.movement import broadcast_to, reshape
from ....ops.requirements import as_scalar, require_shape
from ...nnrt.enums import Op
from ..operands import as_nnrt, counts, exactly, extents
from ..registry import Takes, converter


@converter("SLICE", takes=Takes.LEVELS)
def slice_(x: Tensor, begin: Tensor, size: Tensor) -> Sequence[Tensor]:
    return as_nnrt(Op.SLICE, x, begin, size)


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
) -> Sequence[Tensor]:
    starts = extents(begin, "begin")
    # LiteRT masks the index of an axis that is removed too.
    masked = begin_mask & shrink_axis_mask
    begin = from_known([0 if masked >> i & 1 else n for i, n in enumerate(starts)], begin.dtype)
    if offset:
        lengths = exactly(len(starts), extents(end, "end"), "end")
        stops = [a + n for a, n in zip(starts, lengths, strict=True)]
        # A slice that starts from the end may run up to it, which 0 would not say.
        reaches = [
            isinstance(a, int) and isinstance(b, int) and a < 0 <= b
            for a, b in zip(starts, stops, strict=True)
        ]
        end_mask |= sum(flag << i for i, flag in enumerate(reaches))
        end = from_known(stops, end.dtype)
    every = (1 << len(starts)) - 1
    return as_nnrt(
        Op.STRIDED_SLICE,
        *(x, begin, end, strides),
        begin_mask=begin_mask & every,
        end_mask=end_mask & every,
        ellipsis_mask=ellipsis_mask & every,
        new_axis_mask=new_axis_mask & every,
        shrink_axis_mask=shrink_axis_mask & every,
    )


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
def gather_nd(x: Tensor, indices: Tensor) -> Sequence[Tensor]:
    return as_nnrt(Op.GATHER_ND, x, indices)


@converter("ONE_HOT", takes=Takes.LEVELS)
def one_hot(
    indices: Tensor, depth: Tensor, on: Tensor, off: Tensor, *, axis: int = 0
) -> Sequence[Tensor]:
    return as_nnrt(Op.ONE_HOT, indices, depth, on, off, axis=axis)


@converter("SCATTER_ND", takes=Takes.STORED)
def scatter_nd(indices: Tensor, updates: Tensor, shape: Tensor) -> Tensor:
    """Updates with one index are added up."""
    sides = counts(shape, "the shape")
    places, zero = scatter.slice_places(indices, updates, sides), number(0, updates.dtype)
    combiner: scatter.Combiner = "max" if updates.dtype == "bool" else "sum"
    return scatter.place_slices(zero, updates, *places, shape=sides, axis=0, combiner=combiner)


@converter("SPARSE_TO_DENSE", takes=Takes.LEVELS)
def sparse_to_dense(indices: Tensor, shape: Tensor, values: Tensor, default: Tensor) -> Tensor:
    sides, count = counts(shape, "the shape"), product(indices.shape[:1])
    places = indices if indices.rank > 1 else reshape(indices, shape=(count, 1))
    given, placed = (
        scatter.scatter_nd(places, broadcast_to(updates, shape=(count,)), sides)
        for updates in (number(True, "bool"), values)
    )
    return e.where(given, placed, as_scalar(default, "the default"))
