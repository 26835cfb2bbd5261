"""Tensors between nodes. Converters see real numbers, and passes find the integer arithmetic."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from ....ir.graph import Tensor, constant
from ....ir.operator import number
from ...ops import elementwise as e
from ...ops.quantized import BYTES, dequantize, quantize
from ..common.unsupported import unsupported
from .model import Entry

_INT8_OFFSET = 128


@dataclass(frozen=True, eq=False)
class Value:
    """With `quantized`, the tensor has that entry's integers, as the uint8 that kernels take."""

    tensor: Tensor
    quantized: Entry | None = None

    @staticmethod
    def of_stored(stored: Tensor, entry: Entry) -> Value:
        """Return the value of an input of the model."""
        if stored.dtype == "float16":
            return Value(e.cast(stored, dtype="float32"))
        if entry.quant is None or stored.dtype not in BYTES:
            return Value(stored)
        return Value(_shifted(stored, "uint8"), entry)

    @staticmethod
    def of_real(real: Tensor, entry: Entry) -> Value:
        """Return the value of a node's result, rounded if the file has it quantised."""
        if entry.quant is None or real.dtype != "float32" or entry.dtype == "int32":
            return Value(real)
        return Value(quantize(real, *_parameters(entry)), entry)

    @cached_property
    def real(self) -> Tensor:
        if self.quantized is None:
            return self.tensor
        return dequantize(self.tensor, *_parameters(self.quantized))

    def stored(self, entry: Entry) -> Tensor:
        """Return the value as an output of the model."""
        if self.quantized:
            return _shifted(self.tensor, self.quantized.dtype)
        if (self.tensor.dtype, entry.dtype) == ("float32", "float16"):
            return e.cast(self.tensor, dtype="float16")
        return self.tensor

    def with_other_sign(self, entry: Entry) -> Value:
        """Go between int8 and uint8, which moves the integers by 128 whatever their scales."""
        levels = self.tensor if self.quantized else _shifted(self.tensor, "uint8")
        return Value(levels, entry) if entry.quant else Value(_shifted(levels, entry.dtype))


def _shifted(x: Tensor, dtype: str) -> Tensor:
    if x.dtype == dtype:
        return x
    moved = e.add(e.cast(x, dtype="uint8"), number(_INT8_OFFSET, "uint8"))
    return e.cast(moved, dtype=dtype)


def _parameters(entry: Entry) -> tuple[Tensor, Tensor]:
    """Return the scale, and the zero point among the levels of uint8."""
    quant, role = entry.quant, f'tensor "{entry.name}"'
    assert quant is not None
    if entry.dtype not in BYTES or quant.scale.size != 1:
        found = f"{role} is {entry.dtype} with {quant.scale.size} scales"
        raise unsupported(f"{found}; only a weight may be other than 8 bits with one scale")
    zero = int(quant.zero[0]) + (_INT8_OFFSET if entry.dtype == "int8" else 0)
    if not 0 <= zero <= 255 or not quant.scale[0] > 0:
        found = f"{role} has the scale {quant.scale[0]:g} and the zero point {quant.zero[0]}"
        raise unsupported(f"{found}; one must be positive, and the other within {entry.dtype}")
    return constant(quant.scale[0]), constant(zero, "uint8")
