"""Ranks that depend on an extent."""

import numpy as np
import pytest
import tvm
from onnx import helper, parser

import nnkiln


def squeeze_if_one(m, x, axis):
    """As TorchScript exports `x.squeeze(axis)`."""
    dropped = f"a () => (float[] a0) <int64[1] at = {{{axis}}}> {{ a0 = Squeeze ({x}, at) }}"
    kept = f"b () => (float[] b0) {{ b0 = Identity ({x}) }}"
    is_one = m.Equal(m.Gather(m.Shape(x), [axis]), [1])
    branches = map(parser.parse_graph, (dropped, kept))
    return m.If(is_one, then_branch=next(branches), else_branch=next(branches))


def test_the_only_rank_that_fits_is_checked_in_the_run(sketch):
    m = sketch()
    x = m.input(m.normal(3, 4, 1), ["n", 4, "t"], "x")
    m.Gemm(m.Relu(squeeze_if_one(m, x, 2)), m.normal(4, 2))
    m.Gemm(m.Squeeze(m.input(m.normal(1, 3, 4), ["b", 3, 4], "y")), m.normal(4, 2))
    m.check({"x": m.normal(1, 4, 1)})
    m.check_fails({"x": m.normal(3, 4, 2)}, "axis 2 has extent 2")
    m.check_fails({"y": m.normal(2, 3, 4)}, "axis 0 has extent 2; with no axes given, it must be 1")


def test_both_ranks_are_compiled_where_they_come_together(sketch):
    m = sketch()
    x = m.input(m.normal(3, 4, 2), ["n", 4, "t"], "x")
    either, aside = squeeze_if_one(m, x, 2), m.Neg(x)
    both = m.Add(m.Softmax(either), squeeze_if_one(m, aside, 2))
    m.Add(m.Reshape(both, m.Shape(aside)), aside)
    thin = m.Squeeze(x)
    m.Reshape(m.Softmax(thin, axis=0), [-1, 4]), m.Shape(thin)
    m.Gemm(m.Squeeze(m.ReduceSum(x, [2])), m.normal(4, 2))
    shapes = (3, 4, 1), (1, 4, 2), (1, 4, 1), (0, 4, 2)
    m.check(*({"x": m.normal(*shape)} for shape in shapes))


def test_a_squeeze_keeps_a_dynamic_axis_if_nothing_decides(sketch):
    m = sketch()
    m.Squeeze(m.input(m.normal(3, 1, 4), ["n", 1, 4], "x"))
    m.check({"x": m.normal(0, 1, 4)})
    m.check_fails({"x": m.normal(1, 1, 4)}, "it must not be 1")


def test_an_output_s_declared_rank_decides_last(sketch, tmp_path):
    m = sketch()
    y = squeeze_if_one(m, m.input(m.normal(3, 1), ["n", "t"], "x"), 1)
    model = m.model()
    with pytest.raises(nnkiln.Error, match="in one branch"):
        nnkiln.compile(model, tmp_path / "model.so")
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info(y, 1, ["n"]))
    with nnkiln.load(nnkiln.compile(model, tmp_path / "model.so")) as net:
        np.testing.assert_array_equal(net.run(m.feeds)[0], m.feeds["x"][:, 0], strict=True)


def test_a_squeeze_that_is_flattened_has_its_shape_before_the_run(sketch, tmp_path):
    m = sketch()
    m.Reshape(m.Relu(m.Squeeze(m.input(m.normal(3, 1, 4), ["n", 1, 4], "x"))), [-1])
    m.check({"x": m.normal(1, 1, 4)}, {"x": m.normal(0, 1, 4)})
    with nnkiln.load(nnkiln.compile(m.model(), tmp_path / "model.so")) as net:
        assert net.outputs[0].shape == ("4*n",)

    machine = tvm.relax.VirtualMachine(tvm.compile(nnkiln.to_relax(m.model()), "llvm"), tvm.cpu())
    found = machine["main"](tvm.runtime.tensor(m.feeds["x"])).numpy()
    np.testing.assert_array_equal(found, np.maximum(m.feeds["x"], 0).ravel())
