"""What convolutions and matmuls share: the bias, the activation and the integer form."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ....ir.graph import Tensor, constant
from ....ir.symbolic import Extent
from ....runtime.errors import Error, ReturnCode
from ...ops import elementwise as e
from ...ops.arithmetic import clip
from ...ops.movement import reshape
from ...ops.qlinear import Multiply, Product, QuantizedTensor, requantize
from ...ops.quantized import BYTES
from ...ops.reduction import widened
from ...ops.requirements import require_shape
from .enums import FuseType
from .operands import Operand, quant_of, tensor
from .quantization import required, scale_and_zero
from .values import QuantParam

# Converters store a bias's scale as a float32 product.
_SCALE_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Factor:
    """An operand. It may have a scale for each position on `axis`, if there is one."""

    name: str
    tensor: Tensor
    quant: QuantParam | None
    axis: int | None = None

    @staticmethod
    def of(name: str, operand: Operand, axis: int | None = None) -> Factor:
        return Factor(name, tensor(operand), quant_of(operand), axis)

    def quantized(self) -> QuantizedTensor:
        assert self.quant is not None
        if self.quant.per_channel and self.axis is None:
            raise Error(
                f"input {self.name} has a scale for each channel, which is not supported for "
                "channels that are summed; give it one scale",
                ReturnCode.UNSUPPORTED,
            )
        dtype, zeros = self.tensor.dtype, self.quant.zero_points
        scale, zero = scale_and_zero(self.tensor, self.quant, "float64", dtype, self.axis)
        if len(set(zeros)) == 1:
            zero = constant(zeros[0], dtype)
        return QuantizedTensor(self.tensor, reshape(scale, shape=scale.shape or (1,)), zero)


def biased_product(
    multiply: Multiply,
    left: Factor,
    right: Factor,
    bias: Operand | None,
    activation: int,
    quant: QuantParam | None,
) -> Tensor:
    """Return `act(left * right + bias)`.

    The scales of `left` run along the rows of the result, and those of `right` along its columns.
    """
    assert right.axis is not None
    dtype = left.tensor.dtype
    if not (left.quant or right.quant or quant or (bias is not None and quant_of(bias))):
        y = multiply(widened(left.tensor), widened(right.tensor), None)
        if bias is not None:
            y = e.add(y, widened(_checked_bias(bias, y.shape[-1], dtype)))
        return e.cast(activate(y, activation), dtype=dtype)
    if not (left.quant and right.quant and dtype in BYTES):
        raise Error(
            f"only some of the tensors are quantised; give {left.name} and {right.name} as int8 "
            "or uint8 with a QuantParam each, or quantise none"
        )
    product = Product(multiply, left.quantized(), right.quantized(), right.axis)
    product.require_fit()
    term = None
    if bias is not None:
        _require_implied_scale(quant_of(bias), np.multiply(left.quant.scales, right.quant.scales))
        # In float32 the bias cannot overflow, and the rounding is far below a step.
        term = e.cast(_checked_bias(bias, right.tensor.shape[right.axis], "int32"), dtype="float32")
    total = product.accumulate(term)
    last = total.stored.rank - 1
    scale, zero = scale_and_zero(total.stored, required(quant), "float64", dtype, last)
    return requantize(total, scale, zero, "away", partial(_activate_steps, activation, scale))


def _checked_bias(bias: Operand, channels: Extent, dtype: str) -> Tensor:
    if tensor(bias).dtype != dtype:
        raise Error(f"input bias is {tensor(bias).dtype}; with these inputs it must be {dtype}")
    require_shape(tensor(bias), (channels,), "input bias")
    return tensor(bias)


def _require_implied_scale(stated: QuantParam | None, scales: NDArray[np.float64]) -> None:
    if stated is None:
        return
    fits = 1 in (len(stated.scales), scales.size) or len(stated.scales) == scales.size
    is_close = fits and np.allclose(stated.scales, scales, rtol=_SCALE_TOLERANCE, atol=0)
    if not is_close or any(stated.zero_points):
        raise Error(
            f"input bias has scales {list(stated.scales)} and zero points "
            f"{list(stated.zero_points)}; give it none, or the products {scales.tolist()} and 0"
        )


def _activate_steps(activation: int, scale: Tensor, steps: Tensor) -> Tensor:
    assert scale.data is not None
    if activation != FuseType.NONE:
        steps = e.relu(steps)
    if activation == FuseType.RELU6:
        six = np.minimum(6 / scale.data, np.finfo(np.float32).max)
        steps = e.minimum(steps, constant(six, "float32"))
    return steps


def activate(y: Tensor, activation_type: int) -> Tensor:
    if activation_type == FuseType.RELU6:
        return clip(y, 0, 6)
    return e.relu(y) if activation_type == FuseType.RELU else y
