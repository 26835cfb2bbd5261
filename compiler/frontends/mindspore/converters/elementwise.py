"""Arithmetic, functions, comparisons and conversions."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from .....ir.graph import FLOATS, Tensor, constant
from .....ir.operator import normalize_axis, number, require_dtype
from .....runtime.errors import Error
from ....ops import activations, arithmetic, arranging, gathering
from ....ops import elementwise as e
from ....ops.movement import expand_dims, reshape
from ....ops.normalization import rsqrt
from ....ops.requirements import as_scalar, require_broadcasts
from ...common.division import floor_divide, floor_remainder
from ...common.indices import integer
from ..activations import activated
from ..registry import chosen, converter
from ..schema import DTYPES, Activation

_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": e.absolute,
    "Ceil": e.ceil,
    "Cos": e.cos,
    "Dropout": lambda x: x,
    "Erf": e.erf,
    "Floor": e.floor,
    "IsFinite": lambda x: e.less(e.absolute(x), number(math.inf, x.dtype)),
    "Log": e.log,
    "Log1p": e.log_of_one_plus,
    "LogicalNot": lambda x: _logical(e.logical_not, x),
    "Neg": e.negative,
    "Reciprocal": lambda x: arithmetic.divide(number(1, x.dtype), x),
    "Round": e.round_to_even,
    "Rsqrt": rsqrt,
    "Sin": e.sin,
    "Sqrt": e.sqrt,
    "Square": lambda x: e.multiply(x, x),
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "AddFusion": e.add,
    "DivFusion": arithmetic.divide,
    "Equal": e.equal,
    "FloorDiv": floor_divide,
    "FloorMod": floor_remainder,
    "Greater": lambda a, b: e.less(b, a),
    "GreaterEqual": lambda a, b: e.less_equal(b, a),
    "Less": e.less,
    "LessEqual": e.less_equal,
    "LogicalAnd": lambda a, b: _logical(e.logical_and, a, b),
    "LogicalOr": lambda a, b: _logical(e.logical_or, a, b),
    "Maximum": e.maximum,
    "Minimum": e.minimum,
    "Mod": arithmetic.remainder,
    "MulFusion": e.multiply,
    "NotEqual": lambda a, b: e.logical_not(e.equal(a, b)),
    "RealDiv": arithmetic.divide,
    "SquaredDifference": arithmetic.squared_difference,
    "SubFusion": e.subtract,
}


def _logical(apply: Callable[..., Tensor], *xs: Tensor) -> Tensor:
    """Numbers count as truths, and the result keeps their dtype."""
    return e.cast(apply(*(e.cast(x, dtype="bool") for x in xs)), dtype=xs[0].dtype)


def alike(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The converter narrows some integers and not others, so a constant takes the other's dtype."""
    b = _exactly_as(b, a.dtype)
    return _exactly_as(a, b.dtype), b


def _exactly_as(x: Tensor, dtype: str) -> Tensor:
    if x.data is None or x.dtype == dtype or x.dtype in FLOATS or dtype == "bool":
        return x
    with np.errstate(all="ignore"):
        converted = x.data.astype(dtype)
    return constant(converted) if np.array_equal(converted, x.data) else x


# A converter's signature gives its number of inputs, which a core operator's does not.
def _register_unary(kind: str) -> None:
    converter(kind)(lambda x: _UNARY[kind](x))


def _register_binary(kind: str) -> None:
    converter(kind)(lambda a, b: _BINARY[kind](*alike(a, b)))


for _kind in _UNARY:
    _register_unary(_kind)
for _kind in _BINARY:
    _register_binary(_kind)
converter("Select")(gathering.select)


@converter("Activation")
def activation(
    x: Tensor,
    *,
    activation_type: int,
    alpha: float,
    min_val: float,
    max_val: float,
    approximate: bool,
) -> Tensor:
    match activation_type:
        case Activation.ELU:
            return elu(x, alpha=alpha)
        case Activation.LEAKY_RELU:
            return activations.leaky_relu(x, slope=alpha)
        case Activation.THRESHOLDRELU:
            return e.where(e.less(number(alpha, x.dtype), x), x, number(0, x.dtype))
        case Activation.HARD_TANH:
            return clip(x, min=min_val, max=max_val)
        case Activation.GELU:
            return arithmetic.gelu(x, approximate)
    return activated(x, activation_type)


@converter("Elu")
def elu(x: Tensor, *, alpha: float) -> Tensor:
    return activations.elu(x, alpha=alpha)


@converter("LeakyRelu")
def leaky_relu(x: Tensor, *, negative_slope: float) -> Tensor:
    return activations.leaky_relu(x, slope=negative_slope)


@converter("PReLUFusion")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    """The channels are last, whatever the slope's shape, except in a sequence `[N, C, L]`."""
    require_dtype(x, FLOATS)
    if x.rank != 3 or slope.shape[-2:] != (x.shape[1], 1):
        slope = reshape(slope, shape=() if slope.size == 1 else (slope.size,))
    require_broadcasts(slope, x.shape, "the slope")
    return activations.prelu(x, slope)


@converter("GLU")
def glu(x: Tensor, *, axis: int) -> Tensor:
    value, gate = arranging.split_evenly(x, normalize_axis(axis, x.rank), 2)
    return e.multiply(value, e.sigmoid(gate))


@converter("Clip")
def clip(
    x: Tensor, low: Tensor | None = None, high: Tensor | None = None, *, min: float, max: float
) -> Tensor:
    for limit, operand, attribute in (e.maximum, low, min), (e.minimum, high, max):
        is_given = operand is not None and operand.size != 0
        bound = (
            as_scalar(operand, "a bound") if operand and is_given else _bound(attribute, x.dtype)
        )
        x = limit(*alike(x, bound))
    return x


def _bound(value: float, dtype: str) -> Tensor:
    """An open end is the largest float32, even for integers."""
    if np.dtype(dtype).kind in "iu":
        value = min(max(value, np.iinfo(dtype).min), np.iinfo(dtype).max)
    return number(value, dtype)


@converter("AddN")
def add_n(*xs: Tensor) -> Tensor:
    return reduce(e.add, xs)


@converter("Eltwise")
def eltwise(*xs: Tensor, mode: int) -> Tensor:
    return reduce(chosen(mode, (e.multiply, e.add, e.maximum), "mode"), xs)


@converter("BiasAdd")
def bias_add(x: Tensor, bias: Tensor) -> Tensor:
    require_broadcasts(bias, x.shape, "the bias")
    return e.add(x, bias)


@converter("ScaleFusion")
def scale_(x: Tensor, scale: Tensor, offset: Tensor | None = None, *, axis: int) -> Tensor:
    """The scale's axes are those of `x` from `axis` on."""
    rest = x.rank - normalize_axis(axis, x.rank) - scale.rank if scale.rank else 0
    factor = expand_dims(scale, range(scale.rank, scale.rank + max(rest, 0)))
    require_broadcasts(factor, x.shape, "the scale")
    y = e.multiply(x, factor)
    return e.add(y, reshape(offset, shape=factor.shape)) if offset else y


@converter("PowFusion")
def power(x: Tensor, exponent: Tensor, *, scale: float, shift: float) -> Tensor:
    base = arithmetic.affine(x, scale, shift)
    if exponent.data is not None and exponent.size == 1:
        exponent = reshape(exponent, shape=())
    return arithmetic.power(*alike(base, exponent))


@converter("ExpFusion")
def exponential(x: Tensor, *, base: float, scale: float, shift: float) -> Tensor:
    """`base ** (scale * x + shift)`, where a base of -1 stands for e."""
    if base != -1 and not 0 < base < math.inf:
        raise Error(f"base is {base}; it must be positive, or -1 for e")
    require_dtype(x, FLOATS)
    logarithm = 1 if base == -1 else math.log(base)
    return e.exp(arithmetic.affine(x, scale * logarithm, shift * logarithm))


@converter("Cast")
def cast(x: Tensor, to: Tensor) -> Tensor:
    """A float16 is rounded, and then carried in float32."""
    dtype = chosen(integer(to, "the dtype"), DTYPES, "the dtype")
    if dtype == "float16":
        return e.cast(e.explicit_cast(x, dtype=dtype), dtype="float32")
    return e.cast(x, dtype=dtype)
