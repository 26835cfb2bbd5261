"""Old opsets, repeated imports, and what local functions bring of their own."""

import numpy as np
import pytest
from onnx import parser

from nnkiln import onnx_backend

X = np.random.default_rng(0).standard_normal((2, 3, 4)).astype(np.float32)


def run(imports, text, functions=""):
    outputs = ", ".join(f"float[] y{i}" for i in range(10) if f"y{i} =" in text)
    header = f"<ir_version: 10, opset_import: [{imports}]> g (float[n,3,4] x) => ({outputs})"
    return onnx_backend.run_model(parser.parse_model(f"{header} {{ {text} }} {functions}"), [X])


def check(results, *expected):
    for ours, right in zip(results, expected, strict=True):
        np.testing.assert_allclose(ours, right, 1e-5, 1e-6, strict=True)


def softmax(x, axes):
    return np.exp(x) / np.exp(x).sum(axes, keepdims=True)


def leaky(alpha):
    return np.where(X < 0, X * np.float32(alpha), X)


def test_functions_keep_their_defaults_and_their_opsets():
    head = '<domain: "l", opset_import: ["": 11, "l": 1]>'
    functions = f"""
        {head} F <a: float = 0.5> (x) => (y) {{ y = LeakyRelu <alpha: float = @a> (x) }}
        {head} Passes <b> (x) => (y) {{ y = l.F <a: float = @b> (x) }}
        {head} Own <b: float = 0.25> (x) => (y) {{ y = l.Passes <b: float = @b> (x) }}
        {head} Old (x) => (y) {{ y = ReduceSum <axes = [1]> (x) }}"""
    text = """y0 = l.F (x)  y1 = l.F <a = 2.0> (x)  y2 = l.Passes (x)  y3 = l.Own (x)
        y4 = l.Old (x)  y5 = Softmax (x)"""
    results = run('"": 11, "": 20, "l": 1', text, functions)
    check(results, *map(leaky, [0.5, 2, 0.5, 0.25]), X.sum(1, keepdims=True), softmax(X, 2))


@pytest.mark.parametrize("opset", [1, 6])
def test_opsets_below_seven(opset):
    text = """
        c = Constant <value = float[3] {1, 2, 3}> ()
        y0 = Mul <broadcast = 1, axis = 1> (x, c)
        y1 = PRelu (x, c)
        y2 = Clip <min = -0.5, max = 0.5> (x)
        y3 = Softmax (x)
        y4 = BatchNormalization <is_test = 1, epsilon = 0.0 HINT> (x, c, c, c, c)
    """.replace("HINT", ", consumed_inputs = [0, 0, 0, 1, 1]" * (opset == 1))
    c = np.float32([[1], [2], [3]])
    expected = [X * c, np.where(X < 0, X * c, X), X.clip(-0.5, 0.5), softmax(X, (1, 2))]
    expected.append((X - c) * np.sqrt(c) + c)
    if opset == 1:
        text += """
            y5 = Reshape <shape = [0, 1, 3, -1]> (x)
            y6 = Concat (x, x)
            y7 = Cast <to = "INT32"> (x)
            y8 = Pad <paddings = [0, 0, 1, 0, 0, 1]> (x)
            y9 = Upsample <height_scale = 2.0, width_scale = 1.0> (y5)
        """
        expected += [X[:, None], np.hstack([X, X]), X.astype(np.int32)]
        expected += [np.pad(X, [(0, 0), (0, 0), (1, 1)]), X[:, None].repeat(2, 2)]
    check(run(f'"": {opset}', text), *expected)
