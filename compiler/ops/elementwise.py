"""Element-wise operators. Operands broadcast and share a dtype."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from ...ir import scalar, symbolic
from ...ir.checks import require_equal, shape_text
from ...ir.graph import DTYPES, FLOATS, NUMBERS, SIGNED, Tensor
from ...ir.operator import Kind, Operator, common_dtype, compute, number, require_dtype
from ...ir.symbolic import Extent, Shape, at_most, broadcast_indices
from ...ir.te import ARGUMENT, WELL_KNOWN, Scalar, dtype_of
from ...runtime.errors import Error

Elementwise = Operator[..., Tensor]


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's rule. A dynamic extent is tied to the extent that it meets, unless that is 1."""
    rank = max(map(len, shapes))
    listed = [part for shape in shapes for part in (" and ", *shape_text(shape))][1:]
    message = ("the shapes ", *listed, " do not broadcast; each extent must match or be a fixed 1")
    result: list[Extent] = [1] * rank
    for shape in shapes:
        for axis, extent in enumerate(shape, rank - len(shape)):
            if result[axis] == 1:
                result[axis] = extent
            elif extent != 1:
                result[axis] = require_equal(result[axis], extent, *message)
    return tuple(result)


def pointwise(
    rule: Callable[..., Scalar], operands: Sequence[Tensor], dtype: str, tag: str = ""
) -> Tensor:
    """Define the tensor that applies `rule` to the broadcast operands' elements."""
    shape = broadcast_shapes(*(operand.shape for operand in operands))
    return compute(
        shape, dtype, lambda *at: rule(*(x[broadcast_indices(x.shape, at)] for x in operands)), tag
    )


def elementwise(
    name: str,
    rule: Callable[..., Scalar],
    dtypes: Sequence[str],
    *,
    result: str | None = None,
    on_extents: Callable[..., Extent | None] | None = None,
) -> Elementwise:
    """Make an operator from a rule on elements. Keyword arguments are passed on to the rule."""

    def define(*operands: Tensor, **attributes: Any) -> Tensor:
        dtype = common_dtype(*operands)
        require_dtype(operands[0], dtypes)
        return pointwise(lambda *xs: rule(*xs, **attributes), operands, result or dtype)

    return Operator(name, Kind.ELEMENTWISE, define, on_extents=on_extents)


def well_known(
    name: str, rule: Callable[..., Scalar], dtypes: Sequence[str] = FLOATS
) -> Elementwise:
    """Make an operator that a schedule may know by name, and compute in a quicker way."""

    def bound(*elements: Scalar) -> Scalar:
        names = [tirx.Var(ARGUMENT, dtype_of(element)) for element in elements]
        body = rule(*names)
        for variable, element in zip(reversed(names), reversed(elements), strict=True):
            body = tirx.Let(variable, element, body)
        return body

    def define(*operands: Tensor) -> Tensor:
        require_dtype(operands[0], dtypes)
        return pointwise(bound, operands, common_dtype(*operands), WELL_KNOWN + name)

    return Operator(name, Kind.ELEMENTWISE, define)


def _float_function(name: str, tir_name: str = "") -> Elementwise:
    return elementwise(name, lambda *xs: scalar.function(tir_name or name, *xs), FLOATS)


def _absolute(x: Scalar) -> Scalar:
    if scalar.is_float(x):
        return scalar.function("fabs", x)
    return scalar.select(scalar.less(x, 0), scalar.negative(x), x)


def _safe_divisor(b: Scalar) -> Scalar:
    """Replace the divisors that trap: 0, and -1, which does under the lowest integer."""
    traps = scalar.equal(b, 0)
    if dtype_of(b) in SIGNED:
        traps = scalar.logical_or(traps, scalar.equal(b, -1))
    return scalar.select(traps, 1, b)


def _quotient(a: Scalar, b: Scalar) -> Scalar:
    if scalar.is_float(a):
        return scalar.divide(a, b)
    result = scalar.divide(a, _safe_divisor(b))
    if dtype_of(b) in SIGNED:
        result = scalar.select(scalar.equal(b, -1), scalar.negative(a), result)
    return result


def _remainder(a: Scalar, b: Scalar) -> Scalar:
    if scalar.is_float(a):
        return scalar.function("fmod", a, b)
    return scalar.subtract(a, scalar.multiply(_quotient(a, b), b))


def _extent_quotient(a: Extent, b: Extent) -> Extent | None:
    if isinstance(a, int) and isinstance(b, int):
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else None
    return a // b if at_most(0, a) and at_most(0, b) and b != 0 else None


def _extent_remainder(a: Extent, b: Extent) -> Extent | None:
    whole = _extent_quotient(a, b)
    return None if whole is None else a - whole * b


def _extent_less(a: Extent, b: Extent) -> Extent | None:
    return 1 if at_most(a + 1, b) else 0 if at_most(b, a) else None


def _extent_equal(a: Extent, b: Extent) -> Extent | None:
    return 1 if a == b else 0 if _extent_less(a, b) or _extent_less(b, a) else None


add = elementwise("add", scalar.add, NUMBERS, on_extents=lambda a, b: a + b)
subtract = elementwise("subtract", scalar.subtract, NUMBERS, on_extents=lambda a, b: a - b)
multiply = elementwise("multiply", scalar.multiply, NUMBERS, on_extents=lambda a, b: a * b)
# Integers round toward zero. `arithmetic.divide` and `arithmetic.remainder` add the zero check.
quotient = elementwise("quotient", _quotient, NUMBERS, on_extents=_extent_quotient)
fmod = elementwise("fmod", _remainder, NUMBERS, on_extents=_extent_remainder)
maximum = elementwise("maximum", scalar.maximum, NUMBERS, on_extents=symbolic.maximum)
minimum = elementwise("minimum", scalar.minimum, NUMBERS, on_extents=symbolic.minimum)
negative = elementwise("negative", scalar.negative, NUMBERS, on_extents=lambda x: -x)
absolute = elementwise("absolute", _absolute, NUMBERS, on_extents=lambda x: symbolic.maximum(x, -x))
relu = elementwise("relu", lambda x: scalar.maximum(x, 0), NUMBERS)

sqrt = _float_function("sqrt")
exp = _float_function("exp")
log = _float_function("log")
erf = _float_function("erf")
tanh = _float_function("tanh")
sigmoid = _float_function("sigmoid")
sin = _float_function("sin")
cos = _float_function("cos")
tan = _float_function("tan")
asin = _float_function("asin")
acos = _float_function("acos")
atan = _float_function("atan")
atan2 = _float_function("atan2")
sinh = _float_function("sinh")
cosh = _float_function("cosh")
asinh = _float_function("asinh")
acosh = _float_function("acosh")
atanh = _float_function("atanh")
floor = _float_function("floor")
ceil = _float_function("ceil")
round_to_even = _float_function("round_to_even", "nearbyint")
float_power = _float_function("float_power", "pow")

equal = elementwise("equal", scalar.equal, DTYPES, result="bool", on_extents=_extent_equal)
less = elementwise("less", scalar.less, NUMBERS, result="bool", on_extents=_extent_less)
less_equal = elementwise(
    "less_equal",
    scalar.less_equal,
    NUMBERS,
    result="bool",
    on_extents=lambda a, b: _extent_less(a, b + 1),
)
is_nan = elementwise("is_nan", scalar.is_nan, FLOATS, result="bool")
logical_and = elementwise("logical_and", scalar.logical_and, ["bool"], on_extents=min)
logical_or = elementwise("logical_or", scalar.logical_or, ["bool"], on_extents=max)
logical_not = elementwise("logical_not", scalar.logical_not, ["bool"], on_extents=lambda x: 1 - x)


def _where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    require_dtype(condition, ["bool"], "the condition")
    return pointwise(scalar.select, (condition, a, b), common_dtype(a, b))


def _cast(x: Tensor, *, dtype: str) -> Tensor:
    if dtype not in DTYPES:
        raise Error(f"cannot cast to {dtype}; the dtypes are {', '.join(DTYPES)}")
    return x if x.dtype == dtype else pointwise(lambda v: scalar.convert(v, dtype), [x], dtype)


where = Operator("where", Kind.ELEMENTWISE, _where, on_extents=lambda c, a, b: a if c else b)
cast = Operator("cast", Kind.ELEMENTWISE, _cast, on_extents=lambda x, dtype: x)
# A cast to float16 that the model asks for. It still rounds after the pass `widen-float16`.
explicit_cast = Operator("explicit_cast", Kind.ELEMENTWISE, _cast)


def log_of_one_plus(x: Tensor) -> Tensor:
    """The rounding of 1 + x cancels between the logarithm and its divisor."""
    one = number(1, x.dtype)
    u = add(x, one)
    is_own = logical_or(equal(u, one), equal(u, number(math.inf, x.dtype)))
    return where(is_own, x, multiply(log(u), quotient(x, subtract(u, one))))
