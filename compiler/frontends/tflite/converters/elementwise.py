"""Arithmetic, functions, comparisons and conversions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np

from .....ir.graph import FLOATS, Tensor, constant
from .....ir.operator import known_value, number
from .....ir.symbolic import at_most
from ....ops import activations, arithmetic
from ....ops import elementwise as e
from ...nnrt.enums import Op
from ..model import Entry
from ..operands import as_nnrt
from ..registry import Takes, converter
from ..values import Value

_UNARY = {
    "HARD_SWISH": Op.HSWISH,
    "LOGISTIC": Op.SIGMOID,
    **{op.name: op for op in (Op.ABS, Op.CEIL, Op.COS, Op.EXP, Op.FLOOR, Op.LOG, Op.LOGICAL_NOT)},
    **{op.name: op for op in (Op.NEG, Op.RELU, Op.RELU6, Op.ROUND, Op.RSQRT, Op.SIN, Op.SQRT)},
    **{op.name: op for op in (Op.SQUARE, Op.TANH)},
}
_BINARY = (
    *(Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.POW, Op.MAXIMUM, Op.MINIMUM, Op.SQUARED_DIFFERENCE),
    *(Op.EQUAL, Op.NOT_EQUAL, Op.LESS, Op.LESS_EQUAL, Op.GREATER, Op.GREATER_EQUAL),
    *(Op.LOGICAL_AND, Op.LOGICAL_OR),
)


def _register_unary(kind: str, op: Op) -> None:
    converter(kind)(lambda x: as_nnrt(op, x))


def _register_binary(op: Op) -> None:
    converter(op.name)(lambda a, b: as_nnrt(op, a, b))


for _kind, _op in _UNARY.items():
    _register_unary(_kind, _op)
for _op in _BINARY:
    _register_binary(_op)


@converter("ADD_N")
def add_n(*xs: Tensor) -> Tensor:
    return reduce(e.add, xs)


def _overshoots(rest: Tensor, divisor: Tensor) -> Tensor:
    """Say where rounding a quotient toward zero rounded it up."""
    zero = number(0, rest.dtype)
    same_sign = e.equal(e.less(rest, zero), e.less(divisor, zero))
    return e.logical_not(e.logical_or(same_sign, e.equal(rest, zero)))


def _are_counts(*tensors: Tensor) -> bool:
    """Say whether all elements are known not to be negative. Plain division keeps extents such."""
    arrays = [known_value(x) if x.dtype not in FLOATS else None for x in tensors]
    return all(a is not None and all(at_most(0, n) for n in a.ravel().tolist()) for a in arrays)


@converter("FLOOR_DIV")
def floor_div(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype in FLOATS:
        return e.floor(e.quotient(a, b))
    if _are_counts(a, b):
        return arithmetic.divide(a, b)
    excess = e.cast(_overshoots(e.fmod(a, b), b), dtype=a.dtype)
    return e.subtract(arithmetic.divide(a, b), excess)


@converter("FLOOR_MOD")
def floor_mod(a: Tensor, b: Tensor) -> Tensor:
    rest = arithmetic.remainder(a, b)
    return rest if _are_counts(a, b) else e.where(_overshoots(rest, b), e.add(rest, b), rest)


@converter("RELU_N1_TO_1")
def relu_n1_to_1(x: Tensor) -> Sequence[Tensor]:
    return as_nnrt(Op.CLIP, x, min=-1.0, max=1.0)


@converter("RELU_0_TO_1")
def relu_0_to_1(x: Tensor) -> Sequence[Tensor]:
    return as_nnrt(Op.CLIP, x, min=0.0, max=1.0)


@converter("LEAKY_RELU")
def leaky_relu(x: Tensor, *, alpha: float = 0.0) -> Sequence[Tensor]:
    return as_nnrt(Op.LEAKY_RELU, x, negative_slope=alpha)


@converter("PRELU")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return activations.below_zero(x, e.multiply(x, slope))


@converter("ELU")
def elu(x: Tensor) -> Tensor:
    return activations.below_zero(x, arithmetic.affine(e.exp(x), 1, -1))


@converter("GELU")
def gelu(x: Tensor, *, approximate: bool = False) -> Tensor:
    return arithmetic.gelu(x, approximate)


@converter("SELECT", takes=Takes.LEVELS)
def select(condition: Tensor, a: Tensor, b: Tensor) -> Sequence[Tensor]:
    return as_nnrt(Op.SELECT, condition, a, b)


@converter("SELECT_V2", takes=Takes.LEVELS)
def select_broadcasting(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return e.where(condition, a, b)


@converter("CAST", takes=Takes.STORED)
def cast(x: Tensor, *, outputs: Sequence[Entry]) -> Tensor:
    return e.cast(x, dtype=outputs[0].dtype)


@converter("QUANTIZE")
def quantize(x: Tensor) -> Tensor:
    return x


@converter("DEQUANTIZE")
def dequantize(x: Tensor) -> Tensor:
    if x.dtype != "float16":
        return x
    # Widening is exact, and a kernel for each shape of weight would slow the compilation.
    return e.cast(x, dtype="float32") if x.data is None else constant(x.data.astype(np.float32))


@converter("DENSIFY", takes=Takes.VALUES)
def densify(x: Value, *, outputs: Sequence[Entry]) -> Value:
    """Sparse weights are made dense as they are read."""
    return Value(x.tensor, outputs[0].quant or x.quant)
