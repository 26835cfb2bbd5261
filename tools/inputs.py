"""The arrays that commands read, make up and write."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ..runtime.arrays import Array
from ..runtime.errors import Error, ReturnCode
from ..runtime.feeds import (
    DEFAULT_BATCH,
    DEFAULT_EXTENT,
    Feed,
    Inputs,
    Shapes,
    make_feed,
    read_arrays,
    shapes_of,
)
from ..runtime.text import terminable

__all__ = [
    "DEFAULT_BATCH",
    "DEFAULT_EXTENT",
    "Feed",
    "Inputs",
    "Shapes",
    "make_feed",
    "read_arrays",
    "shapes_of",
    "write_arrays",
]

_MAX_MEMBER = 65_535  # in bytes, of a name in a zip file


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    members: dict[str, Array] = {}
    for name, array in arrays.items():
        member = f"{terminable(name)}.npy"
        if member in members or len(member.encode()) > _MAX_MEMBER:
            problem = "is taken once NUL is spelled out" if member in members else "is too long"
            message = f'cannot write {path}: the name "{name[:80]}" {problem}; rename that output'
            raise Error(message)
        members[member] = array
    # `numpy.savez` would rename the file, and cannot store an array that is called "file".
    try:
        with zipfile.ZipFile(path, "w") as archive:
            for member, array in members.items():
                with archive.open(member, "w", force_zip64=True) as file:
                    np.save(file, array, allow_pickle=False)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}", ReturnCode.INVALID_PATH) from None
