"""Plain access to the classes that the `tflite` package generated from the schema."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..common.unsupported import unsupported


def schema() -> Any:
    try:
        return import_module("tflite")
    except ImportError as error:
        raise unsupported(
            f"reading a TFLite model needs the package tflite ({error}); install it with: "
            'pip install "nnkiln[tflite]"'
        ) from None


@cache
def enum_names(enum: str) -> Mapping[int, str]:
    members = vars(getattr(schema(), enum)).items()
    return {number: name for name, number in members if not name.startswith("_")}


def vector(table: Any, field: str) -> NDArray[Any]:
    """Return a field's numbers, without copying them. One that is left out is empty."""
    if getattr(table, f"{field}IsNone")():
        return np.empty(0, np.uint8)
    return np.asarray(getattr(table, f"{field}AsNumpy")())


def tables(table: Any, field: str) -> list[Any]:
    return [getattr(table, field)(i) for i in range(getattr(table, f"{field}Length")())]


def union(table: Any, field: str, enum: str) -> Any:
    """Return the table that a field holds, or None if it has none of a kind that is known."""
    kind, stored = enum_names(enum).get(getattr(table, f"{field}Type")()), getattr(table, field)()
    if stored is None or kind in (None, "NONE"):
        return None
    found = getattr(schema(), str(kind))()
    found.Init(stored.Bytes, stored.Pos)
    return found


def text(stored: bytes | None) -> str:
    return (stored or b"").rstrip(b"\0").decode(errors="backslashreplace")


class Slots:
    """A table's fields by their position in the schema, for those that the package lacks."""

    def __init__(self, table: Any) -> None:
        self._table = getattr(table, "_tab", table)

    def number(self, position: int, kind: str) -> int:
        """`kind` is as in "Uint32"."""
        flags = getattr(import_module("flatbuffers.number_types"), f"{kind}Flags")
        return int(self._table.GetSlot(_slot(position), 0, flags))

    def text(self, position: int) -> str:
        offset = self._table.Offset(_slot(position))
        return text(self._table.String(offset + self._table.Pos)) if offset else ""

    def has(self, position: int) -> bool:
        return bool(self._table.Offset(_slot(position)))

    def tables(self, position: int) -> list[Slots]:
        outer = self._table
        if not (offset := outer.Offset(_slot(position))):
            return []
        places = (outer.Vector(offset) + 4 * i for i in range(outer.VectorLen(offset)))
        return [Slots(type(outer)(outer.Bytes, outer.Indirect(place))) for place in places]


def _slot(position: int) -> int:
    """A table's list of offsets starts with two sizes, and each entry takes two bytes."""
    return 4 + 2 * position
