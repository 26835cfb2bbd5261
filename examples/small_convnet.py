"""Writes a small residual image classifier with seeded weights, for trying nnkiln offline.

python examples/small_convnet.py convnet.onnx
"""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

SIZE, CLASSES, WIDTHS = 96, 10, (32, 64, 128)


class Layers:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []
        self._random = np.random.default_rng(0)

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{operator.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def weight(self, *shape: int) -> str:
        """Scaled by the fan-in, so that activations stay near 1."""
        values = self._random.standard_normal(shape) / math.sqrt(math.prod(shape[1:] or shape))
        name = f"weight{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(values.astype(np.float32), name))
        return name

    def convolution(self, x: str, inputs: int, outputs: int, stride: int = 1) -> str:
        kernel, bias = self.weight(outputs, inputs, 3, 3), self.weight(outputs)
        return self.node("Conv", x, kernel, bias, pads=[1] * 4, strides=[stride] * 2)


def small_convnet() -> onnx.ModelProto:
    net, x, channels = Layers(), "image", 3
    for width in WIDTHS:
        x = net.node("Relu", net.convolution(x, channels, width, stride=2))
        inner = net.node("Relu", net.convolution(x, width, width))
        x = net.node("Relu", net.node("Add", x, net.convolution(inner, width, width)))
        channels = width
    x = net.node("Flatten", net.node("GlobalAveragePool", x))
    x = net.node("Gemm", x, net.weight(CLASSES, channels), net.weight(CLASSES), transB=1)
    net.nodes.append(helper.make_node("Softmax", [x], ["probabilities"], "softmax"))
    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, SIZE, SIZE])
    result = helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, [1, CLASSES])
    graph = helper.make_graph(net.nodes, "small_convnet", [image], [result], net.weights)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write a small ONNX image classifier.")
    parser.add_argument("path", type=Path)
    onnx.save(small_convnet(), parser.parse_args().path)
