"""What convolutions and matrix products share: the bias, the activation and the integer form."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ....ir.checks import require_at_most
from ....ir.graph import Tensor, constant
from ....ir.symbolic import Extent
from ....runtime.errors import Error, ReturnCode
from ...ops import elementwise as e
from ...ops.quantized import BYTES
from ...ops.reduction import widened
from ...ops.requirements import require_shape
from .enums import FuseType
from .fused_activation import activate
from .operands import Operand, quant_of, tensor
from .quantization import channel_shape, required, to_steps
from .values import QuantParam

# Given two tensors and, if they are 8-bit, their zero points.
Multiply: TypeAlias = Callable[[Tensor, Tensor, tuple[Tensor, Tensor] | None], Tensor]

_MAX_SUM = 2**31 - 1
# Converters store a bias's scale as a float32 product.
_SCALE_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Factor:
    """An operand of a product. It may have a scale for each position on `axis`, if there is one."""

    name: str
    tensor: Tensor
    quant: QuantParam | None
    axis: int | None = None

    @staticmethod
    def of(name: str, operand: Operand, axis: int | None = None) -> Factor:
        return Factor(name, tensor(operand), quant_of(operand), axis)

    def scales(self) -> NDArray[np.float64]:
        assert self.quant is not None
        return np.array(self.quant.scales)

    def zeros(self) -> NDArray[Any]:
        """Return the zero points, in a shape that broadcasts to the tensor."""
        assert self.quant is not None
        if self.quant.per_channel and self.axis is None:
            raise Error(
                f"input {self.name} has a scale for each channel, which is not supported for "
                "channels that are summed; give it one scale",
                ReturnCode.UNSUPPORTED,
            )
        shape = channel_shape(self.tensor, self.quant, self.axis)
        zeros = np.array(self.quant.zero_points, self.tensor.dtype).reshape(shape)
        return np.asarray(zeros.flat[0]) if len(set(self.quant.zero_points)) == 1 else zeros

    def farthest(self) -> int:
        """Return the most steps that an element can be from its zero point."""
        limits, zeros = np.iinfo(self.tensor.dtype), self.zeros()
        return max(limits.max - int(zeros.min()), int(zeros.max()) - limits.min)


def biased_product(
    multiply: Multiply,
    left: Factor,
    right: Factor,
    bias: Operand | None,
    *,
    depth: Extent,
    activation: int,
    quant: QuantParam | None,
) -> Tensor:
    """Return `act(left * right + bias)`, where each sum has up to `depth` terms.

    The scales of `left` run along the rows of the result, and those of `right` along its columns.
    """
    dtype = left.tensor.dtype
    if not (left.quant or right.quant or quant or (bias is not None and quant_of(bias))):
        total = multiply(widened(left.tensor), widened(right.tensor), None)
        if bias is not None:
            total = e.add(total, widened(_checked_bias(bias, total, dtype)))
        return e.cast(activate(total, activation), dtype=dtype)
    if not (left.quant and right.quant and dtype in BYTES):
        raise Error(
            f"only some of the tensors are quantised; give {left.name} and {right.name} as int8 "
            "or uint8 with a QuantParam each, or quantise none"
        )
    _require_no_overflow(left, right, depth)
    sums = multiply(left.tensor, right.tensor, (constant(left.zeros()), constant(right.zeros())))
    scales = right.scales()
    scales = np.outer(left.scales(), scales) if left.quant.per_channel else left.scales() * scales
    # In float32 the bias cannot overflow the sum, and the rounding is far below a step.
    total = e.cast(sums, dtype="float32")
    if bias is not None:
        _require_implied_scale(quant_of(bias), scales)
        total = e.add(total, e.cast(_checked_bias(bias, total, "int32"), dtype="float32"))
    return _requantize(total, scales, activation, required(quant), dtype)


def _checked_bias(bias: Operand, total: Tensor, dtype: str) -> Tensor:
    if tensor(bias).dtype != dtype:
        raise Error(f"input bias is {tensor(bias).dtype}; with these inputs it must be {dtype}")
    require_shape(tensor(bias), total.shape[-1:], "input bias")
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


def _require_no_overflow(left: Factor, right: Factor, depth: Extent) -> None:
    allowed = _MAX_SUM // left.farthest()
    if (data := right.tensor.data) is not None and right.axis is not None:
        distances = np.abs(data.astype(np.int16) - right.zeros())
        others = tuple(axis for axis in range(data.ndim) if axis != right.axis)
        if distances.sum(others, np.int64).max(initial=0) <= allowed:
            return
    most = allowed // right.farthest()
    found = ("each sum has ", depth, " terms, and could overflow its 32 bits")
    require_at_most(depth, most, *found, f"; use at most {most}, or float tensors")


def _requantize(
    total: Tensor, scales: NDArray[np.float64], activation: int, quant: QuantParam, dtype: str
) -> Tensor:
    """Go from the sum's steps to the output's, with one multiplication."""
    shape = channel_shape(total, quant, total.rank - 1)
    step, zero = np.reshape(quant.scales, shape), np.reshape(quant.zero_points, shape)

    def numbers(values: NDArray[Any]) -> Tensor:
        return constant(np.minimum(values, np.finfo(np.float32).max), "float32")

    steps = e.multiply(total, numbers(scales / step))
    if activation != FuseType.NONE:
        steps = e.relu(steps)
    if activation == FuseType.RELU6:
        steps = e.minimum(steps, numbers(6 / step))
    return to_steps(e.add(steps, numbers(zero)), dtype)
