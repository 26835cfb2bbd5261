"""bfloat16, held to ml_dtypes. ONNX Runtime has few kernels for it."""

import subprocess
import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16
from onnx import TensorProto

import nnkiln

EVERY = np.arange(1 << 16, dtype=np.uint16).view(bfloat16)


def assert_same(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(found.astype(np.float64), expected.astype(np.float64))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_each_step_rounds_to_the_nearest_even(sketch, tmp_path):
    m = sketch(24)
    a, b = EVERY, m.rng.permutation(EVERY)
    tails = np.uint32([[0], [1], [0x7FFF], [0x8000], [0x8001], [0xFFFF]])
    singles = (np.arange(1 << 16, dtype=np.uint32) << 16 | tails).view(np.float32)
    small = m.rng.integers(-4, 5, (7, 9)).astype(bfloat16)
    x, y, z, third = m.input(a), m.input(b), m.input(small), np.array(1 / 3, bfloat16)
    cases = {
        m.Cast(m.input(singles), to=TensorProto.BFLOAT16): singles.astype(bfloat16),
        m.Cast(x, to=TensorProto.FLOAT16): a.astype(np.float32).astype(np.float16),
        m.Cast(x, to=TensorProto.BOOL): a != 0,
        m.Cast(z, to=TensorProto.INT8): small.astype(np.int8),
        m.Sub(m.Mul(m.Add(x, y), third), y): (a + b) * third - b,
        m.Div(x, y): a / b,
        m.Sqrt(x): np.sqrt(a),
        m.Max(x, y): np.maximum(a, b),
        m.Less(x, y): a < b,
        m.Equal(x, m.Neg(x)): a == -a,
        m.IsNaN(x): np.isnan(a),
        m.Clip(x, third): np.clip(a, third, EVERY[0x7F7F]).astype(bfloat16),
        m.Pad(z, [1, 0, 0, 2], third): np.pad(small, [(1, 0), (0, 2)], constant_values=third),
        m.MatMul(z, small.T): (small.astype(int) @ small.astype(int).T).astype(bfloat16),
        m.ReduceMin(z, [1]): small.min(1, keepdims=True),
        m.CumSum(z, 1): small.cumsum(1),
        m.ArgMax(z, keepdims=0): small.argmax(0),
        m.TopK(z, [9], outputs=2)[0]: -np.sort(-small.astype(int)).astype(bfloat16),
        m.MaxPool(m.Reshape(z, [1, 7, 9]), kernel_shape=[9]): small.max(1).reshape(1, 7, 1),
        m.Add(small, small): small + small,
    }
    with nnkiln.load(nnkiln.compile(m.model(list(cases)), tmp_path / "model.so")) as net:
        for found, expected in zip(net.run(m.feeds), cases.values(), strict=True):
            assert_same(found, expected)


def test_without_ml_dtypes_the_loader_takes_and_gives_the_bits(sketch, tmp_path):
    m = sketch(22)
    m.Add(m.input(EVERY[:2]), np.array(1, bfloat16))
    path = nnkiln.compile(m.model(), tmp_path / "model.so")
    np.savez(tmp_path / "in.npz", input0=np.array([1, -3], bfloat16))
    with nnkiln.load(path) as net, np.load(tmp_path / "in.npz") as stored:
        assert_same(net.run(dict(stored))[0], np.array([2, -2], bfloat16))
    program = """
import sys, numpy, nnkiln
sys.modules["ml_dtypes"] = None
print(repr(nnkiln.load(sys.argv[1]).run([numpy.uint16([0x3F80, 0xC040])])[0]))
"""
    command = [sys.executable, "-c", program, path]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.stdout.strip() == repr(np.uint16([0x4000, 0xC000])), done.stderr
