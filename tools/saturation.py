"""Keeps ONNX Runtime from the one kernel of its own that is not exact.

On x86 without VNNI it adds pairs of uint8 by int8 products in int16, which saturates.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper, parser

from .peers import onnxruntime_session

# The positions of the data's zero point, and of each weight with its own.
INTEGER_PRODUCTS: dict[str, tuple[int | None, list[tuple[int, int]]]] = {
    "DynamicQuantizeLSTM": (None, [(1, 9), (2, 11)]),
    "DynamicQuantizeMatMul": (None, [(1, 3)]),
    "MatMulInteger": (2, [(1, 3)]),
    "MatMulIntegerToFloat": (4, [(1, 5)]),
    "QAttention": (6, [(1, 7)]),
    "QGemm": (2, [(3, 5)]),
    "QLinearConv": (2, [(3, 5)]),
    "QLinearMatMul": (2, [(3, 5)]),
}
_PREFIX = "nnkiln.unsigned"


@cache
def saturates() -> bool:
    model = parser.parse_model(
        '<ir_version: 8, opset_import: ["": 13]>'
        "g (uint8[4, 16] a, int8[16, 16] b) => (int32[4, 16] y) { y = MatMulInteger(a, b) }"
    )
    feed = {"a": np.full((4, 16), 255, np.uint8), "b": np.full((16, 16), 127, np.int8)}
    (y,) = onnxruntime_session(model.SerializeToString(), 1, optimise=False).run(None, feed)
    return bool((y != 16 * 255 * 127).any())


def signed_values(graph: onnx.GraphProto) -> set[str]:
    """Return the names of the graph's int8 weights and inputs."""
    types = {value.name: value.type.tensor_type.elem_type for value in graph.input}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant":
            types[node.output[0]] = node.attribute[0].t.data_type
    return {name for name, kind in types.items() if kind == TensorProto.INT8}


def make_unsigned(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> None:
    """Have it add 128 to these nodes' signed weights and their zero points, which cancels."""
    signed = signed_values(graph)
    shifted: set[str] = set()
    for node in nodes:
        data_zero, weights = INTEGER_PRODUCTS.get(node.op_type, (None, []))
        inputs = dict(enumerate(node.input))
        if inputs.get(0) in signed or (data_zero and inputs.get(data_zero) in signed):
            continue
        for weight, zero in weights:
            names = inputs.get(weight, ""), inputs.get(zero, "")
            if names[0] in signed and (not names[1] or names[1] in signed):
                shifted.update(names)
                node.input.extend([""] * (zero + 1 - len(node.input)))
                node.input[weight], node.input[zero] = (f"{_PREFIX}/{name}" for name in names)
    if shifted:
        graph.node.extend(_shifting(sorted(shifted)))


def _shifting(names: list[str]) -> Iterable[onnx.NodeProto]:
    """Yield the nodes that add 128 to each value. The empty name is a zero that was left out."""
    offset = f"{_PREFIX}.offset"
    yield helper.make_node("Constant", [], [offset], value=numpy_helper.from_array(np.array(128)))
    for name in names:
        total = offset
        if name:
            wide, total = f"{_PREFIX}.wide/{name}", f"{_PREFIX}.total/{name}"
            yield helper.make_node("Cast", [name], [wide], to=TensorProto.INT64)
            yield helper.make_node("Add", [wide, offset], [total])
        yield helper.make_node("Cast", [total], [f"{_PREFIX}/{name}"], to=TensorProto.UINT8)
