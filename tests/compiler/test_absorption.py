"""Attention of a few queries takes the key and value projections to the queries' side."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import nnkiln
from nnkiln.runtime.description import evaluate
from small_models import model

WEIGHTS = {"wk": (20, 48), "bk": (48,), "wv": (20, 30), "bv": (30,)}
SPLITS = {
    "batch first": ("[0, 2, 3, 1]", "[0, 2, 1, 3]"),
    "sequence first": ("[1, 2, 3, 0]", "[1, 2, 0, 3]"),
}


def layer(n, t, s, order="batch first", scores="Identity (scaled)", outputs="", heads="3, -1"):
    """With `heads`, a projection's columns are split as 3 heads, or else the other way round."""
    keys, values = SPLITS[order]
    keys = keys if heads == "3, -1" else "[0, 3, 2, 1]"
    memory = f"{n}, {s}" if order == "batch first" else f"{s}, {n}"
    return model(
        f"""g (float[{n}, 3, {t}, 16] q, float[{memory}, 20] x, float[{n}, 1, {t}, {s}] mask)
            => (float[{n}, 3, {t}, 10] y {outputs}) {{
            key_shape = Constant <value_ints = [0, 0, {heads.replace("-1", "16")}]> ()
            value_shape = Constant <value_ints = [0, 0, 3, 10]> ()
            scale = Constant <value_float = 0.125> ()
            zero = Constant <value_float = 0.0> ()
            k0 = MatMul (x, wk)  k1 = Add (k0, bk)  k2 = Reshape (k1, key_shape)
            v0 = MatMul (x, wv)  v1 = Add (bv, v0)  v2 = Reshape (v1, value_shape)
            k = Transpose <perm = {keys}> (k2)
            v = Transpose <perm = {values}> (v2)
            products = MatMul (q, k)
            scaled = Mul (products, scale)
            scores = {scores}
            weights = Softmax <axis = -1> (scores)
            is_blind = IsNaN (weights)
            guarded = Where (is_blind, zero, weights)
            y = MatMul (guarded, v)
        }}""",
        **WEIGHTS,
    )


def random_feed(**shapes):
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape, "float32") for name, shape in shapes.items()}


def layer_feed(n, t, s, order="batch first"):
    memory = (n, s, 20) if order == "batch first" else (s, n, 20)
    feed = random_feed(q=(n, 3, t, 16), x=memory, mask=(n, 1, t, s))
    feed["mask"][0, :, -1] = -np.inf  # so this query gets zeros, and no share of the bias
    return feed


def kernels_that_multiply(source, library, feed):
    """Check the answer too."""
    with np.errstate(invalid="ignore"):
        expected = ReferenceEvaluator(source).run(None, feed)
    with nnkiln.load(library) as net:
        for found, wanted in zip(net.run(feed), expected, strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-5 * abs(wanted).max())
        extents, steps = net.extents(feed), net.description.steps
        return {step.schedule.split()[0] for step in steps if evaluate(step.flops, extents)}


@pytest.mark.parametrize(
    ("order", "scores"),
    [("batch first", "Add (scaled, mask)"), ("sequence first", "Tanh (scaled)")],
)
def test_the_shapes_of_a_run_choose_the_way(tmp_path, order, scores):
    source = layer("n", "t", "s", order, scores)
    library = nnkiln.compile(source, tmp_path / "m.so")
    for shape in (2, 1, 70), (1, 5, 300), (3, 2, 9):
        assert "attention" not in kernels_that_multiply(source, library, layer_feed(*shape, order))
    for shape in (2, 11, 300), (1, 2, 2), (3, 40, 7):
        assert "attention" in kernels_that_multiply(source, library, layer_feed(*shape, order))


@pytest.mark.parametrize(
    ("changes", "options", "queries", "is_absorbed"),
    [
        ({}, {}, 2, True),
        ({}, {}, 12, False),
        ({}, {"smallest": True}, 2, False),
        ({"outputs": ", float[2, 3, 50, 10] v"}, {}, 2, False),
        ({"heads": "-1, 3"}, {}, 2, False),
    ],
)
def test_fixed_shapes_get_one_way(tmp_path, changes, options, queries, is_absorbed):
    source = layer(2, queries, 50, **changes)
    library = nnkiln.compile(source, tmp_path / "m.so", **options)
    feed = layer_feed(2, queries, 50)
    assert ("attention" not in kernels_that_multiply(source, library, feed)) == is_absorbed


def test_keys_and_values_from_one_matmul_with_heads_in_the_batch(tmp_path):
    """As PyTorch's MultiheadAttention has them."""
    source = model(
        """g (float[t, n, 48] q, float[s, n, 20] x) => (float[m, t, 16] y) {
            split = Constant <value_ints = [0, -1, 16]> ()
            kv0 = MatMul (x, w)  kv = Add (kv0, b)
            k0, v0 = Split <axis = 2, num_outputs = 2> (kv)
            q1 = Reshape (q, split)  k1 = Reshape (k0, split)  v1 = Reshape (v0, split)
            q2 = Transpose <perm = [1, 0, 2]> (q1)
            k2 = Transpose <perm = [1, 2, 0]> (k1)
            v2 = Transpose <perm = [1, 0, 2]> (v1)
            scores = MatMul (q2, k2)
            weights = Softmax <axis = -1> (scores)
            y = MatMul (weights, v2)
        }""",
        w=(20, 96),
        b=(96,),
    )
    library = nnkiln.compile(source, tmp_path / "m.so")
    for queries, is_absorbed in (1, True), (4, True), (30, False):
        feed = random_feed(q=(queries, 2, 48), x=(60, 2, 20))
        assert ("attention" not in kernels_that_multiply(source, library, feed)) == is_absorbed
