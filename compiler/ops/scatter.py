"""Writing elements to places that data gives."""

from __future__ import annotations

from tvm import tirx

from ...runtime.errors import Error
from ...schedules.expressions import Scalar, int64, to_tir
from ...schedules.symbolic import Extent, Shape, ceil_div, product
from ..graph import Tensor
from . import scalar
from .definition import Kind, from_known, number, operator
from .elementwise import add, multiply
from .guards import checked_indices
from .movement import narrow, squeeze
from .procedures import Array, Procedure, procedure, unravel
from .requirements import non_negative, require_shape

# A task takes this many elements of every slice: enough that tasks seldom share a cache line.
_COLUMNS_PER_TASK = 1024


@operator(Kind.OPAQUE)
def place_slices(places: Tensor, updates: Tensor, *, grid: Shape, rest: Shape) -> Tensor:
    """Put each slice of `updates` at its row-major place in `grid`, among zeros. The last wins."""

    def columns(p: Procedure, task: Scalar, places: Array, updates: Array, y: Array) -> None:
        first = task * _COLUMNS_PER_TASK
        count: Scalar | Extent = product(rest)
        if tasks != 1:
            count = tirx.Min(to_tir(count) - first, int64(_COLUMNS_PER_TASK))
        with p.loop(product(grid)) as place, p.loop(count, independent=True) as j:
            y[(*unravel(place, grid), *unravel(first + j, rest))] = scalar.constant(0, y.dtype)
        with p.loop(product(places.shape)) as i:
            source = unravel(i, places.shape)
            target = unravel(p.let(places[source]), grid)
            with p.loop(count, independent=True) as j:
                column = unravel(first + j, rest)
                y[(*target, *column)] = updates[(*source, *column)]

    tasks = ceil_div(product(rest), _COLUMNS_PER_TASK)
    return procedure([places, updates], [Tensor(updates.dtype, (*grid, *rest))], tasks, columns)[0]


def scatter_nd(indices: Tensor, updates: Tensor, shape: Shape) -> Tensor:
    """Return zeros with `updates` at `indices`. An index out of range fails the run."""
    non_negative(shape, "shape")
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
    last, places = indices.rank - 1, number(0, "int64")
    for axis, extent in enumerate(shape[:depth]):
        index = checked_indices(squeeze(narrow(indices, last, axis, 1), [last]), extent)
        places = add(multiply(places, from_known(extent, "int64")), index) if axis else index
    return place_slices(places, updates, grid=shape[:depth], rest=shape[depth:])
