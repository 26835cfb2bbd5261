"""Translating a node of another domain with the operator that the user registered for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx
from onnx import AttributeProto

from ....ir.graph import Tensor
from ....runtime.errors import Error
from ...ops.custom import apply_trace
from ..common.custom import ONNX_OPERATORS
from ..common.external import Folder
from ..common.unsupported import unsupported
from .reading import read_tensor

_NUMBERS = (AttributeProto.FLOAT, AttributeProto.INT, AttributeProto.FLOATS, AttributeProto.INTS)


def translate_custom(
    node: onnx.NodeProto, operands: Sequence[Tensor | None], folder: Folder | None
) -> Sequence[Tensor]:
    custom = ONNX_OPERATORS[node.domain, node.op_type]
    trace = custom.trace(operands, {a.name: _attribute(a, folder) for a in node.attribute})
    results = apply_trace(trace, [x for x in operands if x is not None])
    if any(node.output[len(results) :]):
        raise Error(f"it has {len(node.output)} outputs; {custom.name} gives {len(results)}")
    return results


def _attribute(attribute: AttributeProto, folder: Folder | None) -> Any:
    role = f"the attribute {attribute.name}"
    if attribute.type in _NUMBERS and not attribute.ref_attr_name:
        return onnx.helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.STRING:
        return attribute.s.decode(errors="replace")
    if attribute.type == AttributeProto.STRINGS:
        return [text.decode(errors="replace") for text in attribute.strings]
    if attribute.type == AttributeProto.TENSOR:
        return read_tensor(attribute.t, folder, role).data
    raise unsupported(f"{role} is not supported; it must hold numbers, text or a tensor")
