"""Checks on how a user describes a tensor: its name, its extents and their ranges."""

from __future__ import annotations

import math
from enum import IntEnum
from typing import Any, TypeVar

import numpy as np

from ....ir.symbolic import format_shape
from ....runtime.errors import Error
from .arrays import is_integer

Member = TypeVar("Member", bound=IntEnum)

# NNRt's limits.
_MAX_RANK = 10
_BYTES_LIMIT = 2**32


def read_name(name: object) -> str:
    if not isinstance(name, str) or not name or "\0" in name:
        raise Error(f"the name is {name!r}; it must be a string that is not empty and has no NUL")
    return name


def read_shape(shape: Any, dtype: str, named: bool = False) -> tuple[Any, ...]:
    """Return extents that are positive ints, -1, or strings if they may be `named`."""
    is_list = isinstance(shape, list | tuple) or (isinstance(shape, np.ndarray) and shape.ndim == 1)
    if not is_list or not all(_is_extent(extent, named) for extent in shape):
        dynamic = "a name or -1" if named else "-1"
        raise Error(f"the shape is {shape!r}; it must list extents that are positive, or {dynamic}")
    extents = tuple(n if isinstance(n, str) else int(n) for n in shape)
    if len(extents) > _MAX_RANK:
        raise Error(f"the shape has {len(extents)} extents; it may have at most {_MAX_RANK}")
    fixed = math.prod(n for n in extents if isinstance(n, int) and n > 0)
    if fixed * np.dtype(dtype).itemsize >= _BYTES_LIMIT:
        raise Error(f"the tensor is {dtype}{format_shape(shape)}; it must stay under 4 GiB")
    return extents


def read_range(ends: Any, role: str) -> tuple[int, int]:
    is_pair = isinstance(ends, list | tuple) and len(ends) == 2 and all(map(is_integer, ends))
    if not is_pair or not 0 <= ends[0] <= ends[1] < 2**63:
        raise Error(f"the range of {role} is {ends!r}; it must be (low, high), 0 <= low <= high")
    return int(ends[0]), int(ends[1])


def read_member(enum: type[Member], value: Any, role: str) -> Member:
    # A member of another enumeration is a mix-up, even if its number is valid here.
    foreign = isinstance(value, IntEnum) and not isinstance(value, enum)
    if foreign or not is_integer(value) or value not in enum._value2member_map_:
        raise Error(f"{role} is {value!r}; it must be an nnrt.{enum.__name__}")
    return enum(value)


def _is_extent(extent: Any, named: bool) -> bool:
    if isinstance(extent, str):
        return named and bool(extent) and "\0" not in extent
    return is_integer(extent) and bool(extent > 0 or extent == -1)
