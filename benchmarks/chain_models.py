"""Long ONNX models, each of which repeats one kind of link until it has enough nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

SHAPE = (2, 4, 3, 4)


class Chain:
    """`c.Add(x, 1.0)` adds a node. An operand is a value's name, or the data of a constant."""

    def __init__(self) -> None:
        self.graph = onnx.GraphProto(name="chain")
        self.random = np.random.default_rng(0)

    def __getattr__(self, op_type: str) -> Callable[..., str]:
        def add(*operands: Any, **attributes: Any) -> str:
            name, inputs = f"v{len(self.graph.node)}", list(map(self._operand, operands))
            self.graph.node.append(helper.make_node(op_type, inputs, [name], **attributes))
            return name

        return add

    def _operand(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        name = f"c{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def input(self, shape: Sequence[int | str] = SHAPE) -> str:
        name = f"x{len(self.graph.input)}"
        self.graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        return name

    def output(self, name: str) -> str:
        self.graph.output.add(name=name)
        return name

    def rotation(self) -> Any:
        """Return a matrix that keeps numbers in range however often it is applied."""
        return np.linalg.qr(self.random.standard_normal((4, 4)))[0]

    def model(self) -> onnx.ModelProto:
        opsets = [helper.make_opsetid("", 21)]
        return helper.make_model(self.graph, opset_imports=opsets, ir_version=10)


Link = Callable[[Chain, str], str]
Maker = Callable[[int], onnx.ModelProto]


def repeated(link: Link, shape: Sequence[int | str] = SHAPE) -> Maker:
    def make(nodes: int) -> onnx.ModelProto:
        c = Chain()
        x = c.input(shape)
        while len(c.graph.node) < nodes:
            x = link(c, x)
        c.output(x)
        return c.model()

    return make


def backwards(make: Maker) -> Maker:
    def make_reversed(nodes: int) -> onnx.ModelProto:
        model = make(nodes)
        model.graph.node.reverse()
        return model

    return make_reversed


def _rolled(c: Chain, x: str) -> str:
    return c.Concat(c.Slice(x, [1], [4], [3]), c.Slice(x, [0], [1], [3]), axis=3)


def _reshaped_by_arithmetic(c: Chain, x: str) -> str:
    batch = c.Unsqueeze(c.Gather(c.Shape(x), 0), [0])
    return c.Neg(c.Reshape(c.Reshape(x, c.Concat(batch, [-1], axis=0)), c.Shape(x)))


def _branch(c: Chain, x: str) -> str:
    def side(op_type: str) -> onnx.GraphProto:
        node = helper.make_node(op_type, [x], [f"{x}_{op_type}"])
        return onnx.GraphProto(name=op_type, node=[node], output=[{"name": node.output[0]}])

    is_positive = c.Greater(c.ReduceSum(x, keepdims=0), 0.0)
    return c.If(is_positive, then_branch=side("Neg"), else_branch=side("Abs"))


def _folding(nodes: int) -> onnx.ModelProto:
    c = Chain()
    weight = c.Neg(c.random.standard_normal(SHAPE))
    while len(c.graph.node) < nodes:
        weight = c.Neg(c.Add(weight, 0.25))
    c.output(c.Add(c.input(), weight))
    return c.model()


def _counting(nodes: int) -> onnx.ModelProto:
    c = Chain()
    x = c.input(("n", *SHAPE[1:]))
    shape = c.Shape(x)
    while len(c.graph.node) < nodes:
        shape = c.Sub(c.Add(shape, 3), 3)
    c.output(c.Neg(c.Reshape(x, shape)))
    return c.model()


def _fan(join: Callable[[Chain, list[str]], str]) -> Maker:
    def make(nodes: int) -> onnx.ModelProto:
        c = Chain()
        x = c.input()
        c.output(join(c, [c.Mul(x, c.random.standard_normal(4)) for _ in range(nodes)]))
        return c.model()

    return make


LINKS: dict[str, Link] = {
    "unary": lambda c, x: c.Neg(c.Abs(c.Tanh(c.Neg(c.Relu(c.Add(x, 1.0)))))),
    "constants": lambda c, x: c.Mul(c.Add(x, c.random.standard_normal(4)), -1.0),
    "doubling": lambda c, x: c.Mul(c.Add(x, x), 0.5),
    "diamonds": lambda c, x: c.Sub(c.Relu(x), c.Relu(c.Neg(x))),
    "identities": lambda c, x: c.Identity(x),
    "casts": lambda c, x: c.Cast(c.Cast(x, to=TensorProto.DOUBLE), to=TensorProto.FLOAT),
    "shuffles": lambda c, x: c.Reshape(c.Transpose(x, perm=[0, 3, 1, 2]), SHAPE),
    "reversals": lambda c, x: c.Slice(x, [-1], [-9], [3], [-1]),
    "rolls": _rolled,
    "pads": lambda c, x: c.Slice(c.Pad(x, [1, 0], "", [3], mode="wrap"), [0], [4], [3]),
    "gathers": lambda c, x: c.Gather(x, [1, 2, 3, 0], axis=3),
    "matmuls": lambda c, x: c.Add(c.MatMul(x, c.rotation()), c.random.standard_normal(4)),
    "convolutions": lambda c, x: c.Neg(c.Conv(x, c.rotation().reshape(4, 4, 1, 1))),
    "softmaxes": lambda c, x: c.Softmax(x),
    "reductions": lambda c, x: c.Sub(c.ReduceMean(x, [-1]), x),
    "branches": _branch,
    "inputs": lambda c, x: c.Add(x, c.input()),
    "outputs": lambda c, x: c.output(c.Neg(x)),
}
CHAINS: dict[str, Maker] = {
    **{name: repeated(link) for name, link in LINKS.items()},
    "reversed order": backwards(repeated(LINKS["diamonds"])),
    "dynamic matmuls": repeated(LINKS["matmuls"], ("n", 4, "m", 4)),
    "dynamic reshapes": repeated(_reshaped_by_arithmetic, ("n", *SHAPE[1:])),
    "shape arithmetic": _counting,
    "folding": _folding,
    "wide sum": _fan(lambda c, parts: c.Sum(*parts)),
    "wide concatenation": _fan(lambda c, parts: c.Concat(*parts, axis=0)),
}
