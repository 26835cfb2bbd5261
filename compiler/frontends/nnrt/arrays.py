"""Turns the numbers, lists, arrays and dtypes that users give into checked NumPy arrays."""

from __future__ import annotations

import reprlib
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ....ir.graph import FLOATS, NUMPY_DTYPES
from ....ir.symbolic import Expr
from ....runtime.errors import Error
from .enums import DataType

DType: TypeAlias = DataType | int | DTypeLike


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def dtype_name(dtype: Any) -> str:
    """Return NumPy's name for a `DataType`, its number, or anything that `np.dtype` takes."""
    try:
        name = DataType(dtype).name.lower() if is_integer(dtype) else np.dtype(dtype).name
    except (TypeError, ValueError):
        name = ""
    if name not in NUMPY_DTYPES or dtype is None:  # NumPy reads None as float64
        raise Error(f"the dtype is {dtype!r}; it must be one of {', '.join(NUMPY_DTYPES)}")
    return name


def natural_dtype(value: Any, role: str) -> str:
    """Return an array's own dtype. Python's numbers are bool, int32 (int64 if need be), float32."""
    array = _as_given(value, role)
    if array.dtype != object and isinstance(value, np.ndarray | np.generic):
        return dtype_name(array.dtype)
    if array.dtype.kind == "b":
        return "bool"
    if array.dtype.kind == "f" and array.size:
        return "float32"
    return "int32" if array.dtype != object and _holds("int32", array) else "int64"


def to_array(value: Any, dtype: str, role: str) -> NDArray[Any]:
    """Return a copy in `dtype`. Floats may be rounded; any other change of value is refused.

    A list with dynamic extents in it gives an array of objects, for `from_known`.
    """
    array = _as_given(value, role)
    if array.dtype == object and any(isinstance(item, Expr) for item in array.flat):
        if dtype in ("int32", "int64"):
            numbers = [item for item in array.flat if not isinstance(item, Expr)]
            to_array(numbers, dtype, role)
            return array.copy()
    elif dtype in FLOATS:
        with np.errstate(over="ignore"):
            result = array.astype(dtype)
        if np.array_equal(np.isinf(result), np.isinf(array.astype(np.float64))):
            return result
    else:
        # NumPy makes floats of a list that mixes small integers with those beyond int64.
        exact = np.array(value, object) if isinstance(value, list | tuple) else array
        if _holds(dtype, array if array.dtype.kind != "f" else exact):
            return np.array(exact, dtype)
    raise Error(f"{role} is {reprlib.repr(value)}, which {dtype} cannot hold")


def cast_number(value: float, dtype: str, role: str) -> Any:
    """Return a float as CAST converts it. What an integer dtype cannot hold is refused."""
    if dtype == "bool" or dtype in FLOATS:
        with np.errstate(over="ignore"):
            return np.array(value).astype(dtype).item()
    return to_array(float(np.trunc(value)), dtype, role).item()


def _as_given(value: Any, role: str) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        array = np.array(None)
    if array.dtype.kind in "biuf" or all(_is_extent(item) for item in array.flat):
        return array
    raise Error(
        f"{role} is {reprlib.repr(value)}; it must be a number, an array or a regular list of them"
    )


def _is_extent(item: object) -> bool:
    return isinstance(item, Expr) or (isinstance(item, int) and abs(item) < 2**64)


def _holds(dtype: str, array: NDArray[Any]) -> bool:
    if not array.size:
        return True
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    with np.errstate(invalid="ignore"):
        whole = array.dtype.kind in "biu" or bool(np.all(array % 1 == 0))
    return whole and low <= int(array.min()) and int(array.max()) <= high
