"""Arithmetic that a simplification must not change: rounding on purpose, and wrapping."""

import numpy as np
from onnx import TensorProto

UP = 1.5 * 2**23  # adding it rounds to a whole number


def test_adding_a_large_number_still_rounds(sketch):
    m = sketch()
    x, image = m.input(np.float32([[0.4, 2.3]])), m.input(np.float32([[[0.4, 2.3]]]))
    eye = np.eye(2, dtype=np.float32)
    biased = m.Add(m.MatMul(x, eye), 0.25)
    scaled = m.Mul(m.Gemm(x, eye, np.float32([0.25, 0.125])), 4.0)
    convolved = m.Conv(image, np.float32([[[1]]]), np.float32([0.25]))
    for y in biased, scaled, convolved:
        m.Add(m.Add(y, UP), -UP)
    whole = m.Add(m.Add(x, UP), -UP)
    m.Mul(m.Mul(x, m.Add(m.Erf(m.Mul(whole, 0.5**0.5)), 1.0)), 0.5)
    m.Mul(m.MatMul(m.Mul(x, 1e-30), eye * np.float32(1e35)), 1e6)
    m.check()


def test_int32_arithmetic_on_extents_wraps(sketch):
    m = sketch()
    shape = m.Shape(m.input(np.zeros(70000, np.float32), ["n"]))
    n = m.Cast(shape, to=TensorProto.INT32)
    square = m.Mul(n, n)
    m.Cast(square, to=TensorProto.INT64)
    m.Cast(m.Cast(m.Mul(shape, shape), to=TensorProto.INT32), to=TensorProto.INT64)
    m.Div(square, np.int32(7))
    m.Max(m.Mul(n, np.int32(40000)), np.int32(5))
    m.Less(m.Add(n, np.int32(2**31 - 9)), np.int32(0))
    m.check({"input0": np.zeros(3, np.float32)})


def test_a_shape_that_would_wrap_is_refused(sketch):
    m = sketch()
    n = m.Cast(m.Shape(m.input(np.zeros(5, np.float32), ["n"])), to=TensorProto.INT32)
    m.ConstantOfShape(m.Cast(m.Mod(m.Mul(n, n), np.int32(7), fmod=1), to=TensorProto.INT64))
    m.check()
    m.check_fails({"input0": np.zeros(70000, np.float32)}, "int32, which cannot hold 4900000000")
