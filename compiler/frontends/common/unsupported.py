"""Refusing what a model may validly hold, but nnkiln cannot translate."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ....runtime.errors import Error, ReturnCode

_NAMES_SHOWN = 3


def unsupported(message: str) -> Error:
    return Error(message, ReturnCode.UNSUPPORTED)


def refuse_operators(
    uses: Iterable[tuple[str, str]], verb: str, page: str, hints: Sequence[str] = ()
) -> None:
    """Report all at once each pair of an unsupported operator and a node's name, if any.

    An operator may be followed by a reason in brackets. `verb` says how such a model is made.
    """
    users: dict[str, list[str]] = defaultdict(list)
    for operator, node in uses:
        users[operator].append(node)
    if not users:
        return
    count = "1 operator that is" if len(users) == 1 else f"{len(users)} operators that are"
    lines = [f"the model uses {count} not supported"]
    lines += [f"  {operator}: {_listed(nodes)}" for operator, nodes in users.items()]
    lines += [f"try: {hint}" for hint in hints]
    missing = ", ".join(dict.fromkeys(operator.partition(" (")[0] for operator in users))
    remedy = f"{verb} the model without {missing} ({page} lists what is supported)"
    lines.append(f"try: {remedy}, or cut it short before these nodes with output_names")
    raise unsupported("\n".join(lines))


def _listed(names: Sequence[str]) -> str:
    shown = ", ".join(f'"{name}"' for name in names[:_NAMES_SHOWN])
    rest = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return f"{'node' if len(names) == 1 else 'nodes'} {shown}{rest}"
