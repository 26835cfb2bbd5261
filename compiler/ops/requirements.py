"""What operators ask of the shapes of their operands."""

from __future__ import annotations

from ...ir.checks import require_at_most, require_equal, shape_text
from ...ir.graph import Tensor
from ...ir.symbolic import Extent, Shape, at_most
from ...runtime.errors import Error
from .movement import reshape


def as_scalar(tensor: Tensor, role: str) -> Tensor:
    """Models often hold a scalar as a tensor of one element."""
    require_equal(tensor.size, 1, f"{role} is {tensor}; it must hold one number")
    return reshape(tensor, shape=())


def require_rank(tensor: Tensor, least: int, role: str = "the input", exact: bool = False) -> None:
    if tensor.rank < least or (exact and tensor.rank > least):
        raise Error(f"{role} is {tensor}; its rank must be {'' if exact else 'at least '}{least}")


def require_shape(tensor: Tensor, shape: Shape, role: str) -> None:
    message = (f"{role} is ", *shape_text(tensor.shape), "; it must be ", *shape_text(shape))
    require_equal(tensor.rank, len(shape), *message)
    for have, want in zip(tensor.shape, shape, strict=True):
        require_equal(have, want, *message)


def require_broadcasts(tensor: Tensor, shape: Shape, role: str) -> None:
    """Allow broadcasting one way only: `tensor` must not make the result larger than `shape`."""
    message = (
        *(f"{role} is ", *shape_text(tensor.shape)),
        *("; it must broadcast to ", *shape_text(shape)),
    )
    require_at_most(tensor.rank, len(shape), *message)
    for have, want in zip(reversed(tensor.shape), reversed(shape), strict=False):
        if have != 1:
            require_equal(have, want, *message)


def non_negative(values: Shape, role: str) -> Shape:
    """Return extents or counts, of which none may be negative."""
    for value in values:
        if not at_most(0, value):  # the message is as long as the list
            require_at_most(0, value, f"{role} is ", *shape_text(values), "; none may be negative")
    return values


def divided(extent: Extent, divisor: int, role: str) -> Extent:
    """Return an extent over a divisor that must leave no remainder."""
    require_equal(extent % divisor, 0, f"{role} (", extent, f") must be a multiple of {divisor}")
    return extent // divisor
