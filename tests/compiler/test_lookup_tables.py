"""Quantised activations become tables, and a concatenation's parts are rounded alone."""

import numpy as np
import pytest

from core_cases import HOST, Cases
from nnkiln.compiler.ops import elementwise as e
from nnkiln.compiler.ops.movement import concat, take
from nnkiln.compiler.ops.quantized import dequantize, quantize
from nnkiln.compiler.passes.pipeline import simplify
from nnkiln.ir.graph import Graph, Tensor, constant

pytestmark = pytest.mark.usefixtures("graph_builder")


def grid(scale, zero, dtype):
    return constant(np.float32(scale)), constant(np.array(zero, dtype))


def gated(x):
    """`x * relu(x)`, with a rounding after each operator."""
    wide, middle = dequantize(x, *grid(0.125, 3, x.dtype)), grid(0.375, 7, x.dtype)
    gate = dequantize(quantize(e.relu(wide), *middle), *middle)
    return quantize(e.multiply(wide, gate), *grid(1.5, 9, "int8"))


def rounded(values, scale, zero, dtype):
    limits = np.iinfo(dtype)
    return (np.rint(values / np.float32(scale)) + zero).clip(limits.min, limits.max).astype(dtype)


def np_gated(x):
    wide = (x.astype("f") - 3) * np.float32(0.125)
    gate = (rounded(np.maximum(wide, 0), 0.375, 7, x.dtype).astype("f") - 7) * np.float32(0.375)
    return rounded(wide * gate, 1.5, 9, "int8")


def operators(x, y):
    return [node.operator for node in simplify(Graph({"x": x}, {"y": y})).nodes]


def test_only_a_large_activation_becomes_a_lookup():
    large, small = Tensor("uint8", (99, 67)), Tensor("uint8", (9,))
    assert operators(large, gated(large)) == [take]
    assert take not in operators(small, gated(small))


def test_parts_are_rounded_before_they_are_joined():
    x = Tensor("float32", (9, 24))
    y = quantize(concat(x, e.relu(x), axis=1), *grid(0.5, 1, "int8"))
    assert operators(x, y)[-1] is concat


def test_the_answers_are_exact(tmp_path):
    cases = Cases(tmp_path / "m.so", HOST)
    for dtype in "uint8", "int8":
        with cases.case(dtype):
            x = cases.input("n", 67, dtype=dtype)
            cases.expect(gated(x), np_gated, x)
    with cases.case("concatenation"):
        a, b = cases.input("n", 24), cases.input("n", 5)
        y = quantize(concat(a, b, axis=1), *grid(1 / 64, 1, "int8"))
        cases.expect(
            y, lambda *parts: rounded(np.hstack(parts).astype("f"), 1 / 64, 1, "int8"), a, b
        )
    cases.check({"n": 1}, {"n": 99})
