"""The element types of the C interface, by NumPy's names, with NNRt's numbers."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import numpy as np

DTYPE_CODES = {
    "bool": 1,
    "int8": 2,
    "int16": 3,
    "int32": 4,
    "int64": 5,
    "uint8": 6,
    "uint16": 7,
    "uint32": 8,
    "uint64": 9,
    "float16": 10,
    "float32": 11,
    "float64": 12,
    "bfloat16": 64,  # NNRt has none, and may yet use the numbers that follow its own
}


def numpy_dtype(name: str) -> np.dtype[Any]:
    """NumPy has no bfloat16, so it is that of `ml_dtypes` if installed, or else the bits."""
    if name != "bfloat16":
        return np.dtype(name)
    try:
        dtype: np.dtype[Any] = np.dtype(import_module("ml_dtypes").bfloat16)
    except ImportError:
        return np.dtype(np.uint16)
    return dtype


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype.name == "bfloat16"
