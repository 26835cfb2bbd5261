"""Writing elements to places that data gives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from tvm import tirx

from ...ir import scalar
from ...ir.graph import Tensor
from ...ir.operator import Kind, common_dtype, number, operator
from ...ir.symbolic import Extent, Shape, broadcast_indices, ceil_div, product
from ...ir.te import Scalar, int64, to_tir
from ...runtime.errors import Error
from .elementwise import where
from .guards import checked_indices
from .movement import broadcast_to, expand_dims, narrow, reshape, squeeze, unravel
from .procedures import Array, Procedure, procedure
from .requirements import as_scalar, non_negative, require_shape

# A task takes this many elements of every slice: enough that tasks seldom share a cache line.
_COLUMNS_PER_TASK = 1024

Combiner: TypeAlias = Literal["last", "sum", "product", "max", "min"]

_COMBINERS: dict[Combiner, Callable[[Scalar, Scalar], Scalar]] = {
    "last": lambda old, new: new,
    "sum": scalar.add,
    "product": scalar.multiply,
    "max": scalar.maximum,
    "min": scalar.minimum,
}


@operator(Kind.OPAQUE)
def place_slices(
    x: Tensor, updates: Tensor, *places: Tensor, shape: Shape, axis: int, combiner: Combiner
) -> Tensor:
    """Return `x`, broadcast to `shape`, with `updates` combined into it in their order.

    `places` broadcast to `updates`, are in range, and index the axes from `axis` on. The axes
    before and after those are the first and last of `updates` too.
    """
    end = axis + len(places)
    outer, grid, rest = shape[:axis], shape[axis:end], shape[end:]
    listed = updates.shape[axis : updates.rank - len(rest)]
    pieces = ceil_div(product(rest), _COLUMNS_PER_TASK)

    def columns(p: Procedure, task: Scalar, x: Array, updates: Array, *arrays: Array) -> None:
        *places, y = arrays
        *row, piece = unravel(task, (*outer, pieces))
        first = int64(0) if pieces == 1 else piece * _COLUMNS_PER_TASK
        count: Scalar | Extent = product(rest)

        def copy(*at: Scalar) -> None:
            y[(*row, *at)] = x[broadcast_indices(x.shape, (*row, *at))]

        if pieces == 1:
            with p.loop(product(shape[axis:]), independent=True) as j:
                copy(*unravel(j, shape[axis:]))
        else:
            count = tirx.Min(to_tir(count) - first, int64(_COLUMNS_PER_TASK))
            with p.loop(product(grid)) as place, p.loop(count, independent=True) as j:
                copy(*unravel(place, grid), *unravel(first + j, rest))
        with p.loop(product(listed)) as i, p.loop(count, independent=True) as j:
            column = unravel(first + j, rest)
            source = (*row, *unravel(i, listed), *column)
            target = (*row, *(at[broadcast_indices(at.shape, source)] for at in places), *column)
            y[target] = _COMBINERS[combiner](y[target], updates[source])

    result = Tensor(common_dtype(x, updates), shape)
    return procedure([x, updates, *places], [result], product(outer) * pieces, columns)[0]


def slice_places(indices: Tensor, updates: Tensor, shape: Shape) -> Sequence[Tensor]:
    """Return the `places` that rows of `indices` name. An index out of range fails the run."""
    depth = indices.shape[-1] if indices.rank else 0
    if not isinstance(depth, int):  # the ranks leave it one value
        depth = indices.rank - 1 + len(shape) - updates.rank
    if not 1 <= depth <= len(shape):
        raise Error(
            f"indices is {indices} and updates is {updates}; an index's length must be from 1 to "
            f"the result's rank, {len(shape)}"
        )
    require_shape(indices, (*indices.shape[:-1], depth), "the tensor of indices")
    require_shape(updates, (*indices.shape[:-1], *shape[depth:]), "the tensor of updates")
    last = indices.rank - 1
    columns = [squeeze(narrow(indices, last, axis, 1), [last]) for axis in range(depth)]
    return [
        expand_dims(checked_indices(column, extent), range(last, updates.rank))
        for column, extent in zip(columns, shape, strict=False)
    ]


def scatter_nd(indices: Tensor, updates: Tensor, shape: Shape) -> Tensor:
    """Return zeros with `updates` at `indices`. The last wins."""
    places = slice_places(indices, updates, non_negative(shape, "shape"))
    zero = number(0, updates.dtype)
    return place_slices(zero, updates, *places, shape=shape, axis=0, combiner="last")


def sparse_to_dense(indices: Tensor, shape: Shape, values: Tensor, default: Tensor) -> Tensor:
    """Return `default` with `values` at `indices`, which for a vector need no second axis."""
    count = product(indices.shape[:1])
    places = indices if indices.rank > 1 else reshape(indices, shape=(count, 1))
    given, placed = (
        scatter_nd(places, broadcast_to(updates, shape=(count,)), shape)
        for updates in (number(True, "bool"), values)
    )
    return where(given, placed, as_scalar(default, "the default"))
