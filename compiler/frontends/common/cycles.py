"""Finding a cycle among a model's nodes or functions, and putting it into words."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item", bound=Hashable)

_NAMES_SHOWN = 6


def depth_first(
    starts: Iterable[Item], needs: Callable[[Item], Iterable[Item]]
) -> tuple[list[Item], list[Item]]:
    """Return what `starts` reach, each after all that it needs, and no cycle; or else a cycle.

    Each item of a cycle needs the next, and the last needs the first.
    """
    order: dict[Item, None] = {}
    # An explicit stack, since a chain can be longer than Python lets calls nest.
    path: dict[Item, None] = {}
    pending: list[Iterator[Item]] = [iter(starts)]
    while pending:
        for item in pending[-1]:
            if item in path:
                return [], [*path][[*path].index(item) :]
            if item not in order:
                path[item] = None
                pending.append(iter(needs(item)))
                break
        else:
            pending.pop()
            if path:
                order[path.popitem()[0]] = None
    return list(order), []


def cycle_text(names: Sequence[str], verb: str = "needs") -> str:
    """As in "a needs b, which needs a"."""
    first, *others = names[:_NAMES_SHOWN]
    last = f"{first} by way of {len(names) - _NAMES_SHOWN:,} more"
    steps = [*others, last if len(names) > _NAMES_SHOWN else first]
    return f"{first} {verb} " + f", which {verb} ".join(steps)
