"""Reading a flatbuffer's tables by a list of their fields, with no generated code."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from flatbuffers import number_types
from flatbuffers.table import Table

_OFFSET_BYTES = 4


@dataclass(frozen=True)
class Field:
    """`kind` is a dtype, "text" or "table". A vector of uint8 is read as an array, in place."""

    kind: str
    default: float = 0
    is_vector: bool = False
    fields: Fields | None = None  # of a table. One that has none is left unread


Fields: TypeAlias = Mapping[str, Field]  # in the order of their slots


class Flatbuffer:
    def __init__(self, content: bytes) -> None:
        self._content = content
        # Offsets may all lead to one long vector, which would take a quadratic time to read.
        self._room = 2 * len(content)
        self.root = self._table_at(0)

    def read(self, table: Table, fields: Fields) -> dict[str, Any]:
        """Return each field by name. A table that is left out is None, and a vector is empty."""
        slots = enumerate(fields.items())
        return {name: self._field(table, _entry(slot), field) for slot, (name, field) in slots}

    def _field(self, table: Table, entry: int, field: Field) -> Any:
        offset = table.Offset(entry)
        if field.is_vector:
            return self._vector(table, offset, field)
        if field.kind == "text":
            return self._array(table, offset, "uint8").tobytes().decode(errors="backslashreplace")
        if field.kind == "table":
            return self._nested(table.Pos + offset, field) if offset else None
        flags = getattr(number_types, f"{field.kind.capitalize()}Flags")
        return table.Get(flags, table.Pos + offset) if offset else flags.py_type(field.default)

    def _vector(self, table: Table, offset: int, field: Field) -> Any:
        if field.kind != "table":
            array = self._array(table, offset, field.kind)
            return array if field.kind == "uint8" else tuple(array.tolist())
        count = len(self._array(table, offset, "uint32"))
        start = table.Vector(offset) if count else 0
        return tuple(self._nested(start + _OFFSET_BYTES * i, field) for i in range(count))

    def _array(self, table: Table, offset: int, dtype: str) -> Any:
        if not offset:
            return np.empty(0, dtype)
        array = np.frombuffer(self._content, dtype, table.VectorLen(offset), table.Vector(offset))
        self._room -= array.nbytes
        if self._room < 0:
            raise ValueError("its vectors overlap")
        return array

    def _nested(self, place: int, field: Field) -> Any:
        table = self._table_at(place)
        return table if field.fields is None else self.read(table, field.fields)

    def _table_at(self, place: int) -> Table:
        return Table(self._content, Table(self._content, 0).Indirect(place))


def _entry(slot: int) -> int:
    """A table's list of offsets starts with two sizes, and each entry takes two bytes."""
    return 4 + 2 * slot
