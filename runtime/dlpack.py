"""Views a DLPack tensor as a NumPy array, also where NumPy alone cannot."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from .dtypes import numpy_dtype
from .memory import Array

# By a capsule's name, where its structure has the element type: a code, bits, and 16-bit lanes.
_TYPE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
_BFLOAT16, _UINT16 = bytes([4, 16, 1, 0]), bytes([1, 16, 1, 0])

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def is_dlpack(value: object) -> bool:
    return not isinstance(value, np.ndarray) and (
        hasattr(value, "__dlpack__") or type(value).__name__ == "PyCapsule"
    )


def from_dlpack(value: Any) -> Array:
    """Take an object with `__dlpack__`, or the capsule itself, which is then used up."""
    if hasattr(value, "resolve_neg"):  # PyTorch exports a lazily negated tensor without its sign
        value = value.resolve_neg()
    exporter = _Exporter(value)
    array: Array = np.from_dlpack(exporter)
    return array.view(numpy_dtype("bfloat16")) if exporter.is_bfloat16 else array


class _Exporter:
    """Hands NumPy a bfloat16 tensor as its bits."""

    def __init__(self, value: Any) -> None:
        self._value, self.is_bfloat16 = value, False

    def __dlpack__(self, /, **options: Any) -> Any:
        value = self._value
        capsule = value.__dlpack__(**options) if hasattr(value, "__dlpack__") else value
        name = _capsule_name(capsule)
        if name not in _TYPE_OFFSETS:
            raise ValueError("its capsule has been used already, or is not DLPack's")
        element = _capsule_address(capsule, name) + _TYPE_OFFSETS[name]
        self.is_bfloat16 = ctypes.string_at(element, len(_BFLOAT16)) == _BFLOAT16
        if self.is_bfloat16:
            ctypes.memmove(element, _UINT16, len(_UINT16))
        return capsule
