"""Tensors with their quantisation, and the ways between stored integers and real numbers."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ....ir.graph import UNSIGNED, Tensor, constant
from ....ir.operator import number
from ...ops import elementwise as e
from ...ops.fixed_point import saturate
from ...ops.qlinear import QuantizedTensor, requantize, round_steps
from ...ops.quantized import BYTES, dequantize
from ...passes.narrow_weights import MIN_ELEMENTS
from ..common.unsupported import unsupported
from ..common.weights import dequantized_blocks
from .model import RESOURCE, Entry, Quantization, damaged

# What each fused activation lets through, by its number in the schema.
_RANGES = {0: (-math.inf, math.inf), 1: (0, math.inf), 2: (-1, 1), 3: (0, 6)}


@dataclass(frozen=True, eq=False)
class Value:
    """Integer kernels take uint8, so quantised int8 goes from node to node 128 higher, as `twin`.

    Where nothing reads `tensor` itself, it is never computed.
    """

    tensor: Tensor
    quant: Quantization | None = None
    twin: Tensor | None = None
    variable: str | None = None  # the name of the variable whose handle this is; it has no data

    @property
    def dtype(self) -> str:
        return self.tensor.dtype if self.variable is None else RESOURCE

    def declared_as(self, entry: Entry) -> Value:
        """Return the same stored data, as a tensor of another subgraph or node."""
        if self.dtype != entry.dtype:
            raise damaged(f'"{entry.name}" is declared as {entry.dtype}, and is given {self.dtype}')
        return replace(self, quant=entry.quant, twin=self.twin if entry.quant else None)

    @staticmethod
    def of_constant(entry: Entry) -> Value:
        """One that is quantised by block is given as the float32 that it stands for."""
        data, blocks = entry.data, entry.blocks
        assert data is not None
        if blocks is None:
            return Value(constant(data), entry.quant)
        if x := dequantized_blocks(data, blocks.scales, blocks.zeros, data.ndim - 1, blocks.size):
            return Value(x)
        block_of = np.arange(data.shape[-1]) // blocks.size
        zeros = 0 if blocks.zeros is None else blocks.zeros[..., block_of]
        steps = np.subtract(data, zeros, dtype=np.float32)
        return Value(constant(steps * blocks.scales[..., block_of], "float32"))

    @staticmethod
    def of_levels(levels: Tensor, entry: Entry) -> Value:
        """Return the value of `entry` whose `levels` are these."""
        if _offset(entry.dtype, entry.quant) and levels.dtype == "uint8":
            signed = e.cast(e.add(levels, number(128, "uint8")), dtype="int8")
            return Value(signed, entry.quant, levels)
        return Value(levels, entry.quant)

    @cached_property
    def levels(self) -> Tensor:
        """The stored integers, as uint8 if they are quantised int8."""
        if self.twin or not _offset(self.tensor.dtype, self.quant):
            return self.twin or self.tensor
        if self.tensor.data is not None:
            return constant(self.tensor.data.view(np.uint8) ^ 128)
        return e.add(e.cast(self.tensor, dtype="uint8"), number(128, "uint8"))

    @property
    def zero(self) -> Tensor:
        """The level that stands for 0."""
        if self.quant is None:
            return number(0, self.tensor.dtype)
        return _zero_level(self.tensor.dtype, self.quant)

    @cached_property
    def real(self) -> Tensor:
        """The numbers that are meant: float32 if the tensor is quantised."""
        if self.quant is None:
            return self.tensor
        if self.tensor.dtype in BYTES and may_stay_narrow(self.tensor):
            zero = constant(self.quant.zero, self.tensor.dtype)
            return dequantize(self.tensor, constant(self.quant.scale), zero)
        if (data := self.tensor.data) is not None:
            steps = np.subtract(data, self.quant.zero, dtype=np.float32)
            return constant(steps * self.quant.scale)
        return dequantize(self.levels, constant(self.quant.scale), self.zero)


def may_stay_narrow(x: Tensor) -> bool:
    """Say whether `x` is a large constant, and no convolution's filter.

    The others are widened at once, since a kernel for each shape would slow the compilation.
    """
    is_filter = x.rank == 4 and x.shape[:2] != (1, 1)
    return x.data is not None and x.data.size >= MIN_ELEMENTS and x.rank > 1 and not is_filter


def from_real(x: Tensor, entry: Entry, activation: int = 0) -> Value:
    """Return the value of `entry` that stands for `x` after a fused activation."""
    if entry.quant is None or x.dtype != "float32":
        return Value(_limited(x, *_range(activation)), entry.quant)
    with np.errstate(divide="ignore", over="ignore"):
        steps = e.multiply(x, constant(1 / entry.quant.scale))
    steps = _limited(steps, *_step_range(entry, activation))
    return Value.of_levels(round_steps(steps, _zero_level(entry.dtype, entry.quant), "even"), entry)


def from_accumulators(total: QuantizedTensor, entry: Entry, activation: int) -> Value:
    """As `from_real`, for the result of an integer matmul or convolution."""
    if entry.quant is None:
        return from_real(total.real(), entry, activation)
    low, high = _step_range(entry, activation)
    scale, zero = constant(entry.quant.scale), _zero_level(entry.dtype, entry.quant)
    levels = requantize(total, scale, zero, "even", lambda steps: _limited(steps, low, high))
    return Value.of_levels(levels, entry)


def from_steps(steps: Tensor, entry: Entry, activation: int = 0) -> Value:
    """Return the value of `entry` that is so many whole steps from its zero point."""
    assert entry.quant is not None
    steps = _limited(steps, *_step_range(entry, activation))
    stored = saturate(e.add(steps, constant(entry.quant.zero, steps.dtype)), entry.dtype)
    return Value(e.cast(stored, dtype=entry.dtype), entry.quant)


def activated(value: Value, entry: Entry, activation: int) -> Value:
    """Apply a fused activation to a value that already has the quantisation of `entry`."""
    if entry.quant is None:
        return from_real(value.tensor, entry, activation)
    if _step_range(entry, activation) == _RANGES[0]:
        return value
    return from_real(value.real, entry, activation)


def _offset(dtype: str, quant: Quantization | None) -> int:
    return 128 if quant and dtype == "int8" else 0


def _zero_level(dtype: str, quant: Quantization) -> Tensor:
    return constant(quant.zero + _offset(dtype, quant), "uint8" if dtype == "int8" else dtype)


def _range(activation: int) -> tuple[float, float]:
    if activation not in _RANGES:
        raise unsupported(
            f"the fused activation is number {activation}; only RELU, RELU_N1_TO_1 and RELU6 can "
            "be fused, so make it a node of its own"
        )
    return _RANGES[activation]


def _step_range(entry: Entry, activation: int) -> tuple[float, float]:
    """Return an activation's ends in whole steps, without those that saturation sees to."""
    assert entry.quant is not None
    if not activation:
        return _range(activation)
    if entry.quant.per_channel:
        raise unsupported("the output has a scale for each channel; give it one scale")
    limits, zero = np.iinfo(entry.dtype), int(entry.quant.zero)
    ends = np.array(_range(activation)) / float(entry.quant.scale)
    low, high = np.trunc(ends + np.copysign(0.5, ends)).tolist()
    return (
        low if low + zero > limits.min else -math.inf,
        high if high + zero < limits.max else math.inf,
    )


def _limited(x: Tensor, low: float, high: float) -> Tensor:
    if low > (0 if x.dtype in UNSIGNED else -math.inf):
        x = e.relu(x) if low == 0 else e.maximum(x, number(low, x.dtype))
    return e.minimum(x, number(high, x.dtype)) if high < math.inf else x
