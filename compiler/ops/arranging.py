"""Compositions of views that give a tensor a new shape, repeat it or cut it into parts."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from ...ir.checks import require_at_most, require_equal, shape_text
from ...ir.graph import Tensor
from ...ir.operator import from_known
from ...ir.symbolic import Expr, Extent, Shape, at_most, format_shape, is_negative, product
from ...runtime.errors import Error
from .movement import broadcast_to, expand_dims, narrow, replaced, reshape, squeeze
from .requirements import divided

_MAX_INT32 = 2**31 - 1


def flatten(x: Tensor, axis: int) -> Tensor:
    """Return a matrix whose rows are the axes before `axis`."""
    if not -x.rank <= axis <= x.rank:
        raise Error(f"axis is {axis} for {x}; it must be from {-x.rank} to {x.rank}")
    return reshape(x, shape=(product(x.shape[:axis]), product(x.shape[axis:])))


def squeeze_all(x: Tensor) -> Tensor:
    """Remove every extent of 1."""
    for axis, extent in enumerate(x.shape):
        # The result's rank is settled now, so a dynamic extent must not turn out to be 1.
        if isinstance(extent, Expr):
            remedy = "; with no axes given, a dynamic extent must be at least 2"
            require_at_most(2, extent, f"axis {axis} has extent ", extent, remedy)
    return squeeze(x, [axis for axis, extent in enumerate(x.shape) if extent == 1])


def tile(x: Tensor, counts: Sequence[Extent]) -> Tensor:
    """As `np.tile`, with a count for each axis. Any more come first, and add axes."""
    if len(counts) < x.rank:
        found = f"multiples is {format_shape(counts)}"
        raise Error(f"{found}; it must have a number for each axis of {x}")
    x = expand_dims(x, range(len(counts) - x.rank))
    for axis, count in enumerate(counts):
        if count != 1:
            copies = broadcast_to(
                expand_dims(x, [axis]), shape=(*x.shape[:axis], count, *x.shape[axis:])
            )
            x = reshape(copies, shape=replaced(x.shape, axis, count * x.shape[axis]))
    return x


def split(x: Tensor, axis: int, sizes: Shape, role: str = "the parts") -> list[Tensor]:
    """Cut an axis, which is not negative, into parts of these sizes."""
    extent = x.shape[axis]
    found = (f"axis {axis} has extent ", extent, f" and {role} are ", *shape_text(sizes))
    require_equal(sum(sizes), extent, *found, "; they must add up to it")
    for size in sizes:
        if not at_most(0, size):  # the message is as long as the list
            require_at_most(0, size, *found, "; none may be negative")
    ends = accumulate(sizes)
    return [narrow(x, axis, end - size, size) for end, size in zip(ends, sizes, strict=True)]


def select(x: Tensor, axis: int, index: Extent, name: str) -> Tensor:
    """Take one position of an axis, and remove the axis."""
    extent = x.shape[axis]
    message = (f"{name} is ", index, " on an axis that is removed; it must be from ", -extent)
    require_at_most(-extent, index, *message, " to ", extent - 1)
    require_at_most(index, extent - 1, *message, " to ", extent - 1)
    return squeeze(narrow(x, axis, index + is_negative(index) * extent, 1), [axis])


def split_evenly(x: Tensor, axis: int, count: int) -> list[Tensor]:
    size = divided(x.shape[axis], count, f"for {count} equal parts, the extent of axis {axis}")
    return split(x, axis, (size,) * count)


def shape_as_int32(x: Tensor) -> Tensor:
    for axis, extent in enumerate(x.shape):
        limit = f"; the int32 result holds at most {_MAX_INT32}"
        require_at_most(extent, _MAX_INT32, f"axis {axis} has extent ", extent, limit)
    return from_known(x.shape, "int32")
