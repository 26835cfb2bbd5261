"""The forms in which `run` takes and writes arrays, and in which shapes are given."""

from pathlib import Path

import numpy as np
import pytest

import nnkiln
from nnkiln.cli.options import parse_shapes
from nnkiln.runtime.description import TensorInfo
from nnkiln.runtime.feeds import converted
from small_models import model as small_model

from .networks import perceptron_answer, save

X = np.random.default_rng(1).standard_normal((5, 8))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    text = "g (int64[n] a, int64[n] b) => (int64[n] c, int64[n] d) { c = Sub(a, b)  d = Neg(a) }"
    path = save(small_model(text), tmp_path_factory.mktemp("pair") / "pair.onnx")
    nnkiln.compile(path, path.with_suffix(".so"))
    return path


@pytest.mark.parametrize("given", ["x.npy", "--inputs x.npy", "x.npz", "--inputs x.npz"])
def test_a_bare_array_of_doubles_in_and_a_bare_array_out(command, library, given):
    np.save("x.npy", X)
    np.savez("x.npz", X)
    result = command("run", library, *given.split(), "-o", "y.npy")
    assert "converted to float32, which rounds values" in result.stderr
    np.testing.assert_allclose(np.load("y.npy"), perceptron_answer(X), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("given", ["a.npy b.npy", "both.npz", "b.npy --inputs named.npz"])
def test_arrays_without_names_are_the_inputs_in_order(command, pair, given):
    a, b = np.int32([7, 9]), np.int32([1, 5])
    np.save("a.npy", a)
    np.save("b.npy", b)
    np.savez("both.npz", a, b)
    np.savez("named.npz", a=a)
    result = command("run", pair.with_suffix(".so"), *given.split(), "-o", "out.npz")
    assert "converted to int64, which changes no value" in result.stderr
    assert np.load("out.npz")["c"].tolist() == [6, 4]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.npy", 'the inputs left for them are "a", "b"'),
        ("a.npy a.npy -o a.npy", "one of the files to read"),
        ("-o out.npy", 'holds one array, and the outputs are "c", "d"'),
        ("--shape 3", "a shape without a name is for a model's only input"),
    ],
)
def test_what_is_ambiguous_is_refused(command, pair, arguments, message):
    np.save("a.npy", np.int64([1]))
    assert message in command("run", pair.with_suffix(".so"), *arguments.split(), status=1).stderr
    assert not Path("out.npy").exists()


@pytest.mark.parametrize(
    ("array", "dtype"),
    [
        (np.int64([2**31]), "int32"),
        (np.int64([-1]), "uint64"),
        (np.uint8([200]), "int8"),
        (np.int32([2**24 + 1]), "float32"),
        (np.int32([2]), "bool"),
        (np.float64([0.5]), "int64"),
        (np.float64([np.nan]), "int64"),
        (np.float32([1e5]), "float16"),
    ],
)
def test_no_value_is_lost_in_a_conversion(array, dtype):
    with pytest.raises(nnkiln.Error, match=f"does not fit the model's {dtype}"):
        converted(array, TensorInfo("x", np.dtype(dtype), (1,), ()))


@pytest.mark.parametrize(
    ("text", "name", "shape"),
    [
        *((text, "x", (1, 5)) for text in ("x=[1, 5]", "x=(1, 5)", "x:1x5", "x=1X5", "x:[1,5]")),
        *((text, "", (1, 5)) for text in ("1x5", "[1, 5]", "(1, 5)", "1X5", "[1x5]")),
        *((text, "x", (None, 5)) for text in ("x=-1x5", "x=?x5", "x=(None, 5)", "x=Nonex5")),
        ("input:0=1x5", "input:0", (1, 5)),
        ("input:0:1x5", "input:0", (1, 5)),
        ("x=1xMAX", "x", (1, "MAX")),
        ("x=[max_n]", "x", ("max_n",)),
        ("x=(5,)", "x", (5,)),
        ("x=", "x", ()),
        ("x=[]", "x", ()),
    ],
)
def test_spellings_of_a_shape(text, name, shape):
    assert parse_shapes([text]) == {name: shape}


@pytest.mark.parametrize("extent", [-1, "?", None])
def test_an_independent_extent_is_tied_to_no_other(pair, extent):
    a, b = nnkiln.inspect(pair, shapes={"a": [extent]}).inputs
    assert (a.shape, b.shape) == (("a_0",), ("n",))


def test_a_lone_input_needs_no_name(command, model, library):
    assert "[3, 8]" in command("run", library, "--shape", "(3, 8)").stdout
    assert nnkiln.inspect(model, shapes=(3, 8)).inputs[0].shape == (3, 8)
    assert nnkiln.verify(model, shapes=(None, 8)).input_shapes == {"x": (1, 8)}
