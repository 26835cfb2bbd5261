"""Small ONNX models, written as text."""

import json

import numpy as np
import onnx.parser
from onnx import numpy_helper


def model(text, **weights):
    """Each weight is an array, or the shape of a random one."""
    result = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    rng = np.random.default_rng(0)
    for name, value in weights.items():
        array = rng.uniform(-0.3, 0.3, value).astype("f") if isinstance(value, tuple) else value
        result.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    for node in result.graph.node:
        node.name = node.output[0]
    return result


def mlp(**changed):
    text = """mlp (float[batch, 64] x) => (float[batch, 5] y) {
        a = Gemm(x, w1, b1)  b = Relu(a)  c = Mul(b, factor)  d = Gemm(c, w2, b2)  y = Tanh(d)
    }"""
    weights = {"w1": (64, 96), "b1": (96,), "w2": (96, 5), "b2": (5,), "factor": np.float32(0.1)}
    return model(text, **weights | changed)


def transformer_layer():
    text = """layer (int64[batch, seq] ids, int64[batch, seq] mask) => (float[batch, seq, 24] y)
    <int64[4] split = {0, 0, 2, 12}, int64[3] joined = {0, 0, -1}, int64[2] axes = {1, 2},
     float one = {1}, float half = {0.5}, float lowest = {-3e38}, float root = {3.4641},
     float root2 = {1.4142135}> {
        embedded = Gather(table, ids)
        x = LayerNormalization(embedded, gain, shift)
        m0 = Cast<to = 1>(mask)  m1 = Unsqueeze(m0, axes)  m2 = Sub(one, m1)  m = Mul(m2, lowest)
        q0 = MatMul(x, wq)  q1 = Add(shift, q0)  q2 = Reshape(q1, split)
        k0 = MatMul(x, wk)  k1 = Add(shift, k0)  k2 = Reshape(k1, split)
        v0 = MatMul(x, wv)  v1 = Add(shift, v0)  v2 = Reshape(v1, split)
        q = Transpose<perm = [0, 2, 1, 3]>(q2)
        k = Transpose<perm = [0, 2, 3, 1]>(k2)
        v = Transpose<perm = [0, 2, 1, 3]>(v2)
        s0 = MatMul(q, k)  s1 = Div(s0, root)  s2 = Add(s1, m)  s = Softmax(s2)
        c0 = MatMul(s, v)  c1 = Transpose<perm = [0, 2, 1, 3]>(c0)  c = Reshape(c1, joined)
        o0 = MatMul(c, wo)  o1 = Add(o0, x)  o = LayerNormalization(o1, gain, shift)
        f0 = MatMul(o, up)  f1 = Div(f0, root2)  f2 = Erf(f1)  f3 = Add(f2, one)
        f4 = Mul(f0, f3)  f5 = Mul(f4, half)  f6 = MatMul(f5, down)  f = Add(f6, o)
        y = LayerNormalization(f, gain, shift)
    }"""
    square = dict.fromkeys(["wq", "wk", "wv", "wo"], (24, 24))
    gain = np.linspace(1, 2, 24, dtype="f")
    return model(text, table=(50, 24), gain=gain, shift=(24,), up=(24, 48), down=(48, 24), **square)


def cnn():
    text = """cnn (float[2, 3, 48, 48] x) => (float[2, 10] y) <float zero = {0}, float six = {6}> {
        a0 = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, stem)
        a1 = BatchNormalization(a0, gain, shift, mean, variance)  a2 = Relu(a1)
        a = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(a2)
        b0 = Conv<pads = [1, 1, 1, 1]>(a, dense, shift)
        b1 = BatchNormalization(b0, gain, shift, mean, variance)  b2 = Add(b1, a)  b = Relu(b2)
        c0 = Conv<group = 32, pads = [1, 1, 1, 1]>(b, depthwise)
        c1 = BatchNormalization(c0, gain, shift, mean, variance)  c = Clip(c1, zero, six)
        d0 = Conv(c, pointwise)  d = Add(d0, b)
        e0 = GlobalAveragePool(d)  e = Flatten(e0)  y = Gemm<transB = 1>(e, head)
    }"""
    norm = dict.fromkeys(["gain", "shift", "mean"], (32,))
    return model(
        text,
        stem=(32, 3, 3, 3),
        dense=(32, 32, 3, 3),
        depthwise=(32, 1, 3, 3),
        pointwise=(32, 32, 1, 1),
        head=(10, 32),
        variance=np.linspace(0.01, 0.2, 32, dtype="f"),
        **norm,
    )


def decoder(vocabulary=128, positions=600, width=16):
    """One layer of one head, which gives logits for every position."""
    text = f"""decoder (int64[batch, seq] input_ids, int64[batch, total] attention_mask,
        int64[batch, seq] position_ids, float[batch, 1, past, {width}] "past_key_values.0.key",
        float[batch, 1, past, {width}] "past_key_values.0.value")
    => (float[batch, seq, {vocabulary}] logits,
        float[batch, 1, total, {width}] "present.0.key",
        float[batch, 1, total, {width}] "present.0.value")
    <int64[1] heads = {{1}}, int64[2] rows = {{1, 3}}, int64[2] columns = {{1, 2}},
     int64 one = {{1}}, float zero = {{0}}, float lowest = {{-1e30}}> {{
        words = Gather(table, input_ids)  places = Gather(positions, position_ids)
        x0 = Add(words, places)  x = Unsqueeze(x0, heads)
        q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
        "present.0.key" = Concat<axis = 2>("past_key_values.0.key", k)
        "present.0.value" = Concat<axis = 2>("past_key_values.0.value", v)
        counts = CumSum(attention_mask, one)  keys = Unsqueeze(counts, columns)
        ends = Add(position_ids, one)  queries = Unsqueeze(ends, rows)
        seen = LessOrEqual(keys, queries)  mask = Where(seen, zero, lowest)
        kt = Transpose<perm = [0, 1, 3, 2]>("present.0.key")
        s0 = MatMul(q, kt)  s1 = Add(s0, mask)  s = Softmax(s1)
        c0 = MatMul(s, "present.0.value")  c1 = Add(c0, x)  c = Squeeze(c1, heads)
        logits = MatMul(c, head)
    }}"""
    rng, scale = np.random.default_rng(1), 4 / width**0.5
    square = {name: rng.standard_normal((width, width), "f") * scale for name in ("wq", "wk", "wv")}
    tables = {
        "table": (vocabulary, width),
        "positions": (positions, width),
        "head": (width, vocabulary),
    }
    return model(text, **tables, **square)


def save_byte_tokenizer(path):
    """Write one in which each token is the byte of its number, named as "<0x41>"."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    steps = [{"type": "ByteFallback"}, {"type": "Fuse"}]
    content = {
        "version": "1.0",
        "added_tokens": [],
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True},
        "decoder": {"type": "Sequence", "decoders": steps},
        "truncation": {"max_length": 8, "strategy": "LongestFirst", "stride": 0},
    }
    path.write_text(json.dumps(content))


def endless():
    """Adds 1 to `x`, `trips` times."""
    text = """endless (int64 trips, float x) => (float y) <bool yes = {1}> {
        y = Loop(trips, yes, x) <body = body (int64 i, bool goes, float a) => (bool on, float b) {
            one = Constant<value = float {1}>()  on = Identity(goes)  b = Add(a, one)
        }>
    }"""
    return model(text)
