"""Names what a group computes, in words that outlast a model and a release.

    matmul(float32[1,~128,384], constant float32[384,1536]) add gelu -> [1,~128,1536]

`~128` is a dynamic extent that was timed at 128, and `?` one that may be anything. Records are
stored under these keys, so a change to their form orphans every record that users have.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import is_dataclass
from enum import Enum
from numbers import Integral

from ...ir.graph import Tensor
from ...ir.operator import Kind
from ...ir.symbolic import Expr, Symbol, substitute
from ..ops.movement import transpose
from .lowering import Lowering

_EXTENT = re.compile(r"(\?|~?-?\d+)")


def problem_key(lowering: Lowering, extents: Mapping[Symbol, int] | None = None) -> str:
    """Leave out names, the values of constants, reshapes, and a last change of layout."""

    def text(value: object) -> str:
        if isinstance(value, Expr):
            return "?" if extents is None else f"~{substitute(value, extents)}"
        if isinstance(value, Tensor):
            prefix = "" if value.data is None else "constant "
            return f"{prefix}{value.dtype}{text(value.shape)}"
        if isinstance(value, tuple):
            return f"[{','.join(map(text, value))}]"
        if is_dataclass(value):
            return text(tuple(vars(value).values()))
        if isinstance(value, Enum):
            return value.name
        return str(value) if isinstance(value, Integral | str | None) else "_"

    group, words = lowering.group.untransposed or lowering.group, []
    for node in group.nodes:
        operator = node.operator
        settings = [f"{name}={text(value)}" for name, value in sorted(node.attributes.items())]
        if operator is transpose:
            words.append(f"transpose{text(node.attributes['order'])}")
        elif operator.kind in (Kind.ELEMENTWISE, Kind.INDEX):
            words.append(operator.name)
        elif operator.kind is not Kind.VIEW:
            words.append(f"{operator.name}({', '.join([*map(text, node.inputs), *settings])})")
    if group.anchor is None:
        words.insert(0, f"[{', '.join(map(text, lowering.inputs))}]")
    if lowering.options.precision != "float32":
        words.append(f"in {lowering.options.precision}")
    return " ".join([*words, "->", *map(text, group.root.outputs)])


def outline(key: str) -> tuple[str, ...]:
    """Return what is left without numbers. Only keys with the same outline can match."""
    return tuple(_EXTENT.split(key)[::2])


def matches(key: str, recorded: str) -> bool:
    """Say whether a kernel can take the extents that a record with its outline was timed at."""
    pairs = zip(_EXTENT.findall(key), _EXTENT.findall(recorded), strict=True)
    return all(ours in ("?", theirs.lstrip("~")) for ours, theirs in pairs)


def is_same_kernel(key: str, recorded: str) -> bool:
    """Say whether a record was timed with the same extents fixed and the same ones dynamic."""
    return key == re.sub(r"~-?\d+", "?", recorded)
