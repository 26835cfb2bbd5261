"""ONNX Runtime's own operators, held to ONNX Runtime."""

import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper
from onnxruntime.capi import _pybind_state

import nnkiln
from nnkiln.compiler.frontends.onnx.schemas import DECLARED

MS = {"domain": "com.microsoft"}
i32, i8, u8, f32 = np.int32, np.int8, np.uint8, np.float32


def levels(m, dtype, *shape):
    """Narrow enough that ONNX Runtime's sums of pairs cannot saturate."""
    return (m.rng.integers(-60, 60, shape) + (128 if dtype is u8 else 0)).astype(dtype)


def run_both(m):
    """Return each output's name, our value and ONNX Runtime's."""
    model, options = m.model(), onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    expected = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, m.feeds)
    with nnkiln.load(nnkiln.compile(model, m.folder / "model.so")) as net:
        names = [output.name for output in model.graph.output]
        return list(zip(names, net.run(m.feeds), expected, strict=True))


def test_declared_schemas_are_those_of_onnx_runtime():
    theirs = {
        f"{schema.domain}.{schema.name}".lstrip("."): schema
        for schema in _pybind_state.get_all_operator_schema()
        if schema.since_version == 1
    }
    manual = (Path(__file__).parents[2] / "docs/onnx.md").read_text()
    section = manual.partition("## ONNX Runtime's operators")[2].partition("\n## ")[0]
    for name, schema in DECLARED.items():
        assert name.rpartition(".")[2] in re.findall(r"\w+", section)
        assert len(schema.inputs) == len(theirs[name].inputs), name
        assert schema.most_outputs == len(theirs[name].outputs), name
        for key, attribute in theirs[name].attributes.items():
            assert schema.attributes[key] == int(attribute.type), (name, key)
            assert (key in schema.required) == attribute.required, (name, key)


@pytest.mark.slow
def test_fused_activations_and_products(sketch):
    m = sketch(11)
    x, bias = m.random(2, 3, 8), m.normal(8)
    m.Gelu(x, **MS)
    m.BiasGelu(x, bias, **MS)
    m.FastGelu(x, bias, **MS)
    m.QuickGelu(x, **MS)
    m.QuickGelu(x, alpha=1.0, **MS)
    m.FusedMatMul(x, m.normal(5, 8), transB=1, alpha=0.3, **MS)
    m.FusedMatMul(m.random(3), x, transA=1, **MS)
    m.TransposeMatMul(x, x, transA=1, **MS)
    a, b = m.random(4, 2, 3, 5), m.random(4, 2, 3, 6)
    m.FusedMatMul(a, b, transA=1, transBatchA=1, transBatchB=1, **MS)
    rows, weight = m.random(3, 8), m.normal(8, 8)
    m.FusedGemm(rows, weight, bias, activation="Relu", transB=1, alpha=0.5, beta=2.0, **MS)
    m.FusedGemm(rows, weight, activation="Selu", activation_alpha=0.4, activation_gamma=2.0, **MS)
    image, filters = m.random(1, 4, 5, 5), m.normal(8, 2, 3, 3)
    window = {"group": 2, "pads": [1, 1, 1, 1], "strides": [2, 2], **MS}
    m.FusedConv(image, filters, bias, m.random(1, 8, 3, 3), activation="Relu", **window)
    m.FusedConv(image, filters, activation="Clip", activation_params=[-1.0, 2.0], **window)
    m.FusedConv(image, filters, activation="HardSigmoid", activation_params=[0.1, 0.4], **window)
    m.check()


def test_norms(sketch):
    m = sketch(11)
    x, skip = m.random(2, 3, 8), m.random(2, 3, 8)
    gamma, beta, bias = m.normal(3, 8)
    m.LayerNormalization(x, gamma, beta, outputs=3)
    m.SimplifiedLayerNormalization(x, m.normal(3, 8), axis=1, epsilon=0.1)
    m.SimplifiedLayerNormalization(x, gamma, outputs=2)
    m.SkipLayerNormalization(x, skip, gamma, beta, bias, epsilon=0.1, outputs=4, **MS)
    m.SkipLayerNormalization(x, m.random(3, 8), gamma, **MS)
    m.SkipSimplifiedLayerNormalization(x, skip, gamma, bias, outputs=4, **MS)
    ids, kinds = m.input(i32([[1, 4, 0], [2, 2, 3]])), m.input(i32([[0, 1, 1], [0, 0, 1]]))
    mask = m.input(i32([[1, 1, 1], [1, 0, 0]]))
    words, places, segments = m.normal(5, 8), m.normal(4, 8), m.normal(2, 8)
    m.EmbedLayerNormalization(
        ids, kinds, words, places, segments, gamma, beta, mask, outputs=3, **MS
    )
    order = m.input(i32([[3, 0, 1]]))
    m.EmbedLayerNormalization(
        ids, None, words, places, None, gamma, beta, None, order, outputs=2, **MS
    )
    tables = [levels(m, u8, *shape) for shape in ((5, 8), (4, 8), (2, 8), (8,), (8,))]
    parameters = [*f32([0.01, 0.02, 0.03, 0.04, 0.05]), *u8([120, 124, 128, 132, 136])]
    m.QEmbedLayerNormalization(ids, kinds, *tables, mask, *parameters, outputs=2, **MS)
    m.check()
    m.check_fails({ids: i32([[1, 5, 0], [2, 2, 3]])}, "out of range")


def test_attention(sketch):
    m = sketch()
    x = m.input(m.normal(2, 3, 6), ("batch", "length", 6))
    projection = m.normal(6, 24) / 2, m.normal(24)
    bounds = m.input(i32([3, 1]), ("bounds",))
    flags = m.input(i32([[1, 1, 0], [0, 1, 1]]), ("batch", "length"))
    heads = {"num_heads": 2, **MS}
    fused = [
        m.Attention(x, *projection, bounds, **heads),
        m.Attention(x, *projection, flags, unidirectional=1, scale=0.2, **heads),
        m.Attention(
            x, *projection, flags, mask_filter_value=-1.0, qkv_hidden_sizes=[6, 6, 12], **heads
        ),
    ]
    pairs = m.input(m.rng.integers(0, 2, (2, 3, 7), i32) | i32([1, 0, 0, 0, 0, 0, 0]))
    past, bias = m.random(2, 2, 2, 4, 4), m.random(1, 2, 3, 3)
    m.Attention(x, *projection, pairs, past, unidirectional=1, outputs=2, **heads)
    m.Attention(x, *projection, None, None, bias, **heads)
    stored, weight = m.input(levels(m, u8, 2, 3, 6)), levels(m, i8, 6, 24)
    scales = 0.02, m.rng.uniform(0.01, 0.02, 24).astype(f32)
    m.QAttention(
        stored, weight, projection[1], *scales, pairs, u8(125), None, past, outputs=2, **heads
    )
    m.check({bounds: i32([3, 2, 1, 0])}, {bounds: i32([2, 3, 0, 3, 6, 0, 3, 6])})
    m.check_fails({bounds: i32([3, 2, 1])}, "the mask has 3 numbers")
    for node in fused:
        assert any("attention" in kernel for kernel in m.kernels(node))


@pytest.mark.slow
def test_multi_head_attention(sketch):
    m = sketch()
    q = m.input(m.normal(2, 3, 8), (2, "queries", 8))
    k, v, bias = m.random(2, 5, 8), m.random(2, 5, 12), m.normal(28)
    heads = {"num_heads": 2, **MS}
    m.MultiHeadAttention(q, k, v, bias, m.input(i32([5, 2])), **heads)
    m.MultiHeadAttention(q, k, v, unidirectional=1, **heads)
    m.MultiHeadAttention(q, m.random(2, 2, 5, 4), m.random(2, 2, 5, 4), m.normal(24), **heads)
    past = [m.input(m.normal(2, 2, 4, 4), (2, 2, "past", 4)) for _ in "kv"]
    mask = m.input(i32([[1] * 7, [0, 0, 1, 1, 1, 1, 1]]), (2, "total"))
    added = m.input(m.normal(2, 1, 3, 7), (2, 1, "queries", "total"))
    m.MultiHeadAttention(q, q, q, None, mask, added, *past, unidirectional=1, outputs=3, **heads)
    *_, scores = m.MultiHeadAttention(q, k, k, None, i32([4, 2]), scale=0.3, outputs=4, **heads)
    m.graph.value_info.append(helper.make_tensor_value_info(scores, TensorProto.FLOAT, None))
    m.Identity(scores)
    step = {q: m.normal(2, 1, 8), mask: np.ones((2, 5), i32), added: m.normal(2, 1, 1, 5)}
    prompt = {name: m.normal(2, 2, 0, 4) for name in past}
    m.check(step, prompt | {mask: np.ones((2, 3), i32), added: m.normal(2, 1, 3, 3)})


def test_forms_that_onnx_runtime_has_only_on_gpus(sketch):
    """Each is held to ONNX Runtime's result for the same numbers in a form that it has."""
    plain, m = sketch(), sketch()
    packed, bias, heads = m.normal(2, 3, 2, 3, 4), m.normal(24), {"num_heads": 2, **MS}
    q, k, v = (packed[:, :, :, i].reshape(2, 3, 8) for i in range(3))
    weight, mask = m.normal(8, 24) / 2, np.tril(np.ones((2, 1, 5, 5), i32))
    plain.MultiHeadAttention(*map(plain.input, (q, k, v)), bias, **heads)
    plain.Attention(plain.input(q), weight, bias, mask[:, 0, :3, :3], **heads)
    oracle = onnxruntime.InferenceSession(plain.model().SerializeToString())
    unpacked, masked = oracle.run(None, plain.feeds)
    m.MultiHeadAttention(m.input(packed), None, None, bias, **heads)
    m.MultiHeadAttention(m.input(q), m.input(packed[:, :, :, 1:]), None, bias, **heads)
    m.Attention(m.input(q), weight, bias, mask, **heads)
    with nnkiln.load(nnkiln.compile(m.model(), m.folder / "model.so")) as net:
        np.testing.assert_allclose(net.run(m.feeds), [unpacked, unpacked, masked], 1e-5, 1e-5)


@pytest.mark.slow
def test_float16_layer_whose_squares_would_overflow(sketch):
    m = sketch(11)
    x = m.input(np.float16(m.normal(2, 3, 8) * 500))
    gamma, weight, bias = (np.float16(m.normal(*shape) / 2) for shape in ([8], [8, 24], [24]))
    normal = m.SkipLayerNormalization(x, x, gamma, gamma, **MS)
    mixed = m.Attention(normal, weight, bias, i32([3, 0]), num_heads=2, **MS)
    m.FastGelu(mixed, gamma, **MS)
    m.SkipSimplifiedLayerNormalization(x, x, gamma, **MS)
    m.check(rtol=4e-3, atol=4e-3)  # a few roundings to float16


def test_rotary_embedding(sketch):
    m = sketch()
    flat, split = m.input(m.normal(2, 3, 16), (2, "length", 16)), m.random(2, 2, 3, 8)
    at, offset = m.input([[0, 1, 2], [6, 4, 5]], (2, "length")), m.input([4])
    whole, part = m.normal(2, 7, 4), m.normal(2, 7, 2)
    m.RotaryEmbedding(flat, at, *whole, **MS)
    m.RotaryEmbedding(split, offset, *whole, interleaved=1, **MS)
    m.RotaryEmbedding(flat, offset, *part, num_heads=2, rotary_embedding_dim=4, interleaved=1, **MS)
    m.RotaryEmbedding(split, at, *part, num_heads=2, rotary_embedding_dim=4, **MS)
    m.check()
    m.check_fails({offset: np.array([5])}, "a position is out of range")


def test_integer_products(sketch):
    m = sketch()
    x, a, bias = m.random(2, 3, 8), m.input(levels(m, u8, 3, 8)), m.normal(5)
    b, scales = levels(m, i8, 8, 5), m.rng.uniform(0.01, 0.02, 5).astype(f32)
    products = [
        m.DynamicQuantizeMatMul(x, b, scales, np.zeros(5, i8), bias, **MS),
        m.DynamicQuantizeMatMul(x, levels(m, u8, 8, 5), 0.02, u8(120), **MS),
        m.MatMulIntegerToFloat(a, b, 0.03, scales, u8(130), None, bias, **MS),
        m.QGemm(a, 0.03, u8(130), b.T, scales, np.zeros(5, i8), i32(bias * 900), transB=1, **MS),
    ]
    m.QGemm(a, 0.03, u8(130), b[:3], 0.011, i8(2), None, 0.013, u8(99), transA=1, alpha=0.7, **MS)
    m.DequantizeLinear(
        m.QuantizeLinear(x, 0.001, np.uint16(30000), **MS), 0.002, np.uint16(7), **MS
    )
    m.DequantizeLinear(m.input(b), scales, i8([1, 2, 3, 4, 5]), axis=1, **MS)
    m.check()
    for node in products:
        assert any(kernel.startswith("matmul uint8") for kernel in m.kernels(node))


@pytest.mark.parametrize("dtype", [u8, pytest.param(i8, marks=pytest.mark.slow)])
def test_qlinear_operators(sketch, dtype):
    m = sketch()
    middle = 128 if dtype is u8 else 0
    x = m.input(levels(m, dtype, 2, 4, 5, 6)), 0.031, dtype(middle + 3)
    other = m.input(levels(m, dtype, 4, 1, 6)), 0.017, dtype(middle - 5)
    y, unit = (0.023, dtype(middle + 7)), (1 / 256, dtype(middle - 128))
    m.QLinearAdd(*x, *other, *y, **MS)
    m.QLinearMul(*x, *other, *y, **MS)
    m.QLinearLeakyRelu(*x, *y, alpha=0.2, **MS)
    m.QLinearSigmoid(*x, *unit, **MS)
    m.QLinearWhere(m.input(m.normal(5, 1) > 0), *x, *other, *y, **MS)
    m.QLinearConcat(*y, *x, x[0], *y, axis=-3, **MS)
    m.QLinearGlobalAveragePool(*x, *y, channels_last=int(dtype is u8), **MS)
    m.QLinearSoftmax(*x, *unit, axis=2, opset=13 if dtype is u8 else 11, **MS)
    window = {"kernel_shape": [3, 2], "pads": [1, 0, 1, 0], "strides": [2, 1], **MS}
    m.QLinearAveragePool(*x, *y, channels_last=int(dtype is i8), **window)
    m.NhwcMaxPool(x[0], **window)
    filters = levels(m, i8, 3, 6, 3, 2), 0.004, i8(0)
    m.QLinearConv(*x, *filters, *y, i32([90, -400, 7]), channels_last=1, **window)
    for name, ours, expected in run_both(m):
        assert (ours.dtype, ours.shape) == (expected.dtype, expected.shape), name
        # Floats round differently, so a value halfway between two levels may get either.
        apart = np.abs(ours.astype(int) - expected)
        assert apart.max() <= 1, name
        assert apart.mean() < 0.02, name


def test_dynamically_quantized_lstm(sketch):
    m = sketch()
    zeros, scales = np.zeros((2, 16), i8), m.rng.uniform(0.005, 0.01, (2, 16)).astype(f32)
    weights = levels(m, i8, 2, 6, 16), levels(m, i8, 2, 4, 16), m.normal(2, 32) / 4
    options = {"hidden_size": 4, "direction": "bidirectional", "outputs": 3, **MS}
    parameters = scales, zeros, scales[:, 0], zeros[:, 0]
    # From a state of zeros, one step has no hidden state to round.
    exact = m.DynamicQuantizeLSTM(m.random(1, 3, 6), *weights, *[None] * 4, *parameters, **options)
    states = None, m.normal(2, 3, 4) / 2, m.normal(2, 3, 4), m.normal(2, 12) / 4
    m.DynamicQuantizeLSTM(m.random(5, 3, 6), *weights, *states, *parameters, **options)
    for name, ours, expected in run_both(m):
        # Otherwise ONNX Runtime's state is up to half a level off, in a range of about 2.
        tolerance = 1e-5 if name in exact else 1 / 255
        np.testing.assert_allclose(ours, expected, 0, tolerance, err_msg=name, strict=True)


def ones(*shape, dtype=f32):
    return np.ones(shape, dtype)


X, W, STORED = ones(2, 3, 8), ones(8, 24), (ones(2, 3, dtype=u8), 0.1, u8(0))


@pytest.mark.parametrize(
    ("op_type", "operands", "attributes", "message"),
    [
        ("BiasGelu", [X], {}, "input 1 (B) is missing"),
        ("BiasGelu", [X, ones(3)], {}, "the bias is"),
        ("Gelu", [X, X], {}, "it takes at most 1"),
        ("Gelu", [ones(2, dtype=i32)], {}, "is int32; it must be one of"),
        ("QuickGelu", [X], {"alpha": 1}, "it must hold FLOAT"),
        ("QuickGelu", [X], {"beta": 1.0}, "it has the attribute beta; it takes alpha"),
        ("Attention", [X, W], {}, "the attribute num_heads is missing"),
        ("Attention", [X, W], {"num_heads": 0}, "num_heads is 0"),
        ("Attention", [X, W], {"num_heads": 3}, "must be a multiple of 3"),
        ("Attention", [X, W], {"num_heads": 2, "qkv_hidden_sizes": [8, 8, 4]}, "must add up"),
        ("Attention", [X, W], {"num_heads": 2, "do_rotary": 1}, "do_rotary is 1"),
        ("Attention", [X, W, None, ones(2, 4, dtype=i32)], {"num_heads": 2}, "the mask is"),
        ("MultiHeadAttention", [X], {"num_heads": 2}, "with no key, the query is"),
        ("MultiHeadAttention", [X, X, ones(2, 4, 8)], {"num_heads": 2}, "V, by head, is"),
        ("SkipLayerNormalization", [X, ones(2, 4, 8), ones(8)], {}, "it must broadcast to"),
        ("RotaryEmbedding", [X, [0], ones(4, 3), ones(4, 3)], {}, "must be a multiple of 6"),
        ("FusedGemm", [W, W.T], {"activation": "Cos"}, "activation is 'Cos'"),
        ("FusedConv", [X, ones(1, 3, 1)], {"activation": "Clip"}, "must hold min and max"),
        ("QLinearConcat", [0.1, u8(0), *STORED[:2]], {"axis": 0}, "each three must be"),
        ("QLinearAdd", [*STORED, *STORED, ones(2)], {}, "it must hold one number"),
    ],
)
def test_malformed_nodes_are_refused(sketch, op_type, operands, attributes, message):
    m = sketch()
    node = getattr(m, op_type)(*operands, **attributes, **MS)
    with pytest.raises(nnkiln.Error) as caught:
        nnkiln.compile(m.model(), m.folder / "model.so")
    assert f'"{node}"' in str(caught.value)
    assert message in str(caught.value)
