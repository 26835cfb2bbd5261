"""Operators that write into a copy of a tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from .....ir.checks import require_at_most
from .....ir.graph import FLOATS, Tensor
from .....ir.operator import from_known, normalize_axis, number
from .....ir.symbolic import maximum
from .....runtime.errors import Error
from ....ops import elementwise as e
from ....ops.gathering import element_places, pick, positions, within
from ....ops.movement import broadcast_to, expand_dims, replaced
from ....ops.reduction import widened
from ....ops.requirements import require_rank, require_shape
from ....ops.scatter import Combiner, place_slices, slice_places
from ...common.operands import require_choice
from ..registry import converter

_COMBINERS: dict[str, Combiner] = {
    "none": "last",
    "add": "sum",
    "mul": "product",
    "max": "max",
    "min": "min",
}


def _scatter(
    x: Tensor, updates: Tensor, places: Sequence[Tensor], axis: int, reduction: str
) -> Tensor:
    require_choice(reduction, (*_COMBINERS, "mean"), "reduction")

    def combined(base: Tensor, parts: Tensor, combiner: Combiner = "sum") -> Tensor:
        return place_slices(base, parts, *places, shape=x.shape, axis=axis, combiner=combiner)

    if reduction == "mean":
        if x.dtype == "bool":
            raise Error("reduction is 'mean' for a tensor of bool; cast it to numbers")
        rest = x.rank - axis - len(places)
        others = [
            positions(updates.shape, i)
            for i in (*range(axis), *range(updates.rank - rest, updates.rank))
        ]
        return _mean(x, updates, [*others[:axis], *places, *others[axis:]], combined)
    if x.dtype != "bool" or reduction == "none":
        return combined(x, updates, _COMBINERS[reduction])
    base, parts = (e.cast(operand, dtype="uint8") for operand in (x, updates))
    result = combined(base, parts, "max" if reduction in ("add", "max") else "min")
    return e.cast(result, dtype="bool")


def _mean(
    x: Tensor, updates: Tensor, at: Sequence[Tensor], add: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Average each element with its updates, even if their sum overflows. Integers round down."""
    dtype = widened(x).dtype if x.dtype in (*FLOATS, "uint64") else "int64"
    one = number(1, "int64")
    counts = e.cast(add(one, broadcast_to(one, shape=updates.shape)), dtype=dtype)
    base, parts = (e.cast(operand, dtype=dtype) for operand in (x, updates))
    sharers = pick(counts, at)
    mean = add(e.quotient(base, counts), e.quotient(parts, sharers))
    if dtype in FLOATS:
        plain = e.quotient(add(base, parts), counts)
        mean = e.where(e.less(e.absolute(plain), number(np.inf, dtype)), plain, mean)
    else:
        rest = add(e.fmod(base, counts), e.fmod(parts, sharers))
        rounded_up = e.cast(e.less(e.fmod(rest, counts), number(0, dtype)), dtype=dtype)
        mean = e.add(mean, e.subtract(e.quotient(rest, counts), rounded_up))
    return e.cast(mean, dtype=x.dtype)


@converter("Scatter", "ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    places = element_places(x, indices, axis)
    require_shape(updates, indices.shape, "updates")
    # Threads and lanes can share out the axes at either end that the indices cover in full.
    named = [i for i in range(x.rank) if i == axis or indices.shape[i] != x.shape[i]]
    return _scatter(x, updates, places[named[0] : named[-1] + 1], named[0], reduction)


@converter("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    return _scatter(x, updates, slice_places(indices, updates, x.shape), 0, reduction)


@converter("TensorScatter")
def update_cache(
    cache: Tensor,
    update: Tensor,
    write_indices: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    require_choice(mode, ("linear", "circular"), "mode")
    require_rank(update, cache.rank, "update", exact=True)
    if (axis := normalize_axis(axis, cache.rank)) == 0:
        raise Error("axis is 0, which is the batch; it must be another")
    room, length = cache.shape[axis], update.shape[axis]
    require_shape(update, replaced(cache.shape, axis, length), "update")
    require_at_most(length, room, "update has ", length, " positions; the cache has only ", room)
    places = positions(update.shape, axis)
    if write_indices is not None:
        require_shape(write_indices, cache.shape[:1], "write_indices")
        if mode == "linear":
            starts = within(write_indices, room - length, "a write index")
            places = e.add(places, expand_dims(starts, range(1, cache.rank)))
        else:
            period = from_known(maximum(room, 1), "int64")
            starts = e.add(e.fmod(write_indices, period), period)
            places = e.fmod(e.add(places, expand_dims(starts, range(1, cache.rank))), period)
    return place_slices(cache, update, places, shape=cache.shape, axis=axis, combiner="last")
