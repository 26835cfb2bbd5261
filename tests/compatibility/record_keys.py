"""Lists the record keys of models with each kind of problem, float and integer, from each frontend.

After adding a model, record its keys: python -m compatibility.record_keys (with tests on the path)
"""

import tempfile
from pathlib import Path

import numpy as np

import nnkiln
import tflite_families
from nnkiln.compiler.build import lower
from nnkiln.compiler.codegen.record_keys import problem_key
from nnkiln.compiler.driver import read_graph, simplified_graph
from nnkiln.compiler.instrument import Instrument
from nnkiln.compiler.options import CompileOptions
from nnkiln.compiler.passes.pipeline import simplify
from nnkiln.ir.problems import ScheduleOptions
from nnkiln.nnrt import QuantParam
from nnkiln.targets.catalog import resolve
from small_models import cnn, mlp, model, transformer_layer
from tflite_files import File

RECORD = Path(__file__).with_name("released_record_keys.txt")


def levels(*shape, dtype="int8", limit=127):
    return np.resize(np.arange(limit + 1), shape).astype(dtype)


def separable_convolutions(_):
    text = """g (float[1, 56, 56, 32] x) => (float[1, 56, 56, 24] y) {
        t = Transpose<perm = [0, 3, 1, 2]>(x)  a = Conv(t, expand)  b = Relu(a)
        c = Conv<group = 96, pads = [1, 1, 1, 1]>(b, depthwise)  d = Conv(c, project)
        y = Transpose<perm = [0, 2, 3, 1]>(d)
    }"""
    return model(text, expand=(96, 32, 1, 1), depthwise=(96, 1, 3, 3), project=(24, 96, 1, 1))


def windows(_):
    text = """g (float[n, 8, h, w] x) => (float[?, ?, ?, ?] y, float[?, ?, ?, ?] z) {
        a = Conv<strides = [2, 1], dilations = [1, 2], pads = [0, 1, 2, 3], group = 2>(x, grouped)
        b = AveragePool<kernel_shape = [2, 3]>(a)
        y = ConvTranspose<strides = [2, 2]>(b, transposed)
        z = Resize<mode = "linear">(x, , scales)
    }"""
    scales = np.float32([1, 1, 2, 2])
    return model(text, grouped=(6, 4, 3, 2), transposed=(6, 4, 2, 2), scales=scales)


def recurrences(_):
    text = """g (float[t, 2, 8] x) => (float[t, 2, 2, 4] y, float[t, 1, 2, 4] z) {
        y = LSTM<hidden_size = 4, direction = "bidirectional">(x, w, r)
        z = GRU<hidden_size = 4>(x, gru_w, gru_r)
    }"""
    return model(text, w=(2, 16, 8), r=(2, 16, 4), gru_w=(1, 12, 8), gru_r=(1, 12, 4))


def procedures(_):
    text = """g (float[n, 9] x) => (float[n, 3] y, int64[n, 3] at, float[n, 9] z)
    <int64[1] k = {3}, int64 axis = {1}> { y, at = TopK(x, k)  s = Softmax(x)  z = CumSum(s, axis) }
    """
    return model(text)


def onnx_integers(_):
    text = """g (uint8[1, 8, 6, 6] x, float[n, 8] v)
    => (uint8[1, 4, 4, 4] y, uint8[1, 4, 4, 4] q, uint8[1, 8, 6, 5] m, float[n, 5] d)
    <float s = {0.1}, float t = {0.3}, uint8 z = {3}, int8 wz = {0}> {
        xf = DequantizeLinear(x, s, z)  wf = DequantizeLinear<axis = 0>(w, scales, zeros)
        bf = DequantizeLinear<axis = 0>(bias, scales)
        c = Conv(xf, wf, bf)  r = Relu(c)  y = QuantizeLinear(r, t, z)
        q = QLinearConv(x, s, z, w, scales, zeros, t, z, bias)
        m = QLinearMatMul(x, s, z, narrow, s, wz, t, z)
        vq, vs, vz = DynamicQuantizeLinear(v)  sums = MatMulInteger(vq, matrix, vz, wz)
        f = Cast<to = 1>(sums)  d = Mul(f, vs)
    }"""
    return model(
        text,
        w=levels(4, 8, 3, 3),
        scales=np.float32([0.1, 0.2, 0.3, 0.4]),
        zeros=np.zeros(4, "int8"),
        bias=levels(4, dtype="int32"),
        narrow=levels(6, 5, limit=60),
        matrix=levels(8, 5) * np.int8(3),
    )


def onnx_integer_vectors(_):
    text = """g (uint8[16] v, uint8[4, 16] x) => (uint8[8] a, uint8[4] b, uint8 c)
    <float s = {0.1}, uint8 z = {3}, int8 wz = {0}> {
        a = QLinearMatMul(v, s, z, matrix, s, wz, s, z)
        b = QLinearMatMul(x, s, z, vector, s, wz, s, z)
        c = QLinearMatMul(v, s, z, vector, s, wz, s, z)
    }"""
    return model(text, matrix=levels(16, 8, limit=60), vector=levels(16))


def nnrt_integers(_):
    b, one, out = nnkiln.Builder(), QuantParam([0.1], [3]), QuantParam([0.3], [-2])
    by_channel = QuantParam([0.1, 0.2, 0.3, 0.4], [0] * 4)
    x, v = b.input("x", "int8", (1, 6, 6, 8), quant=one), b.input("v", "int8", (3, 8), quant=one)
    bias = b.constant(levels(4, dtype="int32"))
    weight = b.constant(levels(4, 3, 3, 8), quant=by_channel)
    b.output(b.conv2d(x, weight, bias, activation_type=1, quant=out), name="convolved")
    matrix = b.constant(levels(4, 8), quant=by_channel)
    b.output(b.full_connection(v, matrix, bias, quant=out), name="connected")
    b.output(b.matmul(v, v, transpose_b=True, quant=out), name="multiplied")
    b.output(b.add(v, v, quant=out), name="added")
    return b


def tflite_integers(folder):
    file = File()
    for dtype in "int8", "uint8":
        tflite_families.quantised_products(file, dtype)
    return file.save(folder / "model.tflite")


def scaled_query(_):
    text = """g (float[1, n, 8] x) => (float[1, 2, n, 4] y)
    <float factor = {0.3}, int64[4] heads = {0, 0, 2, 4}> {
        q0 = MatMul(x, wq)  q1 = Add(q0, bias)  q2 = Mul(q1, factor)  q3 = Reshape(q2, heads)
        k0 = MatMul(x, wk)  k1 = Reshape(k0, heads)  v0 = MatMul(x, wv)  v1 = Reshape(v0, heads)
        q = Transpose<perm = [0, 2, 1, 3]>(q3)  k = Transpose<perm = [0, 2, 3, 1]>(k1)
        v = Transpose<perm = [0, 2, 1, 3]>(v1)  s = MatMul(q, k)  w = Softmax(s)  y = MatMul(w, v)
    }"""
    return model(text, wq=(8, 8), wk=(8, 8), wv=(8, 8), bias=(8,))


def decoder(_):
    text = """g (float[1, 2, n, 8] x, float[1, 2, p, 8] past_key, float[1, 2, p, 8] past_value)
    => (float[1, 2, n, 8] y, float[1, 2, ?, 8] present_key, float[1, 2, ?, 8] present_value) {
        present_key = Concat<axis = 2>(past_key, x)  present_value = Concat<axis = 2>(past_value, x)
        t = Transpose<perm = [0, 1, 3, 2]>(present_key)  s = MatMul(x, t)  w = Softmax(s)
        y = MatMul(w, present_value)
    }"""
    return model(text)


MODELS = {
    "decoder": decoder,
    "onnx_integer_vectors": onnx_integer_vectors,
    "scaled_query": scaled_query,
    "mlp": lambda _: mlp(),
    "cnn": lambda _: cnn(),
    "transformer_layer": lambda _: transformer_layer(),
    **{make.__name__: make for make in (separable_convolutions, windows, recurrences, procedures)},
    **{make.__name__: make for make in (onnx_integers, nnrt_integers, tflite_integers)},
}


def lowerings(name, folder):
    source, target = MODELS[name](folder), resolve("x86-64-v3")
    if name == "decoder":
        graph = simplified_graph(source, target, CompileOptions(state="auto"), Instrument())
    else:
        graph = simplify(read_graph(source))
    return lower(graph, target, ScheduleOptions()).lowerings


def keys(name, folder):
    return {problem_key(lowering) for lowering in lowerings(name, folder)}


def released_keys(name):
    rows = (line.partition(": ") for line in RECORD.read_text().splitlines())
    return {key for owner, _, key in rows if owner == name}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, RECORD.open("a") as record:
        for name in MODELS:
            if not released_keys(name):
                record.writelines(f"{name}: {key}\n" for key in sorted(keys(name, Path(folder))))
