"""Arithmetic, comparisons, logic and casts."""

from __future__ import annotations

import math
from functools import reduce

import numpy as np

from .....ir.graph import FLOATS, UNSIGNED, Tensor, constant
from .....ir.operator import number
from ....ops import arithmetic, bitwise, reduction
from ....ops import elementwise as e
from ....ops.activations import rounded_once
from ....ops.arithmetic import affine
from ....ops.reduction import widened
from ...common.operands import require_choice
from ..reading import read_dtype
from ..registry import Translation, converter

# The operators that have no attributes and need no more than a line.
_PLAIN: dict[str, Translation] = {
    "Abs": e.absolute,
    "Acos": e.acos,
    "Acosh": e.acosh,
    "Add": e.add,
    "And": e.logical_and,
    "Asin": e.asin,
    "Asinh": e.asinh,
    "Atan": e.atan,
    "Atanh": e.atanh,
    "BitwiseAnd": bitwise.bitwise_and,
    "BitwiseNot": bitwise.bitwise_not,
    "BitwiseOr": bitwise.bitwise_or,
    "BitwiseXor": bitwise.bitwise_xor,
    "Ceil": e.ceil,
    "Cos": e.cos,
    "Cosh": e.cosh,
    "Div": arithmetic.divide,
    "Equal": e.equal,
    "Exp": e.exp,
    "Floor": e.floor,
    "Greater": lambda a, b: e.less(b, a),
    "GreaterOrEqual": lambda a, b: e.less_equal(b, a),
    "Identity": lambda x: x,
    "IsNaN": e.is_nan,
    "Less": e.less,
    "LessOrEqual": e.less_equal,
    "Max": lambda *xs: reduce(e.maximum, xs),
    "Min": lambda *xs: reduce(e.minimum, xs),
    "Mul": e.multiply,
    "Neg": e.negative,
    "Not": e.logical_not,
    "Or": e.logical_or,
    "Reciprocal": lambda x: e.quotient(number(1, x.dtype), x),
    "Round": e.round_to_even,
    "Sin": e.sin,
    "Sinh": e.sinh,
    "Sqrt": e.sqrt,
    "Sub": e.subtract,
    "Sum": lambda *xs: reduce(e.add, xs),
    "Tan": e.tan,
    "Where": e.where,
    "Xor": lambda a, b: e.logical_not(e.equal(a, b)),
}
for _op_type, _translation in _PLAIN.items():
    converter(_op_type)(_translation)


@converter("Erf")
def erf(x: Tensor) -> Tensor:
    return e.erf(x) if x.dtype in FLOATS else e.cast(e.erf(_double(x)), dtype=x.dtype)


@converter("Expm1")
@rounded_once
def exp_minus_one(x: Tensor) -> Tensor:
    # Near 0 the subtraction would cancel the digits. With t = tanh(x / 2) it is 2t / (1 - t).
    t, size = e.tanh(affine(x, 0.5, 0)), e.absolute(x)
    near = e.quotient(affine(t, 2, 0), affine(t, -1, 1))
    result = e.where(e.less(size, number(0.5, x.dtype)), near, affine(e.exp(x), 1, -1))
    return e.where(e.less(size, number(np.finfo(x.dtype).eps, x.dtype)), x, result)


converter("Log1p")(rounded_once(e.log_of_one_plus))


@converter("Log")
def log(x: Tensor) -> Tensor:
    """A log-softmax that is spelled out, less its maximum, is as exact as the operator."""
    total = x.made_by(reduction.reduce)
    powers = total and total.attributes["reducer"] == "sum" and total.inputs[0].made_by(e.exp)
    if total and powers and (shift := powers.inputs[0].made_by(e.subtract)):
        scores, peak, axes = shift.inputs[0], shift.inputs[1].node, total.attributes["axes"]
        if (
            peak
            and peak.inputs == (scores,)
            and peak.attributes == {"axes": axes, "reducer": "max"}
        ):
            return e.cast(reduction.log_of_exponentials(shift.output, axes), dtype=x.dtype)
    return e.log(x)


@converter("BitShift")
def bit_shift(x: Tensor, amount: Tensor, *, direction: str) -> Tensor:
    require_choice(direction, ("LEFT", "RIGHT"), "direction")
    return bitwise.shift(x, amount, left=direction == "LEFT")


@converter("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    return bitwise.reinterpret(x, dtype=read_dtype(to, "the dtype to cast to"))


@converter("Mean")
def mean(*xs: Tensor) -> Tensor:
    total = reduce(e.add, map(widened, xs))
    return e.cast(e.quotient(total, number(len(xs), total.dtype)), dtype=xs[0].dtype)


@converter("Sign")
def sign(x: Tensor) -> Tensor:
    """Zero and NaN stay as they are."""
    zero = number(0, x.dtype)
    rest = x if x.dtype in UNSIGNED else e.where(e.less(x, zero), number(-1, x.dtype), x)
    return e.where(e.less(zero, x), number(1, x.dtype), rest)


@converter("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    # Nothing equals NaN, so it stands for a sign that is not looked for.
    low = number(-math.inf if detect_negative else math.nan, x.dtype)
    high = number(math.inf if detect_positive else math.nan, x.dtype)
    return e.logical_or(e.equal(x, low), e.equal(x, high))


@converter("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    """The result has the sign of `b`, or with `fmod` that of `a`."""
    require_choice(fmod, (0, 1), "fmod")
    rest = arithmetic.remainder(a, b)
    if fmod or a.dtype in UNSIGNED:
        return rest
    zero = number(0, a.dtype)
    downward, is_zero = e.less(b, zero), e.equal(rest, zero)
    agrees = e.logical_or(e.equal(e.less(rest, zero), downward), is_zero)
    result = e.where(agrees, rest, e.add(rest, b))
    if a.dtype in FLOATS:
        return e.where(is_zero, e.where(downward, number(-0.0, a.dtype), zero), result)
    return result


@converter("Pow")
def power(base: Tensor, exponent: Tensor) -> Tensor:
    """The exponent may have another dtype than the base, which the result has."""
    if exponent.data is not None and exponent.dtype != base.dtype:
        with np.errstate(all="ignore"):
            converted = exponent.data.astype(base.dtype)
        if np.array_equal(converted, exponent.data):
            exponent = constant(converted)
    if exponent.dtype == base.dtype:
        return arithmetic.power(base, exponent)
    wide = "float64" if base.dtype in FLOATS or exponent.dtype in FLOATS else "int64"
    result = arithmetic.power(e.cast(base, dtype=wide), e.cast(exponent, dtype=wide))
    return e.cast(result, dtype=base.dtype)


# `saturate` and `round_mode` bear only on 8-bit floats, which are refused.
@converter("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return _cast(x, read_dtype(to, "the dtype to cast to"))


@converter("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return _cast(x, like.dtype)


def _cast(x: Tensor, dtype: str) -> Tensor:
    return (e.explicit_cast if dtype == "float16" else e.cast)(x, dtype=dtype)


def _double(x: Tensor) -> Tensor:
    return e.cast(x, dtype="float64")
