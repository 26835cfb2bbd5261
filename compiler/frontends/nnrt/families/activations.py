"""Activation functions."""

from __future__ import annotations

import math

import numpy as np

from .....ir.graph import FLOATS, Tensor
from .....runtime.errors import Error
from ....ops import activations, arithmetic
from ....ops import elementwise as e
from ....ops.requirements import as_scalar, require_shape
from ..enums import Op
from ..operands import Floats, Numbers, tensor
from ..parameters import Flag, Float, OutputQuant
from ..quantization import requantized
from ..registry import Family, builds


class Activations(Family):
    @builds(Op.CLIP, quantized=requantized)
    def clip(
        self, x: Numbers, *, max: Float = 0.0, min: Float = 0.0, quant: OutputQuant = None
    ) -> Tensor:
        """Return `minimum(maximum(x, min), max)`. Both bounds default to 0, so pass both.

        For integers, a bound is rounded toward zero and limited to the range of their dtype.
        """
        dtype = tensor(x).dtype
        low, high = _bound(min, dtype, "min"), _bound(max, dtype, "max")
        return arithmetic.clip(tensor(x), low, high)

    @builds(Op.RELU, quantized=requantized)
    def relu(self, x: Numbers, *, quant: OutputQuant = None) -> Tensor:
        """Return `maximum(x, 0)`."""
        return e.relu(tensor(x))

    @builds(Op.RELU6, quantized=requantized)
    def relu6(self, x: Numbers, *, quant: OutputQuant = None) -> Tensor:
        """Return `clip(x, 0, 6)`."""
        return arithmetic.clip(tensor(x), 0, 6)

    @builds(Op.LEAKY_RELU, quantized=requantized)
    def leaky_relu(
        self, x: Floats, *, negative_slope: Float = 0.0, quant: OutputQuant = None
    ) -> Tensor:
        """Return `where(x >= 0, x, negative_slope * x)`."""
        return activations.leaky_relu(tensor(x), slope=negative_slope)

    @builds(Op.PRELU, quantized=requantized)
    def prelu(self, x: Numbers, weight: Numbers, *, quant: OutputQuant = None) -> Tensor:
        """Return `where(x >= 0, x, weight * x)`, with one weight or `x.shape[-1]` of them."""
        data, slope = tensor(x), tensor(weight)
        if slope.shape in ((), (1,)):
            slope = as_scalar(slope, "input weight")
        else:
            require_shape(slope, data.shape[-1:], "input weight")
        return activations.prelu(data, slope)

    @builds(Op.SIGMOID, quantized=requantized)
    def sigmoid(self, x: Floats, *, quant: OutputQuant = None) -> Tensor:
        """Return `1 / (1 + exp(-x))`."""
        return e.sigmoid(tensor(x))

    @builds(Op.TANH, quantized=requantized)
    def tanh(self, x: Floats, *, quant: OutputQuant = None) -> Tensor:
        """Return the hyperbolic tangent of `x`."""
        return e.tanh(tensor(x))

    @builds(Op.SWISH, quantized=requantized)
    def swish(self, x: Floats, *, quant: OutputQuant = None) -> Tensor:
        """Return `x * sigmoid(x)`."""
        return activations.swish(tensor(x))

    @builds(Op.HARD_SIGMOID, quantized=requantized)
    def hard_sigmoid(self, x: Floats, *, quant: OutputQuant = None) -> Tensor:
        """Return `clip(x + 3, 0, 6) / 6`."""
        return activations.hard_sigmoid(tensor(x))

    @builds(Op.HSWISH, quantized=requantized)
    def hswish(self, x: Floats, *, quant: OutputQuant = None) -> Tensor:
        """Return `x * clip(x + 3, 0, 6) / 6`."""
        return activations.hard_swish(tensor(x))

    @builds(Op.GELU, quantized=requantized)
    def gelu(self, x: Floats, *, approximate: Flag = False, quant: OutputQuant = None) -> Tensor:
        """Return `0.5 * x * (1 + erf(x / sqrt(2)))`.

        With `approximate`, `tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3))` stands for the `erf`.
        """
        return arithmetic.gelu(tensor(x), approximate)


def _bound(value: float, dtype: str, keyword: str) -> float:
    """Return the value of `dtype` that clips as `value` does."""
    if dtype in FLOATS:
        with np.errstate(over="ignore"):
            return float(np.array(value, dtype))
    if math.isnan(value):
        raise Error(f"parameter {keyword} is NaN; for {dtype} it must be a number")
    limits = np.iinfo(dtype)
    return int(max(limits.min, min(value, limits.max)))
