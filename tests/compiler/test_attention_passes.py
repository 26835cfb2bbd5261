"""What the passes make of an attention layer: one projection, and scales in one place."""

import numpy as np
import pytest

from core_cases import Cases, np_softmax
from nnkiln.compiler.ops import elementwise as e
from nnkiln.compiler.ops.linear import matmul
from nnkiln.compiler.ops.movement import reshape, transpose
from nnkiln.compiler.ops.reduction import softmax
from nnkiln.compiler.passes.pipeline import simplify
from nnkiln.ir.graph import Graph, Tensor, constant
from nnkiln.ir.operator import number
from nnkiln.runtime.description import read_description

pytestmark = pytest.mark.usefixtures("graph_builder")


def heads(x, order=(0, 2, 1, 3)):
    return transpose(reshape(x, shape=(*x.shape[:2], 2, x.shape[2] // 2)), order=order)


def np_attention(q, k, v, scale):
    q, k, v = (x.reshape(*x.shape[:2], 2, -1).swapaxes(1, 2) for x in (q, k, v))
    return np_softmax(q @ k.swapaxes(2, 3) * scale) @ v


@pytest.mark.parametrize(
    ("sources", "biased", "variant", "matmuls"),
    [
        ("xxx", (1, 0, 1), "scaled", 1),
        ("xyy", (0, 0, 0), "", 2),
        ("xxx", (1, 1, 1), "the key is the value", 1),
        ("xxx", (0, 1, 1), "the value is an output", 2),
    ],
)
def test_projections(tmp_path, sources, biased, variant, matmuls):
    c = Cases(tmp_path / "m.so")
    with c.case("layer", "attention"):
        x, y = c.input(2, 3, 5), c.input(2, 4, 5)
        weights = [c.constant(5, n) for n in (6, 6, 10)]
        biases = [constant(c.random(w.shape[1:]) * b) for w, b in zip(weights, biased, strict=True)]
        rows = zip(sources, weights, biases, strict=True)
        parts = [(matmul(x if source == "x" else y, w), b) for source, w, b in rows]
        q, k, v = (e.add(b, part) if b.data.any() else part for part, b in parts)
        v = k if variant == "the key is the value" else v
        query, key, scale = heads(q), heads(k, (0, 2, 3, 1)), 1
        if variant == "scaled":
            query = e.multiply(number(-0.6, "float32"), query)
            key, scale = e.quotient(key, number(3, "float32")), -0.2
        result = matmul(softmax(matmul(query, key), axis=3), heads(v))

        def projected(x, y, *constants):
            rows = zip(sources, constants[:3], constants[3:], strict=True)
            q, k, v = ((x if source == "x" else y) @ w + b for source, w, b in rows)
            return q, k, k if variant == "the key is the value" else v

        operands = x, y, *weights, *biases
        c.expect(result, lambda *xs: np_attention(*projected(*xs), scale), *operands)
        if variant == "the value is an output":
            c.expect(v, lambda *xs: projected(*xs)[2], *operands)
    c.check()
    kernels = [step.schedule.split()[0] for step in read_description(c.path).steps]
    assert kernels == ["matmul"] * matmuls + ["attention"]


@pytest.mark.parametrize("is_matmul", [False, True])
def test_a_transpose_does_not_sink_into_a_matmul(is_matmul):
    x = Tensor("float32", (4, 6))
    y = e.relu(transpose(x, order=(1, 0)))
    y = matmul(y, constant(np.ones((4, 3), "f"))) if is_matmul else e.tanh(y)
    operators = [node.operator for node in simplify(Graph({"x": x}, {"y": y})).nodes]
    assert operators.index(transpose) == (0 if is_matmul else 2)
