"""Every command and call that takes a model takes a .ms file."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

import nnkiln
from mindspore_files import RELU, File
from nnkiln import nnrt
from nnkiln.cli.app import app


@pytest.fixture
def model(tmp_path):
    f = File()
    x, w = f.input((3, 16), name="x"), f.constant((16, 8))
    y = f.case("MatMulFusion", [x, w], (x.value @ w.value).clip(0), activation_type=RELU)
    np.savez(tmp_path / "model.npz", in0=x.value, out0=y.value)
    return f.save(tmp_path / "model.ms")


def command(*words, status=0):
    result = CliRunner().invoke(app, [*map(str, words), "--json"])
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def test_commands(model):
    library, stored = model.with_suffix(".so"), model.with_suffix(".npz")
    command("compile", model, "-o", library)
    assert command("verify", model, library, "--expected", stored)["passed"]
    facts = command("inspect", model)
    assert (facts["format"], facts["operators"]) == ("MindSpore Lite", {"MatMulFusion": 1})
    assert facts["outputs"][0]["shape"] == [3, 8]
    assert command("bench", model, "--seconds", 0.01)["timings"]["nnkiln"]["calls"] > 0
    assert "MatMulFusion#0" in json.dumps(command("profile", model, "--seconds", 0.01))


def test_no_other_engine_runs_it(model):
    assert "--expected FILE.npz" in command("verify", model, status=1)["error"]["message"]
    refused = command("bench", model, "--against", "onnxruntime", status=1)
    assert "time it alone" in refused["error"]["message"]


def test_nnrt_and_relax(model):
    stored = np.load(model.with_suffix(".npz"))
    (y,) = nnrt.Executor(nnrt.Compilation(model).build()).run_sync([stored["in0"]])
    np.testing.assert_allclose(y, stored["out0"], atol=1e-5)
    assert 'R.Tensor((3, 8), dtype="float32")' in nnkiln.to_relax(model).script()


@pytest.mark.slow
def test_tuning(model):
    records = model.with_suffix(".jsonl")
    command("tune", model, "--records", records, "--seconds", 0.5)
    assert nnkiln.verify(model, expected=model.with_suffix(".npz"), records=records).passed
