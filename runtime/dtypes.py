"""The element types of the C interface, by NumPy's names, with NNRt's numbers."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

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


def from_bfloat16_bits(array: NDArray[Any]) -> NDArray[np.float32]:
    return np.asarray(array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def picklable(arrays: Mapping[str, NDArray[Any]]) -> dict[str, object]:
    """Return what unpickles as these arrays, with no need of `ml_dtypes`."""
    return {name: _Bits(x) if x.dtype.name == "bfloat16" else x for name, x in arrays.items()}


class _Bits:
    def __init__(self, array: NDArray[Any]) -> None:
        self._bits = array.view(np.uint16)

    def __reduce__(self) -> tuple[object, tuple[object, ...]]:
        return _as_bfloat16, (self._bits,)


def _as_bfloat16(bits: NDArray[np.uint16]) -> NDArray[Any]:
    return bits.view(numpy_dtype("bfloat16"))
