import numpy as np
import pytest
from onnx import TensorProto

import nnkiln

SPECIAL = np.float32([np.nan, np.inf, -np.inf, 0, -0.5, 0.5, 1.5, 2.5, -3])


def test_unary_operators(sketch):
    m = sketch()
    x = m.input(np.concatenate([m.normal(28) * 3, SPECIAL]))
    for op in "Abs", "Neg", "Ceil", "Floor", "Round", "Exp", "Log", "Sqrt", "Reciprocal", "Erf":
        getattr(m, op)(x)
    for op in "Sin", "Cos", "Tanh", "Sigmoid", "Relu", "Sign", "IsNaN", "IsInf", "Identity":
        getattr(m, op)(x)
    m.IsInf(x, detect_negative=0)
    m.Clip(x, -1.0, 2.0), m.Clip(x, 0.0), m.Clip(x, None, m.input(np.float32(1)))
    m.Clip(x, 2.0, 1.0)
    m.check()


def test_activations(sketch):
    m = sketch()
    x = m.input(np.concatenate([m.normal(3, 9) * 3, m.normal(1, 9) * 40]))
    for op in "LeakyRelu", "Elu", "Selu", "Celu", "HardSigmoid", "ThresholdedRelu":
        getattr(m, op)(x), getattr(m, op)(x, alpha=0.7)
    for op in "HardSwish", "Softplus", "Softsign", "Mish", "Gelu":
        getattr(m, op)(x)
    m.Gelu(x, approximate="tanh"), m.PRelu(x, m.normal(4, 1)), m.Shrink(x, bias=1.0, lambd=2.0)
    m.Dropout(x, 0.5, False, outputs=2)
    m.check()


def test_softplus_keeps_the_digits_of_its_tail(sketch):
    m = sketch()
    m.Softplus(m.input(np.linspace(-60, 5, 200, dtype=np.float32)))
    m.check(atol=0)


def test_binary_and_variadic_operators_broadcast(sketch):
    m = sketch()
    a, b, c = m.random(2, 1, 5), m.random(3, 1), m.random()
    for op in "Add", "Sub", "Mul", "Div", "Equal", "LessOrEqual", "GreaterOrEqual":
        getattr(m, op)(a, b)
    for op in "Max", "Min", "Sum", "Mean":
        getattr(m, op)(a, b, c), getattr(m, op)(a)
    p, q = m.Less(a, b), m.Greater(a, c)
    m.And(p, q), m.Or(p, q), m.Xor(p, q), m.Equal(p, q), m.Not(p)
    m.Where(p, a, c), m.Mod(a, b, fmod=1)
    m.check()


def test_integer_division_and_remainder_signs(sketch):
    m = sketch()
    top, bottom = np.arange(-23, 25, 3, np.int32), np.tile(np.int32([5, -5, 6, -6]), 4)
    a, b = m.input(top), m.input(bottom)
    for op, attributes in ("Div", {}), ("Mod", {}), ("Mod", {"fmod": 1}):
        apply = getattr(m, op)
        apply(a, b, **attributes), apply(a, np.int32(4), **attributes)
        m.Add(apply(top, bottom, **attributes), b)
    m.check()


def test_powers_of_negative_bases_and_mixed_dtypes(sketch):
    m = sketch()
    x, whole = m.input(-np.abs(m.normal(3, 6)) - 0.5), np.int64([-3, -2, 0, 1, 3, 4])
    n = m.input(np.int32([1, 2, 3, -4, 5, 6]))
    m.Pow(x, 5.0), m.Pow(x, 2), m.Pow(x, m.input(np.float32(whole))), m.Pow(x, m.input(whole))
    m.Pow(n, m.input(np.abs(whole))), m.Pow(m.Abs(n), 1.5)
    m.check()


def test_casts(sketch):
    m = sketch()
    x = m.input(np.float32([-2.7, -0.5, 0, 0.5, 1, 100.9]))
    for to in TensorProto.BOOL, TensorProto.INT8, TensorProto.INT64, TensorProto.DOUBLE:
        m.Cast(x, to=to), m.CastLike(m.Cast(x, to=to), x)
    m.Cast(x, to=TensorProto.FLOAT16)
    m.check(rtol=0, atol=0)


@pytest.mark.parametrize("opset", [7, 10])
def test_old_opsets_give_attributes_for_operands(sketch, opset):
    m = sketch(opset)
    x = m.random(3, 5)
    m.Clip(x, min=-0.5), m.Clip(x, min=-0.5, max=0.25), m.Dropout(x, ratio=0.3)
    m.check()


def test_trigonometric_and_bitwise_operators(sketch):
    m = sketch(22)
    x = m.input(np.concatenate([m.normal(28), SPECIAL]))
    for op in "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh":
        getattr(m, op)(x)
    for dtype in np.uint8, np.uint64:
        a, b = (m.input(m.rng.integers(0, np.iinfo(dtype).max, 19, dtype)) for _ in range(2))
        m.BitwiseXor(m.BitwiseAnd(a, b), m.BitwiseOr(m.BitwiseNot(a), dtype(5)))
        for direction in "LEFT", "RIGHT":
            m.BitShift(a, m.input(np.arange(19, dtype=dtype) % 8), direction=direction)
    m.check()


def test_expm1_and_log1p_keep_their_digits_everywhere(sketch, tmp_path):
    m = sketch(29)
    sizes = np.geomspace(1e-44, 88, 4000)
    x = np.concatenate([sizes, -sizes, [3e38, -1, -0.0], SPECIAL]).astype(np.float32)
    name = m.input(x)
    m.Expm1(name), m.Log1p(name)
    with nnkiln.load(nnkiln.compile(m.model(), tmp_path / "model.so")) as net:
        for found, oracle in zip(net.run([x]), (np.expm1, np.log1p), strict=True):
            with np.errstate(all="ignore"):
                np.testing.assert_allclose(found, oracle(x.astype(np.float64)), 1.5e-6)
