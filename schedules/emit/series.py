"""Vector code for the trigonometric and hyperbolic functions, `pow`, and float64.

Each reduces its argument and sums a Taylor series, of as many terms as its dtype needs.
docs/architecture.md gives their errors, and a test holds them to those over the whole range.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import count, takewhile
from typing import TypeAlias

from tvm import tirx

from .memory import Memory
from .values import Value

Function: TypeAlias = Callable[..., Value]

# A term this small, beside a first one of 1, is a quarter of a unit in the last place or less.
_NEGLIGIBLE = {"float32": 2.0**-26, "float64": 2.0**-55}
# What float32's `pow` needs of float64: a logarithm of up to 104 must keep 24 bits past its point.
_NEGLIGIBLE_IN_POWER = 2.0**-36
# Adding this rounds a float64 to a whole number, and leaves that number in the low bits.
_ROUNDER = 1.5 * 2**52
# The first parts have 33 bits, so their products with a whole number under 2**20 are exact.
_HALF_PI = tuple(
    map(float.fromhex, ("0x1.921fb544p0", "0x1.0b4611a6p-34", "0x1.3198a2e037073p-69"))
)
_LN2 = tuple(map(float.fromhex, ("0x1.62e42feep-1", "0x1.a39ef35793c76p-33")))
_MAX_REDUCED = 1e6
_SQRT_HALF_BITS, _ONE_BITS, _FRACTION = 0x3FE6A09E667F3BCD, 1023 << 52, (1 << 52) - 1


def horner(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.fma(x, coefficient)
    return result


def _series(x: Value, term: Callable[[int], float], largest: float, negligible: float = 0) -> Value:
    """Sum `term(n) * x**n` for `x` of at most `largest` in size."""
    least = negligible or _NEGLIGIBLE[x.dtype]
    return horner(
        x, [term(n) for n in takewhile(lambda n: abs(term(n)) * largest**n > least, count())]
    )


def call_libm(name: str, *arguments: Value) -> Value:
    """Call it for each lane, in a loop."""
    first = arguments[0]
    k, width = first.kernel, max(x.width for x in arguments)
    symbol = f"{name}f" if first.dtype == "float32" else name

    def call(x: Value, *others: Value) -> Value:
        return x.apply(lambda *xs: tirx.call_pure_extern(x.dtype, symbol, *xs), *others, cycles=30)

    if width == 1:
        return call(*arguments)
    held, lanes = Memory.scratch(k, first.dtype, (len(arguments), width)), k.lanes(width)
    for row, argument in enumerate(arguments):
        held.write((row, lanes.index), argument, lanes)
    with k.loop(width) as lane:
        held.write((0, lane), call(*(held.read((row, lane)) for row in range(len(arguments)))))
    return held.read((0, lanes.index), lanes)


def _or_libm(result: Value, is_wrong: Value, name: str, *arguments: Value) -> Value:
    k = result.kernel
    mended = k.variable(result.dtype, result.width, result)
    with k.when(is_wrong.any(), likelihood=0):
        mended.set(is_wrong.select(call_libm(name, *arguments), result))
    return mended.value


def _size(x: Value) -> Value:
    return x.intrinsic("llvm.fabs")


def _signed(size: Value, like: Value) -> Value:
    return size.intrinsic("llvm.copysign", like)


def _reduced(x: Value, unit: Sequence[float]) -> tuple[Value, Value]:
    """Write a float64 as `n * unit + rest`. Return the rest, and bits that end in those of n."""
    rounded = x.fma(1 / sum(unit), _ROUNDER)
    n = rounded - _ROUNDER
    for part in unit:
        x = n.fma(-part, x)
    return x, rounded.reinterpret("int64")


def _circular(name: str, x: Value) -> Value:
    """Float32 is reduced in float64 too, which needs no FMA to keep the digits near a zero."""
    parts = _HALF_PI if x.dtype == "float64" else (_HALF_PI[0], sum(_HALF_PI[1:]))
    wide, bits = _reduced(x.cast("float64"), parts)
    rest, quadrant = wide.cast(x.dtype), bits.cast("int32") + int(name == "cos")
    square, largest = rest * rest, (math.pi / 4) ** 2
    sine = rest * _series(square, lambda n: (-1) ** n / math.factorial(2 * n + 1), largest)
    cosine = _series(square, lambda n: (-1) ** n / math.factorial(2 * n), largest)
    is_even = (quadrant & 1).equals(0)
    result = is_even.select(sine, cosine)
    if name == "tan":
        result /= is_even.select(cosine, sine * -1.0)
    else:
        result = (quadrant & 2).equals(0).select(result, result * -1.0)
    return _or_libm(result, _size(x) > _MAX_REDUCED, name, x)


def _atan(x: Value) -> Value:
    size, eighth = _size(x), math.tan(math.pi / 8)
    is_middle, is_large = size > eighth, size > 1 / eighth
    above = is_large.select(-1.0, is_middle.select(size - 1.0, size))
    t = above / is_large.select(size, is_middle.select(size + 1.0, 1.0))
    start = is_large.select(math.pi / 2, is_middle.select(x.like(math.pi / 4), 0.0))
    return _signed(t.fma(_series(t * t, lambda n: (-1) ** n / (2 * n + 1), eighth**2), start), x)


def _half_arc(x: Value) -> tuple[Value, Value]:
    """Return whether the size of `x` is over a half; and its asin, or if so half of its acos."""
    size = _size(x)
    is_large = size > 0.5
    square = is_large.select(size.fma(-0.5, 0.5), x * x)
    factor = _series(square, lambda n: math.comb(2 * n, n) / 4**n / (2 * n + 1), 0.25)
    return is_large, is_large.select(square.intrinsic("llvm.sqrt"), size) * factor


def _asin(x: Value) -> Value:
    is_large, arc = _half_arc(x)
    return _signed(is_large.select(arc.fma(-2.0, math.pi / 2), arc), x)


def _acos(x: Value) -> Value:
    is_large, arc = _half_arc(x)
    outer = (x < 0.0).select(arc.fma(-2.0, math.pi), arc * 2.0)
    return is_large.select(outer, x.like(math.pi / 2) - _signed(arc, x))


def _exp(x: Value, negligible: float = 0) -> Value:
    rest, bits = _reduced(x.clamp(-746.0, 710.0), _LN2)
    mantissa = _series(rest, lambda n: 1 / math.factorial(n), math.log(2) / 2, negligible)
    # In two steps, since 2**n itself may be too large or too small for a normal float.
    both = (bits + 2046) & 0xFFF
    first = both >> 1
    return (
        mantissa
        * (first << 52).reinterpret("float64")
        * (both - first << 52).reinterpret("float64")
    )


def _log(x: Value, negligible: float = 0) -> Value:
    is_tiny = x < 2.0**-1022
    # Counted from sqrt(1/2), so that the mantissa is as near to 1 as can be.
    bits = is_tiny.select(x * 2.0**54, x).reinterpret("int64") + (_ONE_BITS - _SQRT_HALF_BITS)
    f = ((bits & _FRACTION) + _SQRT_HALF_BITS).reinterpret("float64") - 1.0
    exponent = (bits.reinterpret("uint64") >> 52).cast("int32").cast("float64")
    n = exponent - is_tiny.select(x.like(1023.0 + 54), 1023.0)
    # log(1 + f) = 2 * atanh(s), and 2 * s = f - s * f.
    s = f / (f + 2.0)
    square, largest = s * s, (3 - math.sqrt(8)) ** 2
    least = (negligible or _NEGLIGIBLE["float64"]) / largest
    rest = _series(square, lambda i: 2 / (2 * i + 3), largest, least).fma(square, f * -1.0)
    result = n.fma(_LN2[0], n.fma(_LN2[1], s * rest) + f)
    special = x.equals(0.0).select(-math.inf, (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(result, special)


def _small_sinh(size: Value) -> Value:
    return size * _series(size * size, lambda n: 1 / math.factorial(2 * n + 1), 1)


def _tanh(x: Value) -> Value:
    size = _size(x)
    is_small = size < 1.0
    cosh = _series(size * size, lambda n: 1 / math.factorial(2 * n), 1)
    ratio = is_small.select(_small_sinh(size), 2.0) / is_small.select(cosh, _exp(size * 2.0) + 1.0)
    return _signed(is_small.select(ratio, x.like(1.0) - ratio), x)


def _power(x: Value, y: Value) -> Value:
    size = _size(x)
    logarithm = _log(size.cast("float64"), _NEGLIGIBLE_IN_POWER)
    result = _exp(y.cast("float64") * logarithm, _NEGLIGIBLE_IN_POWER).cast("float32")
    is_whole, half = y.intrinsic("llvm.floor").equals(y), y * 0.5
    is_odd = is_whole & ~half.intrinsic("llvm.floor").equals(half)
    result = (size.equals(1.0) & is_whole).select(1.0, result)
    result = ((x < 0.0) & (size < math.inf) & ~is_whole).select(math.nan, result)
    result = is_odd.select(_signed(result, x), result)
    return (x.equals(1.0) | y.equals(0.0)).select(1.0, result)


def _fmod(x: Value, y: Value) -> Value:
    """While the quotient has 24 bits or fewer, float64 holds its product with `y` exactly."""
    a, b = _size(x).cast("float64"), _size(y).cast("float64")
    whole = (a / b).intrinsic("llvm.floor")
    result = _signed((a - whole * b).cast("float32"), x)
    return _or_libm(result, ~((whole < 2.0**24) & (b < math.inf)), "fmod", x, y)


def functions(dtype: str, exp32: Function, log32: Function) -> dict[str, Function]:
    """Return, by TIR's name, those for float64 or for float32, whose `exp` and `log` are given."""
    exp, log = (_exp, _log) if dtype == "float64" else (exp32, log32)

    def log1p(x: Value) -> Value:
        """The rounding of 1 + x cancels between the logarithm and its divisor."""
        u = x + 1.0
        return (u.equals(1.0) | u.equals(math.inf)).select(x, log(u) * (x / (u - 1.0)))

    def exponentials(x: Value, sign: float) -> Value:
        root = exp(_size(x) * 0.5)  # the whole overflows before half of it does
        half = root * 0.5 * root
        return half + sign * 0.25 / half

    def sinh(x: Value) -> Value:
        return _signed((_size(x) < 1.0).select(_small_sinh(_size(x)), exponentials(x, -1)), x)

    def arc(size: Value, excess: Value) -> Value:
        """Return `log(1 + excess)`, unless the square in it may have overflowed."""
        is_huge = size > 2.0**60
        return log1p(is_huge.select(size, excess)) + is_huge.select(size.like(math.log(2)), 0.0)

    def asinh(x: Value) -> Value:
        size, square = _size(x), x * x
        return _signed(arc(size, size + square / ((square + 1.0).intrinsic("llvm.sqrt") + 1.0)), x)

    def acosh(x: Value) -> Value:
        t = x - 1.0
        return (x < 1.0).select(math.nan, arc(x, t + (t * (x + 1.0)).intrinsic("llvm.sqrt")))

    def atanh(x: Value) -> Value:
        return _signed(log1p(_size(x) * 2.0 / (x.like(1.0) - _size(x))) * 0.5, x)

    found: dict[str, Function] = {
        "sin": lambda x: _circular("sin", x),
        "cos": lambda x: _circular("cos", x),
        "tan": lambda x: _circular("tan", x),
        "asin": _asin,
        "acos": _acos,
        "atan": _atan,
        "sinh": sinh,
        "cosh": lambda x: exponentials(x, 1),
        "asinh": asinh,
        "acosh": acosh,
        "atanh": atanh,
        "log1p": log1p,
    }
    if dtype == "float64":
        return found | {"exp": _exp, "log": _log, "tanh": _tanh}
    return found | {"pow": _power, "fmod": _fmod}
