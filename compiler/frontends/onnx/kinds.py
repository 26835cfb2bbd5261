"""Holding a node to the kinds of value that its operator takes: tensors, sequences or optionals."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx

from ....ir.graph import DTYPES, Tensor
from ....runtime.errors import Error
from .schemas import Schema, definition
from .values import Value, kind_of

# How ONNX's schemas spell each.
_PREFIXES = {"a tensor": "tensor(", "a sequence": "seq(", "an optional": "optional("}
# For a sequence or an optional, where the operands are counted.
_STAND_IN = Tensor("bool", ())


def check_kinds(
    node: onnx.NodeProto, operands: Sequence[Value | None], schema: Schema, name: str
) -> list[Tensor | None] | None:
    """Check the operands of the operator `name`. Return them if they are all tensors."""
    inputs = list(schema.inputs)
    for position, operand in enumerate(operands[: schema.most_inputs]):
        formal = min(position, len(inputs) - 1)
        if operand is None or (isinstance(operand, Tensor) and inputs[formal].dtypes):
            continue
        own = schema.opset and definition(name, schema.opset)
        types = own.inputs[formal].types if own else [_PREFIXES["a tensor"]]
        _require_kind(operand, types, f'input {position} ("{node.input[position]}")')
        if not isinstance(operand, Tensor):
            inputs[formal] = replace(inputs[formal], dtypes=DTYPES, variable=None)
    tensors = [x if x is None or isinstance(x, Tensor) else _STAND_IN for x in operands]
    replace(schema, inputs=tuple(inputs)).check_operands(node, tensors)
    return None if _STAND_IN in tensors else tensors


def _require_kind(operand: Value, types: Sequence[str], role: str) -> None:
    allowed = [kind for kind, start in _PREFIXES.items() if any(x.startswith(start) for x in types)]
    if kind_of(operand) not in allowed:
        raise Error(f"{role} is {kind_of(operand)}; it must be {' or '.join(allowed)}")
