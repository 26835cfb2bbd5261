"""Quantised graphs. Where scales are powers of two, ONNX Runtime's float sums are exact too."""

import numpy as np
import pytest

import nnkiln

f32, u8, i8 = np.float32, np.uint8, np.int8


def integers(m, dtype, *shape, limit=128):
    middle = 128 * (dtype is u8)
    return m.rng.integers(middle - limit, middle + limit, shape).astype(dtype)


def scales(m, count):
    return f32(2.0 ** -m.rng.integers(6, 9, count))


def rounded(m, x, scale, zero):
    return m.DequantizeLinear(m.QuantizeLinear(x, scale, zero), scale, zero)


def is_integer(m, node):
    return any("int" in kernel for kernel in m.kernels(node))


def test_quantize_and_dequantize(sketch):
    m = sketch()
    x = m.input(f32([[0.5, 1.5, 2.5, -0.5, -1.5], [127.5, 255.5, -128.5, 1e9, -1e9]]))
    m.QuantizeLinear(x, 1.0)
    m.QuantizeLinear(x, 0.3, output_dtype=5)
    m.QuantizeLinear(x, f32([1, 0.7]), i8([-3, 100]), axis=0)
    q = m.input(integers(m, i8, 2, 3, 4))
    m.DequantizeLinear(m.input(np.int32([-(2**31), 77])), 0.1)
    by_axis = m.DequantizeLinear(q, f32([0.1, 2, 3]), i8([1, -128, 127]))
    m.Reshape(m.Transpose(by_axis, perm=[1, 0, 2]), [3, 8])
    m.Reshape(by_axis, [2, 12])
    for scale in 0.3, -0.3:
        m.MaxPool(m.DequantizeLinear(q, scale, i8(5)), kernel_shape=[2], pads=[1, 1])
    for scale, zero in (0.3, i8(5)), (0.3, i8(6)), (0.7, i8(5)), (0.3, u8(5)):
        m.QuantizeLinear(m.DequantizeLinear(q, 0.3, i8(5)), scale, zero)
    m.check(rtol=0, atol=0)


def test_a_network_in_qdq_form(sketch):
    m = sketch()
    x = rounded(m, m.input(m.normal(2, 3, 6, 5), ["n", 3, 6, 5]), 2.0**-5, i8(-9))
    each = scales(m, 8)
    weight = m.DequantizeLinear(integers(m, i8, 8, 3, 3, 3), each, np.zeros(8, i8), axis=0)
    bias = m.DequantizeLinear(np.arange(8, dtype=np.int32) * 99, each / 32, axis=0)
    first = m.Conv(x, weight, bias, pads=[1, 1, 1, 1])
    x = rounded(m, m.MaxPool(rounded(m, first, 0.125, u8(40)), kernel_shape=[2, 2]), 0.125, u8(40))
    weight = m.DequantizeLinear(integers(m, u8, 4, 8, 3), scales(m, 4), u8([0, 9, 99, 255]), axis=0)
    second = m.Conv(m.Reshape(x, [0, 8, 20]), weight, pads=[1, 0], strides=[4])
    x = m.Flatten(rounded(m, second, 2.0, u8(128)))
    weight = m.DequantizeLinear(integers(m, i8, 20, 20), scales(m, 20), axis=0)
    third = m.Gemm(x, weight, transB=1)
    # These scales run along the sum, so they cannot be taken out of it.
    fourth = m.MatMul(x, weight)
    m.check({"input0": m.normal(1, 3, 6, 5)}, rtol=0, atol=0)
    assert [is_integer(m, node) for node in (first, second, third, fourth)] == [1, 1, 1, 0]


def test_dynamic_quantisation(sketch):
    m = sketch()
    x = m.input(m.normal(2, 5, 19), [2, "n", 19])
    q, scale, zero = m.DynamicQuantizeLinear(x, outputs=3)
    sums = m.MatMulInteger(q, integers(m, u8, 19, 9), zero, integers(m, u8, 9))
    y = m.Mul(m.Cast(sums, to=1), m.Mul(scale, scales(m, 9)))
    feeds = [abs(m.normal(2, 1, 19)), -abs(m.normal(2, 3, 19)), np.zeros((2, 2, 19), f32)]
    m.check(*({x: feed} for feed in feeds), outputs=[q, scale, zero, sums, y], rtol=0, atol=0)
    assert is_integer(m, sums)


def test_operators_on_integers(sketch):
    """The weights are small, as ONNX Runtime's products of uint8 and int8 can saturate."""
    m = sketch()
    x, w = m.input(integers(m, u8, 1, 4, 5, 6)), integers(m, i8, 6, 2, 2, 3, limit=64)
    window = {"group": 2, "pads": [1, 0, 0, 2], "strides": [2, 1]}
    bias, matrix = np.arange(6, dtype=np.int32) * 999, integers(m, i8, 6, 7, limit=64)
    nodes = [
        m.ConvInteger(x, w, u8(200), i8(3), **window),
        m.QLinearConv(x, 0.1, u8(99), w, scales(m, 6), i8(0), 0.13, u8(120), bias, **window),
        m.QLinearMatMul(x, 0.1, u8(99), matrix, scales(m, 7), np.zeros(7, i8), 0.13, u8(120)),
    ]
    m.MatMulInteger(x, matrix[:, 0])
    m.check()
    assert all(is_integer(m, node) for node in nodes)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (lambda m, x: m.DequantizeLinear(x, f32([1, 2])), "the scale"),
        (lambda m, x: m.DequantizeLinear(x, np.ones((2, 1), f32), block_size=2), "the scale"),
        (lambda m, x: m.MatMulInteger(x, np.ones((3, 4), u8), np.ones((5, 2, 1), u8)), "a_zero"),
    ],
)
def test_refusals(sketch, tmp_path, node, message):
    m = sketch()
    node(m, m.input(np.ones((2, 3), u8)))
    with pytest.raises(nnkiln.Error, match=message):
        nnkiln.compile(m.model(), tmp_path / "m.so")


def test_blocks_with_a_ragged_last_one(sketch):
    m = sketch()
    scales, zeros = abs(m.normal(3, 3, 2)) / 20, m.rng.integers(0, 9, (3, 3, 2)).astype(i8)
    m.QuantizeLinear(m.random(3, 7, 2), m.input(scales), zeros, block_size=3)
    weight = m.rng.integers(-9, 9, (40, 8)).astype(i8)
    m.MatMul(m.random(2, 40), m.DequantizeLinear(weight, m.normal(3, 8), axis=0, block_size=16))
    m.check(atol=1e-4)


PACKED = "q1_0 q2_0 q4_0 q4_1 q5_0 q5_1 q8_0 q8_1 q2_k q3_k q4_k q5_k q6_k q8_k"
PACKED += " iq4_nl iq4_xs tq1_0 tq2_0 mxfp4 nvfp4"


def test_packed_formats(sketch):
    from onnx.reference.ops.op_dequantize_packed import GGUF_BLOCK_SIZES, GGUF_FORMATS

    m = sketch(29)
    for name in PACKED.split():
        elements, size = GGUF_BLOCK_SIZES[GGUF_FORMATS[f"gguf:{name}"]]
        data = m.rng.integers(0, 256, 8 * size).astype(u8)
        x = data if name == "q4_0" else m.input(data)
        m.DequantizePacked(x, format=f"gguf:{name}", shape=[4, 2 * elements])
    with np.errstate(all="ignore"):
        m.check(reference=True, rtol=0, atol=0)


def test_qlinear_operators_do_not_overflow_their_accumulators(sketch):
    m, k = sketch(), 40_000
    full = np.full((1, k, 1, 1), 255, u8)
    one, out = (f32(1), u8(0)), (f32(2**24), u8(0))
    m.QLinearConv(m.input(full), *one, full, *one, *out)
    m.QLinearMatMul(m.input(full.reshape(1, k)), *one, full.reshape(k, 1), *one, *out)
    m.QLinearConv(m.input(full[:, :1]), *one, full[:, :1], *one, *out, np.int32([2**31 - 1]))
    with nnkiln.load(nnkiln.compile(m.model(), m.folder / "model.so")) as net:
        found = [y.item() for y in net.run(m.feeds)]
    totals = [k * 255**2, k * 255**2, 255**2 + 2**31 - 1]
    assert found == [round(total / 2**24) for total in totals]


def test_a_dynamic_k_that_could_overflow_fails_the_run(sketch):
    m, one = sketch(), (f32(1), u8(0))
    a, b = m.input(np.ones((1, 3), u8), [1, "k"]), m.input(np.ones((3, 1), u8), ["k", 1])
    m.QLinearMatMul(a, *one, b, *one, *one)
    m.check()
    m.check_fails({a: np.ones((1, 40_000), u8), b: np.ones((40_000, 1), u8)}, "could overflow")


def test_qlinear_matmul_of_vectors(sketch):
    m = sketch()
    levels = np.arange(64).reshape(4, 16)
    vector, matrix = m.input(levels[1].astype(u8)), m.input(levels.astype(u8))
    weights = (levels.T % 7 - 3).astype(i8)
    for a, b in (vector, weights), (matrix, weights[:, 0]), (vector, weights[:, 0]):
        m.QLinearMatMul(a, 0.1, u8(3), b, 0.2, i8(0), 0.13, u8(120))
    m.check()
