"""Small ONNX models for the commands to work on."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

WEIGHTS = np.random.default_rng(0).standard_normal((3, 8, 8), np.float32)


def floats(name, *shape):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def make(nodes, inputs, outputs, **weights):
    stored = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "test", inputs, outputs, stored)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])


def save(model, path):
    onnx.save(model, path)
    return path


def perceptron(weights=WEIGHTS):
    nodes, x = [], "x"
    for layer in range(3):
        product, result = f"product{layer}", "y" if layer == 2 else f"hidden{layer}"
        nodes.append(helper.make_node("MatMul", [x, f"w{layer}"], [product], f"dense{layer}"))
        nodes.append(helper.make_node("Relu", [product], [result], f"relu{layer}"))
        x = result
    named = {f"w{layer}": weight for layer, weight in enumerate(weights)}
    return make(nodes, [floats("x", "batch", 8)], [floats("y", "batch", 8)], **named)


def perceptron_answer(x):
    for weight in WEIGHTS:
        x = np.maximum(x @ weight, 0)
    return x


def single(operator, name="x", **options):
    node = helper.make_node(operator, [name], ["y"], **options)
    model = make([node], [floats(name, 2)], [floats("y", 2)])
    if node.domain:
        model.opset_import.append(helper.make_opsetid(node.domain, 1))
    return model
