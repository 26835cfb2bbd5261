"""The life cycle of `nnrt.Model`, and the return code of each misstep."""

import copy
from contextlib import contextmanager

import numpy as np
import pytest

import nnkiln
from nnkiln import nnrt
from nnkiln.compiler.frontends.nnrt.registry import BUILDERS
from nnkiln.nnrt import Op, QuantParam, ReturnCode, TensorType
from nnrt.harness import run

X, AXIS, Y = 0, 1, 2


@contextmanager
def refusal(model, message, code=ReturnCode.INVALID_PARAMETER):
    """Expect an error that leaves the model as it was."""
    before = {name: copy.copy(part) for name, part in vars(model).items()}
    with pytest.raises(nnkiln.Error, match=message) as caught:
        yield
    assert caught.value.code == code
    assert vars(model) == before


def tensors(x=(-1, 4), y=(-1, 2, 4), dtype="float32"):
    m = nnrt.Model()
    assert m.add_tensor("float32", x, name="x") == X
    assert m.add_tensor("int64", [1], data=[1], kind=TensorType.STACK_AXIS) == AXIS
    assert m.add_tensor(dtype, y) == Y
    return m


def described(**options):
    m = tensors(**options)
    m.add_operation(Op.STACK, params=[AXIS], inputs=[X, X], outputs=[Y])
    m.specify_inputs_and_outputs([X], [Y])
    return m


@pytest.mark.parametrize(
    ("dtype", "shape", "options", "message"),
    [
        ("complex64", [1], {}, "the dtype is 'complex64'"),
        (nnrt.DataType.UNKNOWN, [1], {}, "the dtype is"),
        (None, [1], {}, "the dtype is None"),
        ("int8", [2, 0], {}, "positive, or -1"),
        ("int8", [-2], {}, "positive, or -1"),
        ("int8", ["n"], {}, "positive, or -1"),
        ("int8", 3, {}, "it must list extents"),
        ("int8", [1] * 11, {}, "at most 10"),
        ("float32", [2**15, 2**15], {}, "under 4 GiB"),
        ("int8", [1], {"kind": 999}, "kind is 999"),
        ("int8", [1], {"kind": Op.STACK}, "it must be an nnrt.TensorType"),
        ("int8", [1], {"format": 4}, "format is 4"),
        ("int8", [1], {"name": 3}, "the name is 3"),
        ("int8", [2], {"data": [1, 2, 3]}, r"does not fit int8\[2\]"),
        ("int8", [1], {"data": [300]}, r"does not fit int8\[1\]"),
        ("int16", [2], {"data": b"abc"}, r"3 bytes; int16\[2\] takes 4"),
        ("int16", [1], {"quant": QuantParam(0.5)}, "int16 tensor cannot be quantised"),
        ("int8", [1], {"quant": QuantParam(0)}, "positive and finite"),
        ("float32", [1], {"quant": 0.5}, "must be an nnrt.QuantParam"),
        ("uint8", [1], {"quant": QuantParam(0.5, -1)}, "from 0 to 255"),
        ("int8", [3, 4], {"quant": QuantParam([1, 2])}, "2 scales for the shape"),
        ("int8", [2], {"ranges": {0: (1, 2)}}, "only a -1 can have one"),
        ("int8", [-1], {"ranges": {0: (3, 2)}}, "low <= high"),
    ],
)
def test_bad_tensor(dtype, shape, options, message):
    m = nnrt.Model()
    with refusal(m, f"tensor 0: .*{message}"):
        m.add_tensor(dtype, shape, **options)


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        (([1, 2], [0], [8, 8]), "2 scales, 1 zero_points and 2 num_bits"),
        (([], [], []), "0 scales"),
        (([1], [0], [4]), "each must be 8"),
        (([-1], [0], [8]), "positive and finite"),
        (([np.inf], [0], [8]), "positive and finite"),
        (([1], [0.5], [8]), "int32 cannot hold"),
    ],
)
def test_bad_quantisation(lists, message):
    with pytest.raises(nnkiln.Error, match=message):
        QuantParam(*lists)


def test_setters():
    m = tensors()
    with refusal(m, "only a fixed shape can have data", ReturnCode.OPERATION_FORBIDDEN):
        m.set_tensor_data(X, np.zeros((1, 4)))
    with refusal(m, "only a fixed shape can have data", ReturnCode.OPERATION_FORBIDDEN):
        m.add_tensor("int8", [-1], data=[1])
    with refusal(m, "data is set once"):
        m.set_tensor_data(AXIS, [0])
    for index in 3, -1, "x", None:
        with refusal(m, f"there is no tensor {index!r}"):
            m.set_tensor_data(index, [0])
    with refusal(m, "must be an nnrt.QuantParam"):
        m.set_tensor_quant_params(X, None)
    m.add_operation(Op.STACK, [AXIS], [X, X], [Y])
    with refusal(m, "in use as TENSOR"):
        m.set_tensor_type(X, TensorType.STACK_AXIS)


@pytest.mark.parametrize(
    ("op", "params", "inputs", "outputs", "message"),
    [
        (0, [], [X], [Y], "op is 0; it must be an nnrt.Op"),
        (Op.STACK, [], [], [Y], "got 0 inputs; there must be 1 to 200"),
        (Op.STACK, [], [X] * 201, [Y], "got 201 inputs"),
        (Op.STACK, [], [X, X], [], "got 0 outputs"),
        (Op.STACK, [], [X, 9], [Y], "there is no tensor 9"),
        (Op.STACK, [], None, [Y], "inputs is None"),
        (Op.STACK, [], [X, AXIS], [Y], "tensor 1 is STACK_AXIS; inputs must be of kind TENSOR"),
        (Op.STACK, [], [X, Y], [Y], "tensor 2 is an input and an output"),
        (Op.STACK, [], [X, X], [Y, 3], r"\(STACK\): got 2 outputs; it has 1"),
        (Op.STACK, [AXIS, AXIS], [X, X], [Y], "parameter axis .* is given twice"),
        (Op.STACK, [4], [X, X], [Y], "parameter axis .* has no data"),
        (Op.STACK, [3], [X, X], [Y], r"TENSOR \(tensor 3\) is not one of its parameters"),
        (Op.POW, [AXIS], [X, X], [Y], "STACK_AXIS .* it takes scale, shift"),
        (Op.POW, [], [X], [Y], r"\(POW\): got 1 input; it takes 2: x, exponent"),
    ],
)
def test_bad_operation(op, params, inputs, outputs, message):
    m = tensors()
    m.add_tensor("float32", [1])
    m.add_tensor("int64", [], kind=TensorType.STACK_AXIS)
    with refusal(m, f"^operation 0.*{message}"):
        m.add_operation(op, params, inputs, outputs)


def test_operator_without_a_builder(monkeypatch):
    monkeypatch.delitem(BUILDERS, Op.SHAPE)
    m = tensors()
    with refusal(m, r"operation 0 \(SHAPE\): .* no builder", ReturnCode.UNSUPPORTED):
        m.add_operation(Op.SHAPE, [], [X], [Y])


def test_tensor_is_written_once():
    m = described()
    with refusal(m, r"tensor 2 is written by operation 0 \(STACK\)"):
        m.add_operation(Op.POW, [], [X, X], [Y])


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        ([], [Y], "got 0 inputs"),
        ([X], [], "got 0 outputs"),
        ([X], [X], "is an input and an output"),
        ([X, X], [Y], "inputs lists tensor 0 twice"),
        ([X], [Y, Y], "outputs lists tensor 2 twice"),
        ([AXIS], [Y], "must be of kind TENSOR"),
        ([X, 3], [Y], "two of them are named 'x'"),
    ],
)
def test_bad_inputs_and_outputs(inputs, outputs, message):
    m = tensors()
    m.add_tensor("float32", [1], name="x")
    with refusal(m, message):
        m.specify_inputs_and_outputs(inputs, outputs)


def test_steps_out_of_order(tmp_path):
    forbidden = ReturnCode.OPERATION_FORBIDDEN
    m = nnrt.Model()
    with refusal(m, "no tensors", forbidden):
        m.finish()
    m = tensors()
    with refusal(m, "no operations", forbidden):
        m.finish()
    m.add_operation(Op.STACK, [AXIS], [X, X], [Y])
    with refusal(m, "no inputs and outputs", forbidden):
        m.finish()
    m.specify_inputs_and_outputs([X], [Y])
    with refusal(m, "already specified", forbidden):
        m.specify_inputs_and_outputs([X], [Y])
    with refusal(m, "not finished"):
        nnkiln.compile(m, tmp_path / "model.so")
    m.finish()
    for step in (
        lambda: m.add_tensor("float32", [1]),
        lambda: m.set_tensor_data(X, [1]),
        lambda: m.set_tensor_quant_params(X, QuantParam(1)),
        lambda: m.set_tensor_type(X, TensorType.TENSOR),
        lambda: m.add_operation(Op.POW, [], [X, X], [Y]),
        lambda: m.specify_inputs_and_outputs([X], [Y]),
        m.finish,
    ):
        with refusal(m, "the model is finished", forbidden):
            step()


@pytest.mark.parametrize("options", [{"y": (-1, 3, 4)}, {"y": (-1, 8)}, {"dtype": "float64"}])
def test_declared_output_must_be_the_inferred_one(options):
    m = described(**options)
    with refusal(m, r"\(STACK\): output 0 .* but the result is float32\[x_0, 2, 4\]"):
        m.finish()


def test_each_tensor_has_one_origin():
    m = described(x=(3, 4))
    m.set_tensor_data(X, np.zeros(12))
    with refusal(m, "tensor 0 is an input of the model and has data"):
        m.finish()
    m = described()
    exponent, z = m.add_tensor("float32"), m.add_tensor("float32", [-1, 4])
    m.add_operation(Op.POW, [], [X, exponent], [z])
    with refusal(m, r"tensor 3 is read by operation 1 \(POW\) but has no value"):
        m.finish()
    m.set_tensor_data(exponent, 2)
    m.finish()
    assert m.finished


def test_cycle():
    m = described()
    a, b = m.add_tensor("float32", [4]), m.add_tensor("float32", [4])
    m.add_operation(Op.POW, [], [a, a], [b])
    m.add_operation(Op.POW, [], [b, b], [a])
    with refusal(m, r"operation 1 \(POW\) waits on a cycle"):
        m.finish()


def test_names_and_dynamic_extents_are_distinct():
    m = nnrt.Model()
    a, b = m.add_tensor("int8", [-1, -1]), m.add_tensor("int8", [-1, -1], name="tensor_0")
    y = m.add_tensor("int8", [2, -1, -1])
    m.add_operation(Op.STACK, [], [a, b], [y])
    m.specify_inputs_and_outputs([a, b], [y])
    m.finish()
    graph = m.graph()
    assert (list(graph.inputs), list(graph.outputs)) == (["tensor_0_", "tensor_0"], ["tensor_2"])
    assert len(graph.symbols) == 4
    assert m.graph({"tensor_0_": (5, "w"), "tensor_0": (5, "w")}).checks == ()
    with pytest.raises(nnkiln.Error, match="all must have one shape"):
        m.graph({"tensor_0_": (5, 2), "tensor_0": (6, 2)})


def test_any_order_of_operations_and_copied_data(tmp_path):
    m = nnrt.Model()
    x, unused = m.add_tensor(nnrt.DataType.FLOAT32, [2]), m.add_tensor(np.bool_, [-1])
    source = np.array([2, 3], "float32")
    exponent, middle = m.add_tensor("float32", [2], data=source), m.add_tensor("float32", [2])
    source[:] = 0
    axis, y = m.add_tensor("int64"), m.add_tensor("float32", [2, 2])
    m.set_tensor_data(axis, np.int64(1).tobytes())
    m.set_tensor_type(axis, TensorType.STACK_AXIS)
    m.add_operation(Op.STACK, [axis], [x, middle], [y])
    m.add_operation(Op.POW, [], [x, exponent], [middle])
    m.specify_inputs_and_outputs([unused, x], [y, exponent])
    m.finish()
    found = run(m, [np.zeros(3, bool), np.array([4, 2], "float32")], tmp_path)
    np.testing.assert_allclose(found[0], [[4, 16], [2, 8]], rtol=1e-6)
    assert found[1].tolist() == [2, 3]


def test_ties_and_ranges_are_checked_by_the_library(tmp_path):
    m = nnrt.Model()
    a = m.add_tensor("int32", [-1, -1], name="a", ranges={1: (2, 5)})
    b, y = m.add_tensor("int32", [-1, -1], name="b"), m.add_tensor("int32", [2, 3, -1])
    m.add_operation(Op.STACK, [], [a, b], [y])
    m.specify_inputs_and_outputs([a, b], [y])
    m.finish()
    with nnkiln.load(nnkiln.compile(m, tmp_path / "model.so")) as network:
        assert network.outputs[0].shape[:2] == (2, 3)
        for shapes, message in (
            ([(3, 4), (3, 5)], r"\(STACK\): input 0 is \[3, 4\] and input 1 is \[3, 5\]"),
            (
                [(2, 4), (2, 4)],
                r"declared as int32\[2, 3, -1\], but the result is int32\[2, 2, 4\]",
            ),
            ([(3, 6), (3, 6)], "2 to 5"),
        ):
            with pytest.raises(nnkiln.Error, match=message) as caught:
                network.run([np.zeros(shape, "int32") for shape in shapes])
            assert caught.value.code == ReturnCode.INVALID_PARAMETER
        data = np.arange(24, dtype="int32").reshape(2, 3, 4)
        np.testing.assert_array_equal(network.run(list(data))[0], data)
