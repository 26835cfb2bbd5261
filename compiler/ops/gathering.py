"""Operators that index several axes at once by the elements of a tensor."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir import scalar
from ...ir.checks import require_at_most, require_equal, shape_text
from ...ir.graph import INTEGERS, Tensor, constant
from ...ir.operator import Kind, compute, from_known, number, operator, require_dtype
from ...ir.symbolic import Extent, Shape, at_most, product
from ...ir.te import Scalar, to_tir
from ...runtime.errors import Error
from . import elementwise as e
from .guards import checked_indices, guard, guard_indices, range_check
from .movement import arange, expand_dims, narrow, replaced, reshape, squeeze, take
from .requirements import as_scalar, require_rank, require_shape


def positions(shape: Shape, axis: int) -> Tensor:
    """Return each element's index along `axis`, in a form that broadcasts to `shape`."""
    extent = shape[axis]
    return reshape(arange(length=extent), shape=replaced((1,) * len(shape), axis, extent))


def within(values: Tensor, most: Extent, role: str, allowed: Extent = 1) -> Tensor:
    """Return integers as int64. One that is not from 0 to `most` fails the run.

    `allowed` is as for `guard`, where `most` may be negative.
    """
    data = values.data
    if data is not None and data.min(initial=0) >= 0 and at_most(int(data.max(initial=0)), most):
        return constant(data, "int64")
    wide, found = e.cast(values, dtype="int64"), range_check(values, low=0, high=most)
    message = (f"{role} is out of range: it must be from 0 to ", most, ", but is ")
    return guard(wide, *found, message=message, harmless=0, allowed=allowed)


def pick(x: Tensor, at: Sequence[Tensor]) -> Tensor:
    """Index the leading axes of `x` by tensors that broadcast together and are in range."""
    flat = at[0]
    for extent, index in zip(x.shape[1:], at[1:], strict=False):
        flat = e.add(e.multiply(flat, from_known(extent, "int64")), index)
    rows = reshape(x, shape=(product(x.shape[: len(at)]), *x.shape[len(at) :]))
    return take(rows, flat, axis=0)


def gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    """Each row of `indices` picks a slice of `x`. An index out of range fails the run."""
    require_rank(indices, batch_dims + 1, "indices")
    depth, most = indices.shape[-1], x.rank - batch_dims
    if not isinstance(depth, int) or not 1 <= depth <= most:
        raise Error(f"indices is {indices}; its last extent must be fixed, and from 1 to {most}")
    message = (
        *("indices is ", *shape_text(indices.shape), " and the data is ", *shape_text(x.shape)),
        f"; they must agree on the first {batch_dims} axes",
    )
    for axis in range(batch_dims):
        require_equal(indices.shape[axis], x.shape[axis], *message)
    at = [positions(indices.shape[:-1], axis) for axis in range(batch_dims)]
    for i in range(depth):
        column = squeeze(narrow(indices, indices.rank - 1, i, 1), [-1])
        at.append(checked_indices(column, x.shape[batch_dims + i]))
    return pick(x, at)


def one_hot(indices: Tensor, depth: Extent, on: Tensor, off: Tensor, axis: int) -> Tensor:
    """`axis` counts in the result. An index that is negative or too large gives only `off`."""
    require_dtype(indices, INTEGERS, "indices")
    chosen = expand_dims(e.cast(indices, dtype="int64"), [axis])
    axis %= chosen.rank
    is_on = e.equal(chosen, positions(replaced(chosen.shape, axis, depth), axis))
    return e.where(is_on, as_scalar(on, "input on_value"), as_scalar(off, "input off_value"))


def select(flags: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`flags` has the shape of `a` and `b`, or is one flag, or chooses along their first axis."""
    require_shape(b, a.shape, "input b")
    if flags.size == 1:
        flags = as_scalar(flags, "input condition")
    elif flags.rank == 1:
        require_shape(flags, a.shape[:1], "input condition")
        flags = expand_dims(flags, range(1, a.rank))
    else:
        require_shape(flags, a.shape, "input condition")
    return e.where(flags, a, b)


@operator(Kind.INDEX)
def take_along(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    """As `np.take_along_axis`, with a zero for an index out of range."""
    extent = to_tir(x.shape[axis])

    def element(*at: Scalar) -> Scalar:
        index = scalar.cast(indices[at], "int64")
        index = scalar.select(scalar.less(index, 0), scalar.add(index, extent), index)
        is_inside = scalar.logical_and(scalar.less_equal(0, index), scalar.less(index, extent))
        return scalar.guarded(is_inside, x[replaced(at, axis, index)], scalar.constant(0, x.dtype))

    return compute(indices.shape, x.dtype, element)


def gather_elements(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """An index out of range fails the run, once all have been looked up."""
    _require_within(x, indices, axis)
    if indices.data is not None:  # they are checked now, and constants fold with no kernel
        return pick(x, element_places(x, indices, axis))
    return guard_indices(take_along(x, indices, axis=axis), indices, x.shape[axis])


def element_places(x: Tensor, indices: Tensor, axis: int) -> tuple[Tensor, ...]:
    """Return, for each axis of `x`, the position that each element of `indices` stands for."""
    _require_within(x, indices, axis)
    at = [positions(indices.shape, i) for i in range(x.rank)]
    return replaced(at, axis, checked_indices(indices, x.shape[axis]))


def _require_within(x: Tensor, indices: Tensor, axis: int) -> None:
    require_dtype(indices, INTEGERS, "indices")
    require_rank(indices, x.rank, "indices", exact=True)
    message = (
        *("indices is ", *shape_text(indices.shape), " and the data is ", *shape_text(x.shape)),
        f"; indices may be longer only on axis {axis}",
    )
    for wanted, extent in zip(replaced(indices.shape, axis, 0), x.shape, strict=True):
        require_at_most(wanted, extent, *message)


def triangle(x: Tensor, k: Tensor | None, upper: bool) -> Tensor:
    """As `np.triu` or `np.tril`."""
    require_rank(x, 2)
    diagonal = e.cast(as_scalar(k, "k"), dtype="int64") if k else number(0, "int64")
    offsets = e.subtract(positions(x.shape[-2:], 1), positions(x.shape[-2:], 0))
    kept = e.less_equal(diagonal, offsets) if upper else e.less_equal(offsets, diagonal)
    return e.where(kept, x, number(0, x.dtype))
