"""`verify --expected` holds any model to arrays that were stored."""

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import nnkiln
from nnkiln.cli.app import app
from small_models import model

A, B = np.float32([[1, 2, 3]]), np.int8([100, -50])
INPUTS, OUTPUTS = {"a": A, "b": B}, {"y": -A, "z": np.int8([100, 50])}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    path = tmp_path_factory.mktemp("stored") / "model.onnx"
    text = "g (float[n, 3] a, int8[2] b) => (float[n, 3] y, int8[2] z) { y = Neg(a) z = Abs(b) }"
    onnx.save(model(text), path)
    return path, nnkiln.compile(path, path.with_suffix(".so"))


def test_arrays_go_by_name_or_by_position(files, tmp_path):
    assert nnkiln.verify(files[0], expected=INPUTS | OUTPUTS).passed
    np.savez(tmp_path / "numbered.npz", in0=A, in1=B, out0=OUTPUTS["y"], out1=OUTPUTS["z"])
    assert nnkiln.verify(files[1], expected=tmp_path / "numbered.npz").input_shapes["a"] == (1, 3)
    np.savez(tmp_path / "bare.npz", *OUTPUTS.values())
    assert nnkiln.verify(*files, inputs=INPUTS, expected=tmp_path / "bare.npz").passed
    assert not nnkiln.verify(*files, inputs={"a": -A}, expected=INPUTS | OUTPUTS).passed


def test_a_difference_fails_the_command(files, tmp_path):
    np.savez(tmp_path / "off.npz", **INPUTS, y=np.float32([[-1, -2.01, -3]]), z=np.int8([100, 51]))
    words = ["verify", *map(str, files), "--expected", str(tmp_path / "off.npz")]
    result = CliRunner().invoke(app, words)
    assert result.exit_code == 1
    assert 'output "y" is -2.0 at [0, 1], but should be -2.01' in " ".join(result.output.split())
    assert CliRunner().invoke(app, [*words, "--tolerance", "0.005"]).exit_code == 1  # for z
    assert CliRunner().invoke(app, [*words, "--tolerance", "0.02"]).exit_code == 0


@pytest.mark.parametrize(
    ("expected", "words"),
    [
        (INPUTS | {"y": -A}, 'lacks the output "z"'),
        (INPUTS | OUTPUTS | {"out2": A}, 'holds "out2", which the model lacks'),
        (INPUTS | OUTPUTS | {"y": "text"}, "it must hold numbers"),
        ([A], "expected is a list"),
        ("absent.npz", "cannot read absent.npz"),
    ],
)
def test_arrays_that_do_not_fit(files, expected, words):
    with pytest.raises(nnkiln.Error, match=words):
        nnkiln.verify(*files, expected=expected)


def test_random_inputs_come_with_a_warning(files):
    with pytest.warns(UserWarning, match='lacks "a", so random data'):
        result = nnkiln.verify(*files, expected={"b": B} | OUTPUTS)
    assert [output.problem is None for output in result.outputs] == [False, True]
