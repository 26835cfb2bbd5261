"""TIR's float functions, as vector code. TVM would call libm once for each element.

The float32 polynomials are minimax fits of the relative error. docs/architecture.md gives their
errors, and a test holds them to those over the whole range.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ...ir.graph import INTEGERS, SIGNED
from ...ir.te import WELL_KNOWN
from . import series
from .series import horner
from .values import Value

# Split so that the product of the first part and any exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this rounds a float32 to a whole number, and leaves that number in the low bits.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
_EXP = (1.0, 1.0, 0.5, 0.166665778, 0.0416668542, 0.00836316496, 0.00139012979)
_TWICE_EXP2 = tuple(
    2 * c * math.log(2) ** power
    for power, c in enumerate(
        (1.0, 0.99999994, 0.499993771, 0.166669354, 0.0418752842, 0.00833332445)
    )
)
# Weighted so that GELU of a negative number is within a thousandth of itself, plus 1e-7.
_NORMAL_TAIL = (
    1.04427385,
    0.0520720258,
    0.0220943522,
    0.00338950194,
    6.72602691e-05,
    4.08960441e-05,
    6.97771884e-06,
)
_ERF = (
    (1.12837911, 0.193546847, 0.0531019717, 0.00388341816, 0.000284567184, 1.98676321e-06),
    (1.0, 0.504858971, 0.115350731, 0.0152073996, 0.00118558842, 3.74200426e-05),
)
_TANH = (
    (1.0, 0.133810192, 0.00349558145, 2.06089717e-05, 1.33545095e-08),
    (1.0, 0.467143357, 0.0258769561, 0.000328562397, 7.77649632e-07),
)


def _exp_parts(x: Value, offset: int, scale: float) -> tuple[Value, Value]:
    """Write exp(x) as p * 2**n. Return `scale * p`, and a float with n + offset in its low bits."""
    rounded = x.fma(math.log2(math.e), _ROUNDER + offset)
    n = rounded - (_ROUNDER + offset)
    reduced = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))
    return horner(reduced, [scale * c for c in _EXP]), rounded.reinterpret("int32")


def _power_of_two(biased: Value) -> Value:
    return (biased << 23).reinterpret("float32")


def exp(x: Value) -> Value:
    if "avx512f" in x.kernel.cpu.features and x.width > 1:  # which scales in one instruction
        mantissa, bits = _exp_parts(x.clamp(-104.0, 89.0), 0, 1.0)
        return mantissa.intrinsic("llvm.ldexp", bits - _ROUNDER_BITS)
    mantissa, bits = _exp_parts(x.clamp(-104.0, 89.0), 254, 1.0)
    # In two steps, since 2**n itself may be too large or too small for a normal float.
    both = bits & 0x1FF
    first = both >> 1
    return mantissa * _power_of_two(first) * _power_of_two(both - first)


def exp_flushing(x: Value) -> Value:
    """As `exp`, but quicker, and with 0 for results below 2e-38."""
    mantissa, bits = _exp_parts(x.clamp(-87.5, 89.0), 126, 2.0)
    return mantissa * _power_of_two(bits)


def _quick_exp(x: Value, sign: int) -> tuple[Value, Value]:
    """Return two factors of exp(sign * x), which may be from -87.5 to 89.

    The error grows to 1.4e-6 at the ends (4e-6 with no FMA), where no softmax or gate feels it.
    """
    rounded = x.fma(sign * math.log2(math.e), _ROUNDER + 126)
    reduced = x.fma(sign * math.log2(math.e), rounded.like(_ROUNDER + 126) - rounded)
    return horner(reduced, _TWICE_EXP2), _power_of_two(rounded.reinterpret("int32"))


def exp_of_non_positive(x: Value) -> Value:
    mantissa, power = _quick_exp((x < -87.5).select(-87.5, x), 1)
    return mantissa * power


def softmax_numerator(count: Value) -> Callable[[Value], Value]:
    """Return `exp_of_non_positive`, over the first power of two that is at least `count`.

    That many results add up to at most 1, so a sum that they weigh overflows no sooner than
    its largest term.
    """
    bits = (count < 1).select(1, count).cast("float32").reinterpret("int32")
    inverse = (bits.like(254 << 23) - ((bits + 0x7FFFFF) & 0x7F800000)).reinterpret("float32")
    return lambda x: exp_of_non_positive(x) * inverse


def _gated(x: Value, gate: Value) -> Value:
    mantissa, power = _quick_exp(gate.clamp(-89.0, 87.5), -1)
    return x / mantissa.fma(power, 1.0)


def _exact_gelu(x: Value) -> Value:
    """The normal distribution's tail is close to one over the 16th power of a polynomial."""
    root = horner(x.intrinsic("llvm.fabs"), _NORMAL_TAIL)
    for _ in range(4):
        root = root * root
    tail = 1.0 / root
    return x * (x.reinterpret("int32") < 0).select(tail, tail.like(1.0) - tail)


def _sigmoid(x: Value) -> Value:
    return 1.0 / (exp_flushing(x * -1.0) + 1.0)


def _saturating(x: Value, fit: tuple[Sequence[float], Sequence[float]], limit: float) -> Value:
    """An odd rational function that has passed 1 by `limit`, so that it ends on exactly 1."""
    x = x.clamp(-limit, limit)
    square = x * x
    return (x * horner(square, fit[0]) / horner(square, fit[1])).clamp(-1.0, 1.0)


def _log(x: Value) -> Value:
    is_tiny = x < 2.0**-126
    bits = is_tiny.select(x * 2.0**24, x.intrinsic("llvm.fabs")).reinterpret("int32") & 0x7FFFFFFF
    # Counted from sqrt(1/2), so that the mantissa is as near to 1 as can be.
    exponent = (bits - 0x3F3504F3) >> 23
    f = (bits - (exponent << 23)).reinterpret("float32") - 1.0
    n = exponent.cast("float32") - is_tiny.select(x.like(24.0), 0.0)
    # log(1 + f) = 2 * atanh(s), and 2 * s = f - s * f.
    s = f / (f + 2.0)
    square = s * s
    series = horner(square, (2 / 3, 2 / 5, 2 / 7, 2 / 9)).fma(square, f * -1.0)
    result = n.fma(_LN2_HIGH, n.fma(_LN2_LOW, s * series) + f)
    special = x.equals(0.0).select(-math.inf, (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(result, special)


def _integer_power(base: Value, exponent: Value) -> Value:
    """Square and multiply, for only as many bits as the largest exponent has."""
    k, dtype, width = base.kernel, base.dtype, max(base.width, exponent.width)
    is_negative = exponent < 0  # then only 1 and -1 leave anything
    bits = k.variable(dtype, width, is_negative.select(exponent & 1, exponent))
    result, square = k.variable(dtype, width, 1), k.variable(dtype, width, base)
    with k.repeat_while(lambda: (bits.value > 0).any()):
        result.set((bits.value & 1).equals(0).select(result.value, result.value * square.value))
        square.set(square.value * square.value)
        bits.set(bits.value >> 1)
    if dtype not in SIGNED:
        return result.value
    return (is_negative & ~(base.equals(1) | base.equals(-1))).select(0, result.value)


_FLOAT32: dict[str, Callable[[Value], Value]] = {
    "exp": exp,
    "log": _log,
    "sigmoid": _sigmoid,
    "erf": lambda x: _saturating(x, _ERF, 5.0),
    "tanh": lambda x: _saturating(x, _TANH, 12.0),
}
_SERIES = {dtype: series.functions(dtype, exp, _log) for dtype in ("float32", "float64")}
# By the tag of a rule, and its dtype.
SHORTCUTS: dict[tuple[str, str], Callable[..., Value]] = {
    (WELL_KNOWN + "exact_gelu", "float32"): _exact_gelu,
    (WELL_KNOWN + "gated", "float32"): _gated,
    **{(WELL_KNOWN + "integer_power", dtype): _integer_power for dtype in INTEGERS},
}
_INSTRUCTIONS = {"fabs", "floor", "ceil", "trunc", "nearbyint", "sqrt", "copysign", "fma"}
_LIBM = {
    *("exp", "exp2", "exp10", "log", "log2", "log10", "log1p", "pow", "fmod", "hypot", "erf"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "nextafter"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
}
FUNCTIONS = frozenset({*_FLOAT32, *_INSTRUCTIONS, *_LIBM, "rsqrt", "round", "isnan"})


def apply(name: str, x: Value, *others: Value) -> Value:
    """Apply one of `FUNCTIONS`."""
    if name == "isnan":
        return ~x.equals(x)
    if x.dtype == "float16":
        return apply(name, *(value.cast("float32") for value in (x, *others))).cast("float16")
    if x.dtype == "float32" and name in _FLOAT32:
        return _FLOAT32[name](x)
    if name == "trunc":
        return x.truncated()
    if name in _INSTRUCTIONS:
        return x.intrinsic(f"llvm.{name}", *others)
    if name == "round":
        return apply("nearbyint", x)
    if name == "rsqrt":
        return 1.0 / apply("sqrt", x)
    if name == "sigmoid":
        return 1.0 / (apply("exp", x * -1.0) + 1.0)
    own = _SERIES[x.dtype] if x.kernel.has_vectors else {}
    return own[name](x, *others) if name in own else series.call_libm(name, x, *others)
