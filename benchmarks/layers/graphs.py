"""A few nodes as an ONNX model, with seeded inputs and weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from nnkiln.runtime.feeds import Feed

Dims: TypeAlias = Sequence[int | str]


class Net:
    """A value is known by its name. An operand that is not a name becomes a constant."""

    def __init__(self) -> None:
        self.feed: Feed = {}
        self.random = np.random.default_rng(19)
        self._graph = onnx.GraphProto(name="layer")

    def array(self, *shape: int, dtype: str = "float32") -> NDArray[Any]:
        if dtype == "bool":
            return self.random.random(shape) < 0.3
        if "int" in dtype:
            return self.random.integers(1, 120, shape).astype(dtype)
        return self.random.uniform(-1, 1, shape).astype(dtype)

    def given(self, array: NDArray[Any], dims: Dims | None = None) -> str:
        name = f"input{len(self.feed)}"
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        self._graph.input.append(helper.make_tensor_value_info(name, kind, dims or array.shape))
        self.feed[name] = array
        return name

    def input(self, *shape: int, dtype: str = "float32", dims: Dims | None = None) -> str:
        return self.given(self.array(*shape, dtype=dtype), dims)

    def indices(self, limit: int, *shape: int) -> str:
        return self.given(self.random.integers(0, limit, shape))

    def weights(self, *shape: int) -> NDArray[Any]:
        return np.asarray(self.array(*shape) / math.sqrt(math.prod(shape[1:])), np.float32)

    def outputs(self, count: int, operator: str, *operands: Any, **attributes: Any) -> list[str]:
        inputs = [x if isinstance(x, str) else self._constant(x) for x in operands]
        names = [f"value{len(self._graph.node)}_{i}" for i in range(count)]
        self._graph.node.append(helper.make_node(operator, inputs, names, **attributes))
        return names

    def __call__(self, operator: str, *operands: Any, **attributes: Any) -> str:
        return self.outputs(1, operator, *operands, **attributes)[0]

    def _constant(self, value: Any) -> str:
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        name = f"constant{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def model(self, results: str | Sequence[str]) -> onnx.ModelProto:
        names = [results] if isinstance(results, str) else results
        self._graph.output.extend(map(helper.make_empty_tensor_value_info, names))
        opsets = [helper.make_opsetid("", 21)]
        return helper.make_model(self._graph, opset_imports=opsets, ir_version=10)


Layer: TypeAlias = Callable[[Net], str | Sequence[str]]


def label(*shape: int | str) -> str:
    return "x".join(map(str, shape))


def settings(attributes: dict[str, Any]) -> str:
    return "".join(f" {name}={value}".replace(", ", ",") for name, value in attributes.items())


def one_node(
    operator: str, *shapes: tuple[int, ...], dtype: str = "float32", **attributes: Any
) -> tuple[str, Layer]:
    """Return the name and the layer of an operator whose operands are all inputs."""
    name = f"{operator} {dtype} {' '.join(label(*x) for x in shapes)}{settings(attributes)}"
    return name.replace(" float32", ""), lambda net: net(
        operator, *(net.input(*shape, dtype=dtype) for shape in shapes), **attributes
    )
