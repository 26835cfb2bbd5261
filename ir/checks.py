"""Conditions on extents: proven now if they can be, and otherwise checked by the library."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from ..runtime.errors import Error
from .builder import current_builder
from .symbolic import Expr, Extent, Symbol, as_atom, at_most, minimum, substitute

# Text with extents in it, which the library prints as their values.
Message: TypeAlias = tuple[str | Extent, ...]

_HUGE = 2**40


@dataclass(frozen=True)
class Check:
    """Unless `left relation right` holds, the shapes are refused with `message`."""

    left: Extent
    relation: Literal["==", "<="]
    right: Extent
    message: Message


class RefutedError(Error):
    """A check fails whatever the extents are."""


def require_equal(left: Extent, right: Extent, *message: str | Extent) -> Extent:
    """Tie two extents together, and return the simpler of them."""
    if left != right:
        message += _cap_text(left, right) + _cap_text(right, left)
        _require(Check(left, "==", right, message), refuted=isinstance(left - right, int))
    return min(left, right, key=_complexity)


def require_at_most(left: Extent, right: Extent, *message: str | Extent) -> None:
    if not at_most(left, right):
        _require(Check(left, "<=", right, message), refuted=at_most(right + 1, left))


def shape_text(shape: tuple[Extent, ...]) -> Message:
    """Return a shape as part of a message."""
    parts: list[str | Extent] = [part for extent in shape for part in (", ", extent)]
    return ("[", *parts[1:], "]")


def _require(check: Check, refuted: bool) -> None:
    if refuted:
        raise RefutedError("".join(map(str, check.message)))
    builder = current_builder()
    message = (f"{builder.source}: ", *check.message)
    builder.scope.checks.append(replace(check, message=message))


def _cap_text(free: Extent, capped: Extent) -> Message:
    """Spell out `n == min(n, limit)`, which is what the slice of a table of positions leads to."""
    if not isinstance(free, Expr) or not isinstance(atom := as_atom(free), Symbol):
        return ()
    limit = substitute(capped, {atom: _HUGE})
    if not isinstance(limit, int) or capped != minimum(free, limit):
        return ()
    return (f"; {free} is ", free, f", and this model takes at most {limit}")


def _complexity(extent: Extent) -> int:
    if not isinstance(extent, Expr):
        return 0
    return 1 if isinstance(as_atom(extent), Symbol) else 1 + len(str(extent))
