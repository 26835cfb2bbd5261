import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import nnkiln

LOWEST, HIGHEST = np.iinfo(np.int64).min, np.iinfo(np.int64).max


def test_rearranging(sketch):
    m = sketch()
    x = m.random(2, 8, 4, 6)
    m.Reshape(x, [0, -1, 3]), m.Flatten(x, axis=0), m.Flatten(x, axis=-1), m.Flatten(x, axis=4)
    m.Transpose(x), m.Transpose(x, perm=[0, 2, 3, 1]), m.Concat(x, m.random(2, 8, 1, 6), axis=-2)
    m.Squeeze(m.Unsqueeze(x, [-1, 1]), [1]), m.Squeeze(m.random(1, 3, 1))
    m.Expand(m.random(3, 1), [2, 1, 4]), m.Tile(m.random(2, 3), [2, 3])
    m.DepthToSpace(x, blocksize=2), m.DepthToSpace(x, blocksize=2, mode="CRD")
    m.SpaceToDepth(x, blocksize=2)
    m.Split(x, [3, 5], axis=1, outputs=2), m.Split(x, axis=1, num_outputs=3, outputs=3)
    m.check(rtol=0, atol=0)


def test_padding(sketch):
    m = sketch()
    x = m.random(4, 5)
    for mode in "constant", "reflect", "edge", "wrap":
        m.Pad(x, [1, 2, 3, 0], mode=mode)
    m.Pad(x, [-1, 2, 1, -2], 1.5), m.Pad(x, [1, 2], m.random(), [-1])
    m.check(rtol=0, atol=0)


def test_slices_of_a_dynamic_axis(sketch):
    m = sketch()
    x = m.input(m.normal(2, 7, 11), [2, "n", 11])
    m.Slice(x, [5, -1], [1, LOWEST], [1, -1], [-1, -2])
    for start, end, step in (1, HIGHEST, 2), (-3, 100, 1), (-1, LOWEST, -1), (-9, LOWEST, -1):
        m.Slice(x, [start], [end], [1], [step])
    m.Slice(x, [0, 2], [1, -1]), m.Slice(x, [1], [2**31 - 1], [1])
    m.check({x: m.normal(2, 1, 11)}, {x: m.normal(2, 12, 11)}, rtol=0, atol=0)


def test_gathers(sketch):
    m = sketch()
    x = m.random(2, 7, 3)
    m.Gather(x, m.input([[-7, 6], [-2, 3]]), axis=1), m.Gather(x, -1, axis=-2), m.Gather(x, [1, -2])
    m.GatherElements(x, m.input(m.rng.integers(-7, 7, (2, 4, 3))), axis=1)
    m.GatherElements(x, m.input(m.rng.integers(-3, 3, (1, 5, 4))), axis=-1)
    m.GatherND(x, m.input([[1, -7], [0, 6], [-1, 2]]))
    m.GatherND(x, m.input([[[6, 2]], [[-1, 0]]]), batch_dims=1)
    m.Trilu(x), m.Trilu(x, -2, upper=0), m.Trilu(x, m.input(1))
    m.check(rtol=0, atol=0)


@pytest.mark.parametrize("index", [4, [0, 4]])
def test_a_constant_index_out_of_range_is_refused(index, sketch, tmp_path):
    m = sketch()
    m.Gather(m.random(4, 3), np.int64(index))
    with pytest.raises(nnkiln.Error, match=r"Gather0.*from -4 to 3"):
        nnkiln.compile(m.model(), tmp_path / "model.so")


def test_an_index_past_its_own_axis_names_the_node(sketch, tmp_path):
    m = sketch()
    m.GatherND(m.random(4, 3), m.input([[0, 3]]))
    net = nnkiln.load(nnkiln.compile(m.model(), tmp_path / "model.so"))
    with net, pytest.raises(nnkiln.Error, match=r"GatherND0.*from -3 to 2, but is 3"):
        net.run(m.feeds)


def test_shape_arithmetic(sketch):
    m = sketch()
    x = m.input(m.normal(2, 5, 6), ["batch", "seq", 6])
    shape = m.Shape(x)
    seq = m.Gather(shape, 1)
    m.Reshape(x, m.Concat(m.Shape(x, end=-1), [2, -1], axis=0)), m.Size(x), m.Shape(x, start=-2)
    m.Range(0, seq, 1), m.Range(seq, -2, -3), m.Range(0.5, 2.0, 0.4)
    m.Range(0.0, m.Cast(seq, to=TensorProto.FLOAT), 2.0)
    ones = m.ConstantOfShape([3], value=numpy_helper.from_array(np.int64([1])))
    m.Expand(m.random(6), m.Where(m.Equal(shape, m.Neg(ones)), ones, shape))
    m.Trilu(m.ConstantOfShape(m.Shape(x, end=2), value=numpy_helper.from_array(np.float32([2]))))
    # A shape that takes float arithmetic on constants.
    m.Reshape(x, m.Cast(m.Mul(m.Constant(value_floats=[-0.5, 1.5]), 2.0), to=TensorProto.INT64))
    m.check({x: m.normal(1, 1, 6)}, {x: m.normal(3, 8, 6)})


@pytest.mark.parametrize("opset", [7, 9])
def test_old_opsets_give_attributes_for_operands(sketch, opset):
    m = sketch(opset)
    x = m.random(1, 4, 6)
    m.Squeeze(x, axes=[0]), m.Unsqueeze(x, axes=[1, 4])
    m.Slice(x, starts=[1], ends=[-1], axes=[2]), m.Pad(x, pads=[0, 1, 0, 0, 0, 2], value=3.0)
    m.Split(x, axis=2, outputs=3), m.Split(x, axis=1, split=[1, 3], outputs=2)
    m.check(rtol=0, atol=0)


def test_an_empty_cache_adds_nothing(sketch):
    m = sketch()
    fresh, weight = m.random(2, 3, 4), m.normal(4, 5)
    past = m.input(m.normal(2, 0, 4), [2, "past", 4])
    for cache in past, m.random(2, 0, 4):
        m.MatMul(m.Concat(m.Neg(cache), fresh, axis=1), weight)
    m.check({past: m.normal(2, 2, 4)})


def test_awkward_names_unsorted_nodes_and_an_input_as_an_output(sketch):
    m = sketch()
    for name in "in.a", "in_a", "in:a", "7":
        m.input(m.normal(2, 3), name=name)
    m.input(np.float32(-1.75), name="gain")
    m.graph.node.append(helper.make_node("Sub", ["int", "7"], ["out put/é"]))
    m.graph.node.append(helper.make_node("Sum", ["/block/Sub:0", "in:a", "gain"], ["int"]))
    m.graph.node.append(helper.make_node("Sub", ["in.a", "in_a"], ["/block/Sub:0"]))
    m.check(outputs=["out put/é", "int", "gain"])


def test_local_functions_are_inlined(sketch):
    m = sketch()
    body = [helper.make_node("Mul", ["a", "b"], ["t"]), helper.make_node("Tanh", ["t"], ["c"])]
    opsets = [helper.make_opsetid("", m.opset)]
    m.functions.append(helper.make_function("local", "Gate", ["a", "b"], ["c"], body, opsets))
    m.Gate(m.Gate(m.random(3), m.normal(3), domain="local"), m.normal(3), domain="local")
    m.check()
