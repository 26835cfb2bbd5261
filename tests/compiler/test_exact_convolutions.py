"""Winograd's algorithm is kept away from results whose exact zeros and whole numbers matter."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import numpy_helper, parser

import nnkiln
from core_cases import HOST, np_convolve, window
from nnkiln.compiler.build import lower
from nnkiln.compiler.codegen.kernels import build_kernels
from nnkiln.compiler.frontends.onnx.importer import import_model
from nnkiln.compiler.ops.convolution import correlate
from nnkiln.compiler.options import CompileOptions
from nnkiln.compiler.passes.pipeline import simplify
from nnkiln.ir.problems import ScheduleOptions

CONV = "Conv<pads=[1,1,1,1]>"
IMAGE = "float[1,32,24,24]"
CONSTANTS = {
    "w": np.random.default_rng(0).standard_normal((32, 32, 3, 3), np.float32),
    "ones": np.ones((32, 32, 3, 3), np.float32),
    "ninths": np.full((32, 32, 3, 3), 1 / 9, np.float32),
    "slopes": np.linspace(0.1, 0.3, 32, dtype=np.float32).reshape(32, 1, 1),
    "scales": np.ones(32, np.float32),
    "zero": np.float32(0),
    "one": np.float32(1),
    "tiny": np.float32(1e-8),
    "three": np.int64(3),
}


def model(text):
    head = '<ir_version: 10, opset_import: ["": 21]>'
    made = parser.parse_model(f"{head} g ({IMAGE} x, bool flag) => (y) {{ {text} }}")
    made.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in CONSTANTS.items()
    )
    return made


def convolutions(text):
    graph = simplify(import_model(model(text), CompileOptions()))
    lowered = lower(graph, HOST, ScheduleOptions())
    return [x for x in lowered.lowerings if x.group.anchor and x.group.anchor.operator is correlate]


def loop(body):
    signature = f"(int64 i, bool go, {IMAGE} a) => (bool on, {IMAGE} b)"
    return f"Loop<body = g {signature} {{ on = Identity(go) {body} }}>"


def branch(then):
    return f"If<then_branch = g () => (t) {{ {then} }}, else_branch = g () => (f) {{ f = Neg(x) }}>"


@pytest.mark.parametrize(
    "rest",
    [
        "y = Equal(c, zero)",
        "y = Round(c)",
        "y = Sign(c)",
        "y = Cast<to=6>(c)",
        "y = Cast<to=9>(c)",
        "y = QuantizeLinear(c, one)",
        "y = ThresholdedRelu(c)",
        "r = Relu(c) p = MaxPool<kernel_shape=[2,2]>(r) t = Transpose(p) y = Floor(t)",
        "s = ReduceSum(c) y = Greater(s, zero)",
        "b = Greater(c, zero) y = Where(b, x, zero)",
        "b = Greater(c, zero) q = Div(x, c) y = Where(b, q, zero)",
        f"y = {branch('t = Ceil(c)')}(flag)",
        f"u = {branch('t = Abs(c)')}(flag) y = Floor(u)",
        f"y = {loop('r = Round(a) b = Add(r, one)')}(three, flag, c)",
        f"y = {loop('r = Round(a) b = Add(r, c)')}(three, flag, x)",
    ],
)
def test_steps_turn_it_off(rest):
    assert [x.options.winograd for x in convolutions(f"c = {CONV}(x, w) {rest}")] == [False]


@pytest.mark.parametrize(
    "rest",
    [
        *(f"y = {name}(c)" for name in ("Relu", "LeakyRelu", "Elu", "Selu", "Celu", "HardSwish")),
        *(f"y = {name}(c)" for name in ("Softplus", "Mish", "Gelu", "Softmax", "IsInf")),
        "y = PRelu(c, slopes)",
        "y = PRelu(c, x)",
        "y = InstanceNormalization(c, scales, scales)",
        "b = Greater(c, x) y = Where(b, c, x)",
        "b = Greater(c, zero) m = Cast<to=1>(b) y = Mul(m, c)",
        "b = Greater(x, zero) y = Where(b, c, zero)",
        f"y = {loop('b = LeakyRelu(a)')}(three, flag, c)",
    ],
)
def test_continuous_work_leaves_it_on(rest):
    assert [x.options.winograd for x in convolutions(f"c = {CONV}(x, w) {rest}")] == [True]


@pytest.mark.parametrize(
    ("first", "second", "rest", "allowed"),
    [
        ("w", "w", "y = Greater(d, one)", [True, False]),
        ("w", "w", "y = ArgMax(d)", [True, False]),
        ("ones", "ninths", "y = Equal(d, zero)", [False, False]),
        ("ones", "ones", "y = Div(x, d)", [False, False]),
        ("w", "ones", "y = Div(x, d)", [True, False]),
        ("ones", "ones", "y = Relu(d)", [True, True]),
    ],
)
def test_only_learned_weights_end_the_need(first, second, rest, allowed):
    text = f"c = {CONV}(x, {first}) r = Clip(c, zero, one) d = {CONV}(r, {second}) {rest}"
    assert [x.options.winograd for x in convolutions(text)] == allowed


def test_a_record_cannot_bring_it_back():
    pair = [convolutions(f"c = {CONV}(x, w) y = {name}(c)")[0] for name in ("Relu", "Floor")]
    asked = [replace(x, choices={"algorithm": "winograd2"}) for x in pair]
    built = build_kernels(asked, HOST, lambda *_: None)
    assert [x.choices.taken["algorithm"] for x in built] == ["winograd2", "direct"]


def test_a_partial_convolution_keeps_its_hole(tmp_path):
    text = f"""n = {CONV}(x, ones) d = Add(n, tiny) ratio = Div(one, d)
        mask = Clip(n, zero, one) y = Mul(ratio, mask)"""
    x = np.ones((1, 32, 24, 24), np.float32)
    x[..., 5:18, 6:19] = 0
    counts = np_convolve(np.moveaxis(x, 1, -1), np.ones((32, 3, 3, 32)), window((3, 3), before=1))
    expected = np.moveaxis(counts.clip(0, 1) / (counts + 1e-8), -1, 1)
    with nnkiln.load(nnkiln.compile(model(text), tmp_path / "m.so")) as network:
        (found,) = network.run([x, np.array(True)])
    np.testing.assert_allclose(found, expected, rtol=1e-6)
