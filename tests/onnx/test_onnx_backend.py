"""nnkiln.onnx_backend: its calls, and when it compiles again."""

import numpy as np
import pytest
from onnx import helper

import nnkiln
from nnkiln import onnx_backend

X = np.arange(12, dtype=np.float32).reshape(3, 4)


def test_a_node_and_a_model_run_from_lists_dicts_and_lone_arrays(sketch):
    node = helper.make_node("Clip", ["x", "", "top"], ["0"])
    results = onnx_backend.run_node(node, [X, np.float32(5)])
    np.testing.assert_array_equal(results["0"], np.minimum(X, 5), strict=True)
    old = helper.make_node("Clip", ["x"], ["y"], max=3.0)
    assert onnx_backend.run_node(old, {"x": X}, opset_version=10).y.max() == 3

    m = sketch()
    negated = m.Neg(m.input(X))
    m.graph.input[0].type.tensor_type.ClearField("shape")
    prepared = onnx_backend.prepare(m.model([negated, negated]))
    for x in X, X[0], X:
        np.testing.assert_array_equal(prepared.run(x), [-x, -x])
    assert prepared.compilations == 2


def test_one_library_serves_all_values_that_decide_only_extents(sketch):
    m = sketch()
    x = m.input(X, ("rows", 4))
    shape, k, start, top = (m.input(v) for v in ([2, 6], [1], [1], np.float32(3)))
    m.Reshape(x, shape)
    m.TopK(x, k, outputs=2)
    m.Slice(x, start, [100])
    m.Trilu(m.Clip(x, None, top), m.Squeeze(k, [0]))
    prepared = onnx_backend.prepare(m.model())
    for rows, n in (3, 1), (2, 2):
        x = X[:rows]
        flat, best, _, rest, upper = prepared.run([x, [2 * n, -1], [n], [n], np.float32(5 * n)])
        np.testing.assert_array_equal(flat, x.reshape(2 * n, -1))
        np.testing.assert_array_equal(best, x[:, ::-1][:, :n])
        np.testing.assert_array_equal(rest, x[n:])
        np.testing.assert_array_equal(upper, np.triu(np.minimum(x, 5 * n), n))
    assert (prepared.compilations, prepared.decisive_inputs) == (1, ())


def test_only_inputs_that_decide_a_rank_or_an_axis_are_compiled_in(sketch):
    m = sketch()
    x, axes, axis, shift = m.input(X), m.input([0]), m.input(0), m.input(X[0, 0])
    m.Add(m.ReduceSum(m.CumSum(x, axis), axes, keepdims=0), shift)
    prepared = onnx_backend.prepare(m.model())
    for turn, (reduced, along) in enumerate([(0, 1), (1, 1), (0, 1), (1, 1)]):
        (found,) = prepared.run([X + turn, [reduced], along, np.float32(turn)])
        np.testing.assert_array_equal(found, (X + turn).cumsum(along).sum(reduced) + turn)
    assert (prepared.compilations, set(prepared.decisive_inputs)) == (2, {axes, axis})
    with pytest.raises(nnkiln.Error, match="dtype int32, but the model takes int64"):
        prepared.run([X, [0], np.int32(0), X[0, 0]])
    with pytest.raises(nnkiln.Error, match="given is 1; the inputs are"):
        prepared.run([X])


def test_only_the_cpu_is_offered(sketch):
    assert onnx_backend.supports_device("CPU") and not onnx_backend.supports_device("CUDA")
    with pytest.raises(nnkiln.Error, match="give 'CPU'"):
        onnx_backend.prepare(sketch().model(), "CUDA")
