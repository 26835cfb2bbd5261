"""Rewriting a node of an opset below 7 as nodes of opset 7.

ONNX's version converter does most. It needs fixed extents for broadcasting, and has no way from
the first forms of some operators, so those are mended here.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper, version_converter
from onnx.shape_inference import InferenceError

from ....ir.graph import Tensor
from ....ir.operator import normalize_axis
from ....runtime.errors import Error
from ..common.custom import STANDARD_DOMAINS
from ..common.operands import known_axis, known_number
from ..common.unsupported import unsupported
from .functions import Expansion, tensor_type
from .schemas import definition

# The oldest opset that the converters are written for.
_TARGET = 7

# A mend changes a node in place, given its operands, and returns the nodes that must precede it.
_Mend: TypeAlias = Callable[[onnx.NodeProto, Sequence[Tensor]], list[onnx.NodeProto]]


def is_legacy(node: onnx.NodeProto, opset: int) -> bool:
    """Say whether a node's operator was revised between its opset and opset 7."""
    if opset >= _TARGET or node.domain not in STANDARD_DOMAINS:
        return False
    schema = definition(node.op_type, _TARGET)
    return schema is not None and schema.since_version > opset


def upgrade(original: onnx.NodeProto, operands: Sequence[Tensor | None], opset: int) -> Expansion:
    """The node must have been checked against its own opset's schema."""
    node = onnx.NodeProto()
    node.CopyFrom(original)
    _take(node, "consumed_inputs")  # a hint to the runtimes of the time
    if mend := _MENDS.get(node.op_type):
        return Expansion([*mend(node, [x for x in operands if x]), node], _TARGET)
    types = {name: tensor_type(x) for name, x in zip(node.input, operands, strict=True) if name}
    graph = onnx.GraphProto(
        node=[node],
        input=[helper.make_value_info(name, kind) for name, kind in types.items()],
        output=[onnx.ValueInfoProto(name=name) for name in node.output if name],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
    try:
        return Expansion(version_converter.convert_version(model, _TARGET).graph.node, _TARGET)
    except (InferenceError, RuntimeError, version_converter.ConvertError) as error:
        reason = str(error).rpartition("failed: ")[2]
        raise unsupported(
            f"it cannot be converted from opset {opset} ({reason}); export with a later one"
        ) from None


def _take(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    """Remove an attribute, and return its value."""
    for position, attribute in enumerate(node.attribute):
        if attribute.name == name:
            return helper.get_attribute_value(node.attribute.pop(position))
    return default


def _give(node: onnx.NodeProto, name: str, value: Any) -> None:
    node.attribute.append(helper.make_attribute(name, value))


def _new_name(node: onnx.NodeProto) -> str:
    return "".join([*node.input, *node.output, " operand"])


def _constant_operand(node: onnx.NodeProto, values: Sequence[int]) -> list[onnx.NodeProto]:
    """Make `values` the node's second and last input."""
    name, stored = _new_name(node), numpy_helper.from_array(np.array(values, np.int64))
    node.input[1:] = [name]
    return [helper.make_node("Constant", [], [name], value=stored)]


def _aligned(node: onnx.NodeProto, a: Tensor, b: Tensor, axis: int) -> list[onnx.NodeProto]:
    """Add axes to the second operand, so that it starts at `axis` of the first."""
    if b.rank == 0 or axis + b.rank >= a.rank:
        return []
    name, given = _new_name(node), node.input[1]
    node.input[1] = name
    return [helper.make_node("Unsqueeze", [given], [name], axes=range(b.rank, a.rank - axis))]


def _broadcast(node: onnx.NodeProto, operands: Sequence[Tensor]) -> list[onnx.NodeProto]:
    a, b = operands
    broadcasts, axis = _take(node, "broadcast", 0), _take(node, "axis")
    if not broadcasts or axis is None or b.size == 1:
        return []
    start = axis + a.rank if axis < 0 else axis
    if not 0 <= start <= a.rank - b.rank:
        raise Error(f"axis is {axis}; from there, {a} must have an axis for each of {b}")
    return _aligned(node, a, b, start)


def _prelu(node: onnx.NodeProto, operands: Sequence[Tensor]) -> list[onnx.NodeProto]:
    """A list of slopes has one for each channel."""
    x, slope = operands
    return _aligned(node, x, slope, 1) if slope.rank == 1 else []


def _without(name: str) -> _Mend:
    def mend(node: onnx.NodeProto, _: Sequence[Tensor]) -> list[onnx.NodeProto]:
        _take(node, name)
        return []

    return mend


def _cast(node: onnx.NodeProto, _: Sequence[Tensor]) -> list[onnx.NodeProto]:
    name = _take(node, "to").decode(errors="replace")
    if name.upper() not in onnx.TensorProto.DataType.keys():  # noqa: SIM118 (it is no dict)
        raise Error(f"to is {name!r}; it must name an element type, such as 'FLOAT'")
    _give(node, "to", onnx.TensorProto.DataType.Value(name.upper()))
    return []


def _concat(node: onnx.NodeProto, _: Sequence[Tensor]) -> list[onnx.NodeProto]:
    _give(node, "axis", _take(node, "axis", 1))
    return []


def _pad(node: onnx.NodeProto, _: Sequence[Tensor]) -> list[onnx.NodeProto]:
    for attribute in node.attribute:
        if attribute.name == "paddings":
            attribute.name = "pads"
    return []


def _reshape(node: onnx.NodeProto, _: Sequence[Tensor]) -> list[onnx.NodeProto]:
    return _constant_operand(node, _take(node, "shape", []))


def _tile(node: onnx.NodeProto, operands: Sequence[Tensor]) -> list[onnx.NodeProto]:
    x, tiles, axis = operands
    counts = [1] * x.rank
    counts[normalize_axis(int(known_axis(axis)), x.rank)] = int(known_number(tiles, "tiles"))
    return _constant_operand(node, counts)


def _upsample(node: onnx.NodeProto, _: Sequence[Tensor]) -> list[onnx.NodeProto]:
    _give(node, "scales", [1.0, 1.0, _take(node, "height_scale"), _take(node, "width_scale")])
    mode = _take(node, "mode", b"nearest")
    _give(node, "mode", b"linear" if mode == b"bilinear" else mode)
    return []


_BINARY = ("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Greater", "Less")
_MENDS: dict[str, _Mend] = {
    **dict.fromkeys(_BINARY, _broadcast),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _without("output_sequence")),
    # Exporters left is_test out of models for inference, so it tells nothing.
    **dict.fromkeys(("BatchNormalization", "Dropout"), _without("is_test")),
    "Cast": _cast,
    "Concat": _concat,
    "Gemm": _without("broadcast"),
    "Pad": _pad,
    "PRelu": _prelu,
    "Reshape": _reshape,
    "Tile": _tile,
    "Upsample": _upsample,
}
