"""Arithmetic, functions, comparisons and conversions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from .....ir.graph import FLOATS, INTEGERS, UNSIGNED, Tensor, constant
from .....ir.operator import number
from ....ops import activations, arithmetic, gathering
from ....ops import elementwise as e
from ....ops.normalization import rsqrt
from ....ops.reduction import widened
from ...common.division import floor_divide, floor_remainder
from .. import int16
from ..model import Entry, Operation
from ..registry import Takes, converter
from ..values import Value, may_stay_narrow

_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "ABS": e.absolute,
    "CEIL": e.ceil,
    "COS": e.cos,
    "ELU": activations.elu,
    "EXP": e.exp,
    "FLOOR": e.floor,
    "HARD_SWISH": activations.hard_swish,
    "LOG": e.log,
    "LOGICAL_NOT": e.logical_not,
    "LOGISTIC": e.sigmoid,
    "NEG": e.negative,
    "RELU": e.relu,
    "RELU6": lambda x: arithmetic.clip(x, 0, 6),
    "RELU_0_TO_1": lambda x: arithmetic.clip(x, 0, 1),
    "RELU_N1_TO_1": lambda x: arithmetic.clip(x, 0 if x.dtype in UNSIGNED else -1, 1),
    "ROUND": e.round_to_even,
    "RSQRT": rsqrt,
    "SIN": e.sin,
    "SQRT": e.sqrt,
    "SQUARE": lambda x: e.multiply(x, x),
    "TANH": e.tanh,
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "ADD": e.add,
    "ATAN2": e.atan2,
    "DIV": arithmetic.divide,
    "EQUAL": e.equal,
    "FLOOR_DIV": floor_divide,
    "FLOOR_MOD": floor_remainder,
    "GREATER": lambda a, b: e.less(b, a),
    "GREATER_EQUAL": lambda a, b: e.less_equal(b, a),
    "LESS": e.less,
    "LESS_EQUAL": e.less_equal,
    "LOGICAL_AND": e.logical_and,
    "LOGICAL_OR": e.logical_or,
    "MAXIMUM": e.maximum,
    "MINIMUM": e.minimum,
    "MUL": e.multiply,
    "NOT_EQUAL": lambda a, b: e.logical_not(e.equal(a, b)),
    "POW": arithmetic.power,
    "PRELU": activations.prelu,
    "SQUARED_DIFFERENCE": arithmetic.squared_difference,
    "SUB": e.subtract,
}


# A converter's signature gives its number of inputs, which a core operator's does not.
def _register_unary(kind: str) -> None:
    converter(kind)(lambda x: _UNARY[kind](x))


def _register_binary(kind: str) -> None:
    converter(kind)(lambda a, b: _BINARY[kind](a, b))


for _kind in _UNARY:
    _register_unary(_kind)
for _kind in _BINARY:
    _register_binary(_kind)
converter("SELECT", takes=Takes.LEVELS)(gathering.select)


@converter("ADD_N")
def add_n(*xs: Tensor) -> Tensor:
    return reduce(e.add, xs)


@converter("LEAKY_RELU", takes=Takes.VALUES)
def leaky_relu(x: Value, *, alpha: float = 0.0, outputs: Sequence[Entry]) -> Tensor | Value:
    if len(outputs) != 1 or not int16.is_symmetric(x, *outputs) or not alpha > 0:
        return activations.leaky_relu(x.real, slope=alpha)
    return int16.leaky_relu(x, alpha, outputs[0])


@converter("GELU")
def gelu(x: Tensor, *, approximate: bool = False) -> Tensor:
    return arithmetic.gelu(x, approximate)


@converter("SELECT_V2", takes=Takes.LEVELS)
def select_broadcasting(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return e.where(condition, a, b)


@converter("CAST", takes=Takes.STORED)
def cast(x: Tensor, *, outputs: Sequence[Entry]) -> Tensor:
    """A float that does not fit its integer becomes the nearest that does, and NaN the largest."""
    dtype = outputs[0].dtype
    if x.dtype not in FLOATS or dtype not in INTEGERS:
        return e.cast(x, dtype=dtype)
    x, limits = widened(x), np.iinfo(dtype)
    # The largest integer may not be a float, but the power of 2 after it is.
    is_below = e.less(x, number(float(limits.max + 1), x.dtype))
    whole = e.cast(e.maximum(x, number(float(limits.min), x.dtype)), dtype=dtype)
    return e.where(is_below, whole, number(limits.max, dtype))


@converter("QUANTIZE", takes=Takes.VALUES)
def quantize(x: Value, *, operation: Operation) -> Tensor | Value:
    """Only here does the scale of an int32 tensor count."""
    source, targets = operation.inputs[0], operation.outputs
    real = Value(x.tensor, source.int32_quant).real if source and source.int32_quant else x.real
    if not targets or (quant := targets[0].int32_quant) is None:
        return real
    steps = e.quotient(e.cast(real, dtype="float64"), constant(quant.scale, "float64"))
    whole = e.add(e.round_to_even(steps), constant(quant.zero, "float64"))
    return Value(cast(whole, outputs=targets))


@converter("DEQUANTIZE")
def dequantize(x: Tensor) -> Tensor:
    if x.dtype != "float16":
        return x
    if x.data is None or may_stay_narrow(x):
        return e.cast(x, dtype="float32")
    return constant(x.data.astype(np.float32))


@converter("DENSIFY", takes=Takes.VALUES)
def densify(x: Value, *, outputs: Sequence[Entry]) -> Value:
    """Sparse weights are made dense as they are read."""
    return Value(x.tensor, outputs[0].quant or x.quant)
