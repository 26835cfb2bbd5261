"""A node's constant operands, as the float32 numbers that narrow weights stand for."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....ir.graph import Tensor, constant
from ....ir.limits import check_size
from ....ir.operator import normalize_axis
from ...ops.elementwise import cast
from ...ops.movement import replaced
from ...ops.quantized import BYTES, dequantize
from ...passes.narrow_weights import MIN_ELEMENTS
from ..common.model_files import damaged
from ..common.weights import dequantized_blocks
from .model import Entry, Operation, Quantization, usable

_INTEGER_PRODUCTS = ("Conv2DFusion", "FullConnection", "MatMulFusion")
_PRODUCTS = (*_INTEGER_PRODUCTS, "Conv2dTransposeFusion")
# Elsewhere an int32 constant is a shape or an index, whatever scale the converter left on it.
_WITH_BIAS = (*_PRODUCTS, "BiasAdd", "LayerNormFusion", "ScaleFusion")
_BIAS = 2


@dataclass
class Constants:
    """Decodes each once, so that nodes which share a weight go on sharing it."""

    version: tuple[int, ...] | None
    _decoded: dict[tuple[Entry, int, bool], Tensor] = field(default_factory=dict)

    def operand(self, operation: Operation, position: int) -> Tensor:
        entry = operation.inputs[position]
        data = _data(usable(entry))
        if data.dtype == np.int32:
            quant = _bias_quantization(operation, position)
            return _real(data, quant, 0, entry) if quant else self._once(entry, 0, False)
        is_by_channel = entry.quant is not None and entry.quant.scale.size > 1
        axis = self._channel_axis(operation, position) if is_by_channel else 0
        is_integer = operation.kind in _INTEGER_PRODUCTS and _is_quantized(operation.inputs[0])
        return self._once(entry, axis, is_integer and position == 1)

    def result(self, entry: Entry) -> Tensor:
        """Return a constant that is an output of the model, as it is stored."""
        return constant(_data(usable(entry)))

    def _once(self, entry: Entry, axis: int, is_integer: bool) -> Tensor:
        key = (entry, axis, is_integer)
        if key not in self._decoded:
            self._decoded[key] = _decode(entry, axis, is_integer)
        return self._decoded[key]

    def _is_before(self, *version: int) -> bool:
        return self.version is not None and self.version < version

    def _channel_axis(self, operation: Operation, position: int) -> int:
        """The runtime's rule, which has changed with the converter's version."""
        shape, attributes = operation.inputs[position].shape, operation.attributes
        if operation.kind == "MatMulFusion" and position < _BIAS:
            is_last = attributes["transpose_a"] if position == 0 else not attributes["transpose_b"]
            if self._is_before(1, 6):
                return int(is_last)
            return len(shape) - 1 if is_last else len(shape) - 2
        if operation.kind == "Conv2dTransposeFusion" and not self._is_before(1, 8):
            return 0 if shape[-1:] == (1,) else len(shape) - 1
        if operation.kind == "Gather" and not self._is_before(1, 6):
            axis = operation.inputs[-1].data
            if axis is not None and axis.size == 1 and axis.dtype.kind == "i":
                return normalize_axis(axis.item(), len(shape))
        if operation.kind == "QuantDTypeCast":
            return normalize_axis(attributes["axis"], len(shape))
        return 0


def _data(entry: Entry) -> NDArray[Any]:
    if entry.data is not None:
        return entry.data
    fixed = tuple(n for n in entry.shape if n is not None)
    if fixed != entry.shape or (fixed and 0 not in fixed):
        raise damaged(f'tensor "{entry.name}" is no input, constant or result of a node')
    check_size(fixed, f'tensor "{entry.name}"')
    return np.empty(fixed or (0,), entry.dtype)  # an operand that the source model left out


def _is_quantized(entry: Entry) -> bool:
    return entry.quant is not None and entry.dtype in BYTES and entry.data is None


def _bias_quantization(operation: Operation, position: int) -> Quantization | None:
    if operation.kind in _PRODUCTS and position == _BIAS:
        x, weight = (entry.quant for entry in operation.inputs[:_BIAS])
        if x and weight and x.scale.size == 1:
            # It is added to the accumulators, whatever the file says of it.
            return Quantization(x.scale * weight.scale, np.zeros(1, int), np.zeros(1, np.float32))
    return operation.inputs[position].quant if operation.kind in _WITH_BIAS else None


def _decode(entry: Entry, axis: int, is_integer: bool) -> Tensor:
    """Only a large matrix stays narrow: a kernel to widen each shape would slow the compilation."""
    data, quant = _data(entry), entry.quant
    stays_narrow = data.ndim == 2 and data.size >= MIN_ELEMENTS
    if data.dtype == np.float16:
        return cast(constant(data), dtype="float32") if stays_narrow else constant(data, "float32")
    if quant is None or data.dtype == np.int32:
        return constant(data)
    if entry.dtype in BYTES and quant.scale.all():
        scale, zero, shift = _along(data, quant, axis, entry)
        limits = np.iinfo(data.dtype)
        if is_integer and not shift.any() and limits.min <= zero.min() <= zero.max() <= limits.max:
            return dequantize(constant(data), constant(scale), constant(zero, data.dtype))
        with np.errstate(all="ignore"):
            offset = (zero - shift / scale).astype(np.float32)
        if stays_narrow and np.abs(offset).max() <= limits.max - limits.min:
            rows = replaced(data.shape, 1 - axis, 1)
            scales, zeros = (np.broadcast_to(x, rows) for x in (scale, offset))
            if narrow := dequantized_blocks(data, scales, zeros, 1 - axis, 2 * data.size):
                return narrow
    return _real(data, quant, axis, entry)


def _real(data: NDArray[Any], quant: Quantization, axis: int, entry: Entry) -> Tensor:
    if data.dtype == np.int32:
        axis = data.ndim - 1
    scale, zero, shift = _along(data, quant, axis, entry)
    with np.errstate(all="ignore"):
        return constant(np.subtract(data, zero, dtype=np.float32) * scale + shift, "float32")


def _along(data: NDArray[Any], quant: Quantization, axis: int, entry: Entry) -> list[NDArray[Any]]:
    """Return the scale, the zero point and the shift, in shapes that broadcast to the data."""
    count = quant.scale.size
    if count > 1 and (not 0 <= axis < data.ndim or data.shape[axis] != count):
        found = f'tensor "{entry.name}" has {count} scales'
        raise damaged(f"{found} for axis {axis} of {list(data.shape)}")
    shape = (count, *(1,) * (data.ndim - 1 - axis))
    parts = quant.scale, quant.zero, quant.shift
    return [x[0, ...] if np.all(x == x[0]) else x.reshape(shape) for x in parts]
