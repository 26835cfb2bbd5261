"""Stored int4 and uint4 tensors, which the graph holds as int8 and uint8 of the same values.

They may reach only operators to which that makes no difference. Passes pack them again.
"""

from __future__ import annotations

from collections.abc import Sequence
from weakref import WeakSet

import numpy as np
import onnx
from onnx import TensorProto

from ....ir.graph import Tensor, constant
from ...ops.movement import copy
from ...ops.narrow import Array, unpacked
from ..common.unsupported import unsupported

HELD_AS: dict[int, str] = {TensorProto.INT4: "int8", TensorProto.UINT4: "uint8"}

# Their result is as narrow as their first input.
_MOVERS = ("Flatten", "Gather", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
# The inputs that may have 4 bits.
_POSITIONS = {
    **dict.fromkeys((*_MOVERS, "Cast", "CastLike", "Shape", "Size"), (0,)),
    "DequantizeLinear": (0, 2),
    "GatherBlockQuantized": (0, 3),
}
_MARKED: WeakSet[Tensor] = WeakSet()


def mark(x: Tensor) -> Tensor:
    _MARKED.add(x)
    return x


def has_four_bits(x: object) -> bool:
    return isinstance(x, Tensor) and x in _MARKED


def refuse_four_bits(x: object, role: str) -> None:
    if has_four_bits(x):
        raise unsupported(f"{role} has 4 bits; widen it first, with DequantizeLinear or Cast")


def check_four_bits(node: onnx.NodeProto, operands: Sequence[object]) -> None:
    for position, operand in enumerate(operands):
        if position not in _POSITIONS.get(node.op_type, ()):
            refuse_four_bits(operand, f'input {position} ("{node.input[position]}")')


def with_width(result: Tensor, node: onnx.NodeProto, operands: Sequence[object]) -> Tensor:
    """Return a node's result, marked if and only if it has 4 bits."""
    if not any(map(has_four_bits, operands)):
        return result
    if node.op_type in _MOVERS:
        return mark(result)
    if not has_four_bits(result):
        return result
    # A cast to 8 bits changes nothing but the mark.
    return copy(result) if result.data is None else constant(result.data)


def from_pairs(pairs: Array, count: int, dtype: str) -> Array:
    """Return the values that lie two to a byte, the first in its low half."""
    if pairs.size != -(-count // 2):
        raise ValueError(f"it has {pairs.size} bytes, and its shape takes {-(-count // 2)}")
    values = unpacked(pairs, 4)[:count].view(dtype)
    if dtype == "int8":
        values ^= np.int8(8)
        values -= np.int8(8)
    return values
