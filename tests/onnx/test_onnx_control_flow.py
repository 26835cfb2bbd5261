"""If, Loop and Scan."""

import numpy as np
import pytest
from onnx import parser

import nnkiln
from nnkiln.nnrt import ReturnCode
from nnkiln.runtime.description import read_description

CONSTANTS = """
    zero = Constant <value = int64[1] {0}> ()
    one = Constant <value = int64[1] {1}> ()
    half = Constant <value = float {0.5}> ()
"""


def add(m, text):
    m.graph.node.extend(parser.parse_graph(f"g () => () {{ {CONSTANTS} {text} }}").node)


def test_branches(sketch):
    m = sketch()
    m.input(m.normal(3, 4), ["n", 4], "x")
    m.input(m.normal(4, 4), name="w")
    m.input(True, name="p")
    m.input([True], name="q")
    m.input(np.int64([1]), name="at")
    add(
        m,
        """
        outer = Relu (x)
        same, other = If (p) <
            then_branch = a () => (float[?,?] a0, float[?,?] a1) {
                a0 = MatMul (outer, w)
                a1 = Gather (x, at)
            },
            else_branch = b () => (float[?,?] b0, float[?,?] b1) <float[1,2] own = {1, 2}> {
                b0 = Identity (outer)
                b1 = If (q) <
                    then_branch = c () => (float[?,?] c0) { c0 = Concat <axis = 1> (x, outer) },
                    else_branch = d () => (float[?,?] d0) { d0 = Identity (own) }>
            }>
        after = Add (same, outer)
        rows = Shape <end = 1> (x)
        is_single = Equal (rows, one)
        by_shape = If (is_single) <
            then_branch = e () => (float[?] e0) { e0 = Squeeze (x, zero) },
            else_branch = f () => (float[?] f0) {
                found = NonZero (outer)
                f1 = Cast <to = 1> (found)
                f0 = ReduceSum <keepdims = 0> (f1, zero)
            }>
        guarded = If (q) <
            then_branch = g () => (int64[?] g0) { g0 = Identity (at) },
            else_branch = h () => (int64[?] h0) { h0 = Div (one, at) }>
        """,
    )
    m.check(
        {"p": np.array(False), "at": np.int64([99])},
        {"p": np.array(False), "q": np.array([False]), "x": m.normal(1, 4)},
        {"x": m.normal(30000, 4), "at": np.int64([0])},
        outputs=["after", "other", "by_shape", "guarded"],
    )
    m.check_fails({"at": np.int64([99])}, "an index is out of range")
    m.check_fails({"at": np.int64([0]), "q": [False]}, "division by zero")


def test_a_branch_that_is_bound_to_fail_fails_only_when_taken(sketch):
    m = sketch()
    m.input(np.int64([4, 6]), name="x")
    m.input(False, name="p")
    m.input(False, name="q")
    add(
        m,
        """
        y = If (p) <
            then_branch = a () => (a0) { nothing = Div (one, zero)  a0 = Add (x, nothing) },
            else_branch = b () => (b0) { b0 = Neg (x) }>
        z = If (q) <
            then_branch = c () => (c0) { c0 = Reshape (x, one) },
            else_branch = d () => (d0) { d0 = Identity (x) }>
        """,
    )
    with nnkiln.load(nnkiln.compile(m.model(["y", "z"]), m.folder / "model.so")) as net:
        np.testing.assert_array_equal(net.run(m.feeds), [[-4, -6], [4, 6]])
    m.check_fails({"p": True}, "division by zero")
    m.check_fails({"q": True}, "cannot reshape [2] to [1]")


def test_a_constant_condition_leaves_one_branch(sketch):
    m = sketch()
    m.input(m.normal(1, 4), name="x")
    add(
        m,
        """
        rows = Shape <end = 1> (x)
        is_single = Equal (rows, one)
        y = If (is_single) <
            then_branch = a () => (a0) { a0 = Squeeze (x, zero) },
            else_branch = b () => (b0) { b0 = StringNormalizer (x) }>
        """,
    )
    with nnkiln.load(nnkiln.compile(m.model(["y"]), m.folder / "model.so")) as net:
        assert (net.outputs[0].shape, net.description.symbols) == ((4,), ())
        np.testing.assert_array_equal(net.run(m.feeds)[0], m.feeds["x"][0])


def test_loops(sketch):
    m = sketch()
    m.input(m.normal(2, 4), ["n", 4], "x")
    m.input(m.normal(4, 4) / 2, name="w")
    m.input(np.int64(3), name="turns")
    m.input(True, name="p")
    add(
        m,
        """
        first = Slice (x, zero, one)
        a, b, grown, sums = Loop (turns, p, x, w, first) <body = counted (
            int64 i, bool c, float[?,?] u, float[?,?] v, float[?,4] cache
        ) => (bool c1, float[?,?] u1, float[?,?] v1, float[?,4] cache1, float[1,4] sum) {
            c1 = Identity (c)
            u1 = Identity (v)
            product = MatMul (u, w)
            v1 = Tanh (product)
            sum = ReduceMean <keepdims = 1> (cache, zero)
            cache1 = Concat <axis = 0> (cache, v1)
        }>
        forever = Constant <value = int64 {9223372036854775807}> ()
        small, numbers = Loop (forever, p, x) <body = halving (int64 j, bool d, float[?,?] y) => (
            bool d1, float[?,?] y1, int64 j1
        ) {
            y1 = Mul (y, half)
            squares = ReduceSumSquare <keepdims = 0> (y1)
            d1 = Greater (squares, half)
            j1 = Identity (j)
        }>
        n = Shape <end = 1> (x)
        total = Loop (n, "", half) <body = rows (int64 r, bool e, float t) => (bool e1, float t1) {
            e1 = Identity (e)
            row = Gather (x, r)
            t1 = Loop (r, "", t) <body = inner (int64 s, bool f, float z) => (bool f1, float z1) {
                f1 = Identity (f)
                most = ReduceMax <keepdims = 0> (row)
                is_more = Greater (most, z)
                z1 = If (is_more) <
                    then_branch = up () => (float z2) { z2 = Add (z, half) },
                    else_branch = down () => (float z3) { z3 = Mul (z, half) }>
            }>
        }>
        long = Constant <value = int64 {100000}> ()
        count = Loop (long, "", zero) <body = many (int64 l, bool g, int64[1] o) => (
            bool g1, int64[1] o1
        ) { g1 = Identity (g)  o1 = Add (o, l) }>
        """,
    )
    m.check(
        {"turns": np.array(0)},
        {"turns": np.array(-2), "p": np.array(False)},
        {"turns": np.array(200), "x": 100 * m.normal(40, 4)},
        {"turns": np.array(1)},
        outputs=["a", "b", "grown", "sums", "small", "numbers", "total", "count"],
    )
    assert len(read_description(m.folder / "model.so").steps) < 50


def test_scan_outputs_must_keep_their_shape(sketch):
    m = sketch()
    m.input(np.float32([[1, 0, 2], [0, 3, 4]]), name="x")
    add(
        m,
        """
        y = Scan (x) <num_scan_inputs = 1, body = b (float[3] row) => (int64[1,?] at) {
            at = NonZero (row)
        }>
        """,
    )
    m.check(outputs=["y"], reference=True)
    m.check_fails(
        {"x": np.float32([[1, 0, 2], [0, 0, 4]])}, "is [1, 1] in iteration 1, but was [1, 2]"
    )


RECURRENCE = """body = b (float[2] s, float[2] u, float[2] v) => (
    float[2] s1, float[2] y0, float[2] y1
) {
    scaled = Mul (s, half)  s1 = Add (scaled, u)  y0 = Mul (s1, v)  y1 = Identity (s)
}"""


def test_scan_axes_and_directions(sketch):
    m = sketch()
    m.input(m.normal(2), name="start")
    m.input(m.normal(5, 2), ["n", 2], "us")
    m.input(m.normal(2, 5), [2, "m"], "vs")
    add(
        m,
        f"""last, ys, zs = Scan (start, us, vs) <
            num_scan_inputs = 2, scan_input_axes = [0, -1], scan_input_directions = [1, 0],
            scan_output_axes = [-1, 0], scan_output_directions = [0, 1], {RECURRENCE}>""",
    )
    m.check({"us": m.normal(900, 2), "vs": m.normal(2, 900)}, outputs=["last", "ys", "zs"])
    m.check_fails({"us": m.normal(4, 2)}, "lengths are [4, 5]")


def test_the_first_scan_has_batches_and_lengths(sketch):
    m = sketch(8)
    m.input(np.int64([4, 1, 3]), name="lengths")
    m.input(m.normal(3, 2), name="start")
    m.input(m.normal(3, 4, 2), name="us")
    m.input(m.normal(3, 4, 2), name="vs")
    text = f"""half = Constant <value = float {{0.5}}> ()
        last, ys, zs = Scan (lengths, start, us, vs) <
            num_scan_inputs = 2, directions = [0, 1], {RECURRENCE}>"""
    m.graph.node.extend(parser.parse_graph(f"g () => () {{ {text} }}").node)
    m.check(outputs=["last", "ys", "zs"])
    m.check_fails({"lengths": np.int64([4, 5, 3])}, "sequence_lens holds 5")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            """y = If (p) <then_branch = a () => (a0) { a0 = Unsqueeze (x, zero) },
                else_branch = b () => (x) {}>""",
            r'float32\[1, 2\] in one branch and float32\[2\] in the other.*"p"',
        ),
        (
            'y = Loop ("", p, x) <body = a (i, c, u) => (c, u1) { u1 = Unsqueeze (u, zero) }>',
            "it must keep its rank",
        ),
        (
            'y = Loop ("", p, x) <body = a (i, c, u) => (c, u1) { u1 = StringNormalizer (u) }>',
            "StringNormalizer",
        ),
    ],
)
def test_refusals(sketch, text, message):
    m = sketch()
    m.input(m.normal(2), name="x")
    m.input(True, name="p")
    add(m, text)
    with pytest.raises(nnkiln.Error, match=message) as caught:
        nnkiln.compile(m.model(["y"]), m.folder / "model.so")
    assert caught.value.code == ReturnCode.UNSUPPORTED
