"""The arrays that commands read, make up and write."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ...runtime.arrays import Array
from ...runtime.errors import Error, ReturnCode
from ...runtime.feeds import (
    DEFAULT_BATCH,
    DEFAULT_EXTENT,
    Feed,
    Inputs,
    Shapes,
    make_feed,
    read_arrays,
    shapes_of,
)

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


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    # `numpy.savez` would rename the file, and cannot store an array that is called "file".
    try:
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}", ReturnCode.INVALID_PATH) from None
