"""Float16 graphs carry their intermediates in float32."""

import numpy as np
from onnx import TensorProto, numpy_helper, parser

import nnkiln
from nnkiln.compiler.driver import read_graph
from nnkiln.compiler.passes.float16 import widen_float16
from nnkiln.compiler.passes.pipeline import simplify
from nnkiln.ir.builder import GraphBuilder

LARGE = np.float16([[700, -300, 2.5, 0.1], [3, 1000, -40, 7]])


def parsed(text, **weights):
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {text}')
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in weights.items())
    return model


def run(model, folder, *inputs):
    with nnkiln.load(nnkiln.compile(model, folder / "model.so")) as net:
        return net.run(list(inputs))


def test_nothing_overflows_between_nodes(sketch):
    m = sketch()
    x, tiny = m.input(LARGE), np.float16(1e-5)
    squares = m.Pow(x, np.float16(2))
    m.Div(x, m.Sqrt(m.Add(m.ReduceMean(squares, [-1]), tiny)))
    m.Softmax(m.MatMul(x, m.Transpose(x)))
    m.Mul(m.Gemm(x, np.full((4, 3), 200, np.float16)), tiny)
    m.check(rtol=1e-3, atol=1e-7)


def test_what_rounds_and_what_does_not(tmp_path):
    text = """(float16[2, 4] x, double[1] d) => (squares, moved, clipped, wide, cast, bits, once) {
        squares = Mul(x, x)
        t = Transpose(squares)  c = Concat<axis=0>(t, t)  g = Gather(c, rows)  moved = Sqrt(g)
        bounded = Clip(squares, one)  clipped = Sqrt(bounded)
        wide = Cast<to=1>(squares)
        narrow = Cast<to=10>(wide)  cast = Sqrt(narrow)
        like = CastLike(wide, x)  bits = Cast<to=1>(like)
        once = Cast<to=10>(d)
    }"""
    model = parsed(text, rows=np.int64([4, 1]), one=np.array(1, np.float16))
    # By way of float32 this would become a tie, and round down.
    above_tie = np.float64([1 + 2**-11 + 2**-40])
    exact = LARGE.astype(np.float32) ** 2
    with np.errstate(over="ignore"):
        rounded = exact.astype(np.float16)
    expected = [rounded, abs(LARGE.T[:2]), np.maximum(abs(LARGE), 1), exact, np.sqrt(rounded)]
    expected += [rounded.astype(np.float32), np.float16([1 + 2**-10])]
    for ours, wanted in zip(run(model, tmp_path, LARGE, above_tie), expected, strict=True):
        np.testing.assert_array_equal(ours, wanted, strict=True)


def test_bodies_carry_float32_too(tmp_path):
    text = """(float16[2, 4] x, bool c, int64 n) => (chosen, last, rows) {
        squares = Mul(x, x)
        chosen = If(c) <
            then_branch = a() => (float16[2, 4] p) { p = Sqrt(squares) },
            else_branch = b() => (float16[2, 4] q) { q = Identity(x) }>
        start = Sqrt(squares)
        last, rows = Loop(n, "", start) <body = step(int64 i, bool go, float16[2, 4] s)
            => (bool on, float16[2, 4] next, float16[2, 4] row) {
            on = Identity(go)  own = Mul(s, s)  total = Add(own, squares)
            row = Div(total, own)  next = Div(own, s)
        }>
    }"""
    chosen, last, rows = run(parsed(text), tmp_path, LARGE, np.array(True), np.array(3))
    np.testing.assert_array_equal(chosen, abs(LARGE), strict=True)
    np.testing.assert_array_equal(last, abs(LARGE), strict=True)
    np.testing.assert_array_equal(rows, np.full((3, 2, 4), 2, np.float16), strict=True)


def decoder_step(sketch, dtype):
    m = sketch()
    code = TensorProto.FLOAT16 if dtype == "float16" else TensorProto.FLOAT
    x = m.Gather(m.normal(50, 8).astype(dtype), m.input(np.int64([1, 2, 3])))
    x = m.LayerNormalization(x, m.normal(8).astype(dtype))
    query, key, value = (m.MatMul(x, m.normal(8, 8).astype(dtype)) for _ in range(3))
    keys, values = (m.Concat(m.input(np.ones((5, 8), dtype)), y, axis=0) for y in (key, value))
    scores = m.Mul(m.MatMul(query, m.Transpose(keys)), np.array(0.3, dtype))
    weights = m.Cast(m.Softmax(m.Cast(scores, to=TensorProto.FLOAT)), to=code)
    return read_graph(m.model([m.MatMul(weights, values), keys, values]))


def test_a_float16_model_has_the_operators_of_the_float32_one(sketch):
    half, single = (
        [node.operator.name for node in simplify(decoder_step(sketch, dtype)).nodes]
        for dtype in ("float16", "float32")
    )
    assert "attention" in half
    assert [name for name in half if name != "cast"] == single


def test_weights_tables_and_caches_stay_float16(sketch):
    graph = decoder_step(sketch, "float16")
    with GraphBuilder.for_rewriting(graph).active():
        nodes = widen_float16(graph).nodes
    moved = [node.output.dtype for node in nodes if node.operator.name in ("take", "concat")]
    weights = [x.dtype for node in nodes for x in node.inputs if x.data is not None and x.rank == 2]
    assert moved == ["float16"] * 3 and weights == ["float16"] * 4
