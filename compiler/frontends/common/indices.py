"""The operand readers, for formats in which no schema has checked the dtype."""

from __future__ import annotations

from ....ir.graph import Tensor
from ....ir.operator import require_dtype
from ....ir.symbolic import Shape
from .operands import known_extents, known_number, known_numbers, known_shape


def extents(tensor: Tensor, role: str) -> Shape:
    return tuple(known_extents(_indices(tensor, role), role))


def counts(tensor: Tensor, role: str) -> Shape:
    return known_shape(_indices(tensor, role), role)


def integers(tensor: Tensor, role: str) -> tuple[int, ...]:
    return tuple(known_numbers(_indices(tensor, role), role))


def integer(tensor: Tensor, role: str) -> int:
    return int(known_number(_indices(tensor, role), role))


def _indices(tensor: Tensor, role: str) -> Tensor:
    require_dtype(tensor, ("int32", "int64"), role)
    return tensor
