"""`nnkiln.Builder`: its conveniences, its refusals and the replay with other shapes."""

import numpy as np
import pytest

import nnkiln
from nnkiln.nnrt import QuantParam, ReturnCode
from nnrt.harness import run


def shapes_of(tensors):
    return {name: str(tensor) for name, tensor in tensors.items()}


def two_inputs():
    b = nnkiln.Builder()
    x = b.input("x", "float32", ("batch", 4), ranges={"batch": (1, 8)})
    w = b.input("w", "float32", ("batch", -1))
    b.output(b.stack([x, b.pow(x, 2.0)], axis=1), name="y")
    b.output(b.strided_slice(w, [0], [x.shape[0] - 1], [1]), name="z")
    return b


def test_runs_at_any_batch_in_range(tmp_path):
    with nnkiln.load(nnkiln.compile(two_inputs(), tmp_path / "model.so")) as network:
        assert network.outputs[0].shape == ("batch", 2, 4)
        for batch in 1, 8:
            x = np.arange(batch * 4, dtype="float32").reshape(batch, 4)
            y, z = network.run({"x": x, "w": -x})
            np.testing.assert_array_equal(y, np.stack([x, x**2], 1))
            np.testing.assert_array_equal(z, -x[:-1])
        with pytest.raises(nnkiln.Error, match="1 to 8"):
            network.run([np.zeros((9, 4), "float32")] * 2)


def test_outputs_may_be_inputs_constants_and_repeats(tmp_path):
    b = nnkiln.Builder()
    x, source = b.input("x", "int16", ["n"]), np.array([1.5, 2.5])
    for value in x, b.constant(source), x, b.pow(3, [1, 2]), b.constant(x.shape[0] * 2):
        b.output(value)
    source[:] = 0
    found = run(b, [np.array([7, 8], "int16")], tmp_path)
    assert [y.tolist() for y in found] == [[7, 8], [1.5, 2.5], [7, 8], [3, 9], 4]
    assert list(b.graph().outputs) == [f"output_{i}" for i in range(5)]


def test_shapes_fix_and_rename_extents():
    b = two_inputs()
    fixed = b.graph({"x": (3, 4)})
    assert shapes_of(fixed.inputs) == {"x": "float32[3, 4]", "w": "float32[3, w_1]"}
    assert shapes_of(fixed.outputs) == {"y": "float32[3, 2, 4]", "z": "float32[2, w_1]"}
    assert fixed.ranges == {}
    renamed = b.graph({"w": ("n", "n")})
    assert shapes_of(renamed.inputs) == {"x": "float32[n, 4]", "w": "float32[n, n]"}
    assert renamed.ranges == {"n": (1, 8)}
    assert b.graph().ranges == {"batch": (1, 8)}


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"v": (1,)}, '"v", which is no input; the inputs are "x", "w"'),
        ({"x": (1,)}, "give 2 extents"),
        ({"x": (1, 5)}, "axis 1 is fixed, and must be 4"),
        ({"x": (9, 4)}, "batch is given as 9; it must be from 1 to 8"),
        ({"x": (1, 4), "w": (2, 4)}, "batch is given as both 1 and 2"),
    ],
)
def test_bad_shapes(shapes, message):
    with pytest.raises(nnkiln.Error, match=message):
        two_inputs().graph(shapes)


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (True, "bool"),
        (3, "int32"),
        ([2**31], "int64"),
        ([1, 2.5], "float32"),
        (np.float64(1), "float64"),
        (np.zeros(2, ">u2"), "uint16"),
    ],
)
def test_dtype_of_a_constant(data, dtype):
    assert nnkiln.Builder().constant(data).dtype == dtype


def test_literals_take_the_dtype_of_the_other_data():
    b = nnkiln.Builder()
    assert b.pow(b.input("x", "float16", [2]), np.ones(2)).dtype == "float16"
    assert b.pow(2, b.input("n", "uint8", [2])).dtype == "uint8"
    assert b.pow(2, 0.5).dtype == "float32"
    big = b.constant([1, 2**64 - 1], "uint64")
    assert big.tensor.data.tolist() == [1, 2**64 - 1]


def foreign_value():
    return nnkiln.Builder().input("other", "float32", ["m"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b, x: b.input("x", "int8", [1]), "already an input of this name"),
        (lambda b, x: b.input("v", "int8", [0]), "positive, or a name or -1"),
        (lambda b, x: b.input("v", "int8", ["w_1"]), "the name of an earlier -1"),
        (lambda b, x: b.input("v", "int8", ["n"], ranges={"m": (1, 2)}), "a range for 'm'"),
        (lambda b, x: b.input("v", "int8", ["batch"], ranges={"batch": (1, 2)}), "give it once"),
        (lambda b, x: b.output(x, "y"), "already an output of this name"),
        (lambda b, x: b.output(foreign_value()), "this Builder did not make"),
        (lambda b, x: b.pow(x, foreign_value()), "input exponent .* this Builder did not make"),
        (lambda b, x: b.constant(foreign_value().shape), "holds m; use only extents of this"),
        (lambda b, x: b.constant([[1], [1, 2]]), "a regular list"),
        (lambda b, x: b.constant(300, "int8"), "300, which int8 cannot hold"),
        (lambda b, x: b.constant(1e9, "float16"), "which float16 cannot hold"),
        (lambda b, x: b.pow(x), "got 1 input; it takes 2: x, exponent"),
        (lambda b, x: b.pow(x, "2"), "input exponent is '2'; it must be a number"),
        (lambda b, x: b.pow(x, 2, x=x), "input x is given by position and by name"),
        (lambda b, x: b.pow(x, 2, axis=0), "axis is not one of its parameters; it takes scale"),
        (lambda b, x: b.pow(x, [1, 2, 3]), r"operation 3 \(POW\): .* do not broadcast"),
        (lambda b, x: b.stack(x, x), "it takes one list, xs, and then keywords"),
        (lambda b, x: b.stack(x), "it must be a list"),
        (lambda b, x: b.stack([x, x], axis=0.5), "parameter axis is 0.5, which int64 cannot hold"),
    ],
)
def test_a_refused_call_changes_nothing(call, message):
    b = two_inputs()
    x = b.input("pair", "float32", [2])
    before = str(b.graph())
    with pytest.raises(nnkiln.Error, match=message) as caught:
        call(b, x)
    assert caught.value.code == ReturnCode.INVALID_PARAMETER
    assert str(b.graph()) == before


def test_a_model_needs_an_output():
    with pytest.raises(nnkiln.Error, match="no outputs") as caught:
        nnkiln.Builder().graph()
    assert caught.value.code == ReturnCode.OPERATION_FORBIDDEN


def test_quantisation_is_kept_or_refused_but_never_dropped():
    b, quant = nnkiln.Builder(), QuantParam(0.5, 3)
    x = b.input("x", "int8", [2], quant=quant)
    assert b.strided_slice(b.stack([x, x]), [0], [1], [1]).quant == quant
    assert b.shape(x).quant is None
    per_channel = b.input("channels", "int8", [2], quant=QuantParam([1, 2]))
    for call in (
        lambda: b.stack([x, b.constant([1, 2], "int8")]),
        lambda: b.stack([x, b.constant([1, 2], "int8", quant=QuantParam(0.25))]),
        lambda: b.strided_slice(per_channel, [0], [2], [-1]),
    ):
        with pytest.raises(nnkiln.Error, match="not supported") as caught:
            call()
        assert caught.value.code == ReturnCode.UNSUPPORTED
