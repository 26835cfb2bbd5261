"""Libraries, compilation caches and tuning records of each release open whole in this one."""

import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import nnkiln
from nnkiln import nnrt
from releases import RELEASES, unpack
from small_models import mlp, model

HERE = Path(__file__).parent

pytestmark = pytest.mark.slow


def convolution():
    text = """g (float[1, 24, 24, 16] x) => (float[1, 24, 24, 32] y) {
        a = Transpose<perm = [0, 3, 1, 2]>(x)  b = Conv<pads = [1, 1, 1, 1]>(a, w, bias)
        c = Relu(b)  y = Transpose<perm = [0, 2, 3, 1]>(c)
    }"""
    return model(text, w=(32, 16, 3, 3), bias=(32,))


MODELS = {"plain": (mlp, (300, 64)), "convolution": (convolution, (1, 24, 24, 16))}


@pytest.fixture(scope="module", params=RELEASES)
def stored(request, tmp_path_factory):
    source = unpack(request.param, tmp_path_factory.mktemp("release"))
    folder = tmp_path_factory.mktemp("stored")
    for name, (make, _) in MODELS.items():
        onnx.save(make(), folder / f"{name}.onnx")
    selecting = model("g (float[n] x) => (int64[1, k] at) { at = NonZero(x) }")
    onnx.save(selecting, folder / "selecting.onnx")
    environment = {**os.environ, "PYTHONPATH": str(source / ".dev")}
    subprocess.run(
        [sys.executable, HERE / "store_files.py", source], env=environment, cwd=folder, check=True
    )
    return folder


def assert_right(library, name="plain"):
    make, shape = MODELS[name]
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    with nnkiln.load(library, threads=2) as net:
        expected = ReferenceEvaluator(make()).run(None, {"x": x})
        # A Winograd kernel's error follows the largest result, which is about 10 here.
        atol = 1e-4 if name == "convolution" else 1e-5
        np.testing.assert_allclose(net.run([x]), expected, rtol=1e-4, atol=atol)


def test_libraries(stored):
    assert_right(stored / "plain.so")
    assert nnkiln.inspect(stored / "plain.so").steps
    if (stored / "selecting.so").exists():
        (at,) = nnkiln.load(stored / "selecting.so").run([np.float32([0, 5, 0, 7])])
        assert at.tolist() == [[1, 3]]


def test_compilation_caches(stored):
    for compilation in (
        nnrt.Compilation(cache_dir=stored / "cache", cache_version=3).build(),
        nnrt.Compilation.from_bytes((stored / "compilation.bin").read_bytes()),
    ):
        with nnrt.Executor(compilation) as executor:
            assert executor.run_sync([np.float32([[2, 3]])])[0].tolist() == [[4, 9]]


@pytest.mark.parametrize("name", MODELS)
def test_tuning_records(stored, name, tmp_path):
    """A real run may find no winner, so each of its trials is made one in turn."""
    path = stored / f"{name}.jsonl"
    if not path.exists():
        pytest.skip("this release had no tuner")
    trials = [json.loads(line) for line in path.read_text().splitlines()]
    trials = [trial for trial in trials if trial["changed"] and trial["verdict"] != "failed"]
    assert trials
    for trial in trials[:4]:
        records, reports = tmp_path / "won.jsonl", []
        records.write_text(json.dumps(trial | {"verdict": "won", "speedup": 2.0}))
        with warnings.catch_warnings(action="error", category=UserWarning):
            library = nnkiln.compile(
                stored / f"{name}.onnx",
                tmp_path / "tuned.so",
                records=records,
                progress=lambda *report, reports=reports: reports.append(report),
            )
        assert [done for stage, done, _ in reports if stage == "records"] == [1]
        assert_right(library, name)
