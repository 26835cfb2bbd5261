"""Hybrid nodes, as dynamic-range quantisation makes them: float data and 8-bit weights."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ....ir.graph import constant
from ...ops.elementwise import cast
from .model import Operation, Quantization
from .values import Value

# For these, old converters stored int8 weights under the type UINT8.
_SIGNED_WEIGHTS = frozenset(
    {"CONV_2D", "EMBEDDING_LOOKUP", "FULLY_CONNECTED", "SVDF"}
    | {"LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", "BIDIRECTIONAL_SEQUENCE_LSTM"}
    | {"RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_RNN"}
)


def with_signed_weights(
    operation: Operation, operands: Sequence[Value | None]
) -> list[Value | None]:
    """Read a hybrid node's uint8 weights as int8 with no zero point, as LiteRT does."""
    data = operation.outputs if operation.kind == "EMBEDDING_LOOKUP" else operation.inputs
    is_float = any(x and x.dtype == "float32" for x in data[:1])
    if operation.kind not in _SIGNED_WEIGHTS or not is_float:
        return list(operands)
    return [x and _signed(x) for x in operands]


def _signed(x: Value) -> Value:
    if x.quant is None or x.dtype != "uint8":
        return x
    quant = Quantization(x.quant.scale, np.zeros((), np.int64))
    if (data := x.tensor.data) is not None:
        return Value(constant(data.view(np.int8)), quant)
    return Value(cast(x.tensor, dtype="int8"), quant)
