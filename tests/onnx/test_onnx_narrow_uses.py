"""Narrow matmuls with views before them, and transposes and concatenations after."""

import numpy as np
import pytest
from onnx import TensorProto


def halves(m, *shape):
    return m.Cast((m.normal(*shape) / 8).astype(np.float16), to=TensorProto.FLOAT)


def levels(m, k, n):
    scales = abs(m.normal(n)) / 500
    return m.DequantizeLinear(m.rng.integers(-128, 128, (k, n), np.int8), scales, axis=1)


@pytest.mark.slow
def test_views_before_and_after(sketch):
    m = sketch()
    x = m.input(m.normal(2, 5, 70), [2, "rows", 70])
    turned = m.Transpose(m.random(70, 7))
    sliced = m.Slice(m.random(4, 150), [1], [141], [1], [2])
    m.Transpose(m.MatMul(turned, levels(m, 70, 61)))
    m.MatMul(sliced, halves(m, 70, 67))
    m.MatMul(m.Expand(m.random(3, 1), [3, 70]), levels(m, 70, 61))
    m.Concat(m.MatMul(x, halves(m, 70, 67)), x, m.MatMul(x, levels(m, 70, 61)), axis=2)
    m.MatMul(m.random(20001), levels(m, 20001, 3))
    m.check({x: m.normal(2, 1, 70)}, {x: m.normal(2, 0, 70)}, rtol=1e-4, atol=1e-3)
