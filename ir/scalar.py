"""Arithmetic on the elements of tensors, with IEEE meaning.

Python's operators on TVM expressions treat floats as real numbers: `x * 0` becomes 0 and `x != x`
is false. Rules use them for indices only, and these functions for data.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce as fold
from typing import Any

import numpy as np
from tvm import ir, te, tirx

from .graph import FLOATS, INTEGERS, SIGNED
from .te import Scalar, dtype_of


def constant(value: Any, dtype: str) -> Scalar:
    with np.errstate(over="ignore"):
        return tirx.const(np.array(value).astype(dtype).item(), dtype)


def is_float(x: Scalar) -> bool:
    return dtype_of(x) in FLOATS


def _binary(node: Callable[[Scalar, Scalar], Scalar]) -> Callable[[Scalar, Scalar], Scalar]:
    """Apply a TIR node as it is. One operand may be a Python number."""
    return lambda a, b: node(*_matched(a, b))


def _matched(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    if isinstance(a, int | float):
        return constant(a, dtype_of(b)), b
    return a, constant(b, dtype_of(a)) if isinstance(b, int | float) else b


add = _binary(tirx.Add)
subtract = _binary(tirx.Sub)
multiply = _binary(tirx.Mul)
divide = _binary(tirx.Div)  # integers round toward zero; the caller keeps the divisor safe
equal = _binary(tirx.EQ)
less = _binary(tirx.LT)
less_equal = _binary(tirx.LE)
logical_and = _binary(tirx.And)
logical_or = _binary(tirx.Or)


def logical_not(x: Scalar) -> Scalar:
    return tirx.Not(x)


def all_of(conditions: Sequence[Scalar]) -> Scalar:
    return fold(logical_and, conditions) if conditions else constant(True, "bool")


def select(condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
    """Choose between two values that are both safe to compute."""
    return tirx.Select(condition, *_matched(a, b))


def guarded(condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
    """Choose between two values, and read only the tensors of the chosen one."""
    return tirx.if_then_else(condition, *_matched(a, b))


def function(name: str, *arguments: Scalar) -> Scalar:
    """Apply one of TIR's float functions, such as "exp", "fabs" or "nearbyint"."""
    namespace = "prim" if name in ("ceil", "log2") else "tirx"  # where TVM registers each
    return ir.Call(f"{namespace}.{name}", list(arguments), ret_ty=dtype_of(arguments[0]))


def is_nan(x: Scalar) -> Scalar:
    return ir.Call("tirx.isnan", [x], ret_ty="bool") if is_float(x) else constant(False, "bool")


def negative(x: Scalar) -> Scalar:
    return multiply(x, -1.0) if is_float(x) else subtract(0, x)


def maximum(a: Scalar, b: Scalar) -> Scalar:
    """NaN wins, as in NumPy."""
    return _extreme(*_matched(a, b), less)


def minimum(a: Scalar, b: Scalar) -> Scalar:
    """NaN wins, as in NumPy."""
    return _extreme(*_matched(a, b), lambda x, y: less(y, x))


def _extreme(a: Scalar, b: Scalar, loses: Callable[[Scalar, Scalar], Scalar]) -> Scalar:
    if _is_number(a):
        a, b = b, a
    if _is_number(b) or not is_float(b):
        return select(loses(a, b), b, a)  # one instruction, and a NaN in `a` stays
    # The inner select is still that instruction, and a total waits for no comparison's mask.
    return select(is_nan(b), math.nan, select(loses(a, b), b, a))


def _is_number(x: Scalar) -> bool:
    return isinstance(x, tirx.FloatImm) and not math.isnan(x.value)


def cast(x: Scalar, dtype: str) -> Scalar:
    """For an integer dtype, the caller keeps a float in range. Data goes through `convert`."""
    if dtype_of(x) == dtype:
        return x
    return logical_not(equal(x, 0)) if dtype == "bool" else tirx.Cast(dtype, x)


def convert(x: Scalar, dtype: str) -> Scalar:
    """As `cast`, for any value. To LLVM a float that does not fit its integer is poison.

    Every target does as x86 does: a float goes by way of int32, or int64 if the dtype needs it,
    and becomes the lowest of those if it is NaN or does not fit. Then it wraps.
    """
    if not is_float(x) or dtype not in INTEGERS:
        return cast(x, dtype)
    signed = "int32" if np.can_cast(dtype, "int32") else "int64"
    x, end = x if dtype_of(x) == "float64" else cast(x, "float32"), -float(np.iinfo(signed).min)
    if dtype == "uint64":
        is_upper_half = logical_and(less_equal(end, x), less(x, 2 * end))
        x = select(is_upper_half, subtract(x, 2 * end), x)
    return cast(cast(select(less(function("fabs", x), end), x, -end), signed), dtype)


def shift(x: Scalar, amount: Scalar, *, left: bool) -> Scalar:
    """An amount that is negative, or not below the width, shifts every bit out."""
    dtype = dtype_of(x)
    last = np.iinfo(dtype).bits - 1
    safe = tirx.BitwiseAnd(amount, constant(last, dtype))
    shifted = (tirx.LShift if left else tirx.RShift)(x, safe)
    emptied = tirx.RShift(x, constant(last, dtype)) if dtype in SIGNED and not left else 0
    return select(equal(safe, amount), shifted, emptied)


def lowest(dtype: str) -> Scalar:
    if dtype in FLOATS:
        return constant(-math.inf, dtype)
    return constant(0 if dtype == "bool" else np.iinfo(dtype).min, dtype)


def highest(dtype: str) -> Scalar:
    if dtype in FLOATS:
        return constant(math.inf, dtype)
    return constant(1 if dtype == "bool" else np.iinfo(dtype).max, dtype)


_REDUCERS: dict[str, tuple[Callable[[Scalar, Scalar], Scalar], Callable[[str], Scalar]]] = {
    "sum": (add, lambda dtype: constant(0, dtype)),
    "product": (multiply, lambda dtype: constant(1, dtype)),
    "max": (maximum, lowest),
    "min": (minimum, highest),
    "all": (logical_and, highest),
    "any": (logical_or, lowest),
}


def reduce(name: str, value: Scalar, axes: Sequence[Any]) -> Scalar:
    """Reduce `value` over axes from `reduce_axis`. It must be the whole of a rule."""
    combine, identity = _REDUCERS[name]
    reducer = te.comm_reducer(lambda a, b: combine(a, b), lambda dtype: identity(str(dtype)), name)
    return reducer(value, axis=list(axes))
