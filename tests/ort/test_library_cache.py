"""A session compiles once for each model, and never runs another model's library."""

import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

import nnkiln
from nnkiln.ort import compiling, libraries
from nnkiln.toolchain import cache, library_cache
from small_models import model

ONES = np.ones(300, "f")


def scaling(factor):
    text = "g (float[300] x) => (float[300] y) { y = Mul(x, w) }"
    return model(text, w=np.linspace(factor, factor + 1, 300, dtype="f"))


def factor_of(path):
    return nnkiln.InferenceSession(path).run(None, {"x": ONES})[0][0]


@pytest.fixture
def compiles(monkeypatch):
    """Forgets earlier libraries and keeps the kernels, which would take seconds to build again."""
    monkeypatch.setattr(libraries, "SOURCE_DIGEST", os.urandom(8))
    # An operator that another test has registered would turn the cache off.
    monkeypatch.setattr(libraries, "_CUSTOM_OPERATORS", "none")
    calls, compile_request = [], compiling.compile_request
    monkeypatch.setattr(
        compiling, "compile_request", lambda *a: calls.append(a) or compile_request(*a)
    )
    return calls


@pytest.mark.parametrize("external", [False, True])
def test_the_content_decides_and_not_the_name_or_the_time(
    tmp_path, compiles, monkeypatch, external
):
    monkeypatch.setattr(library_cache, "_SETTLED_NANOSECONDS", 0)

    def save(factor, folder):
        shutil.rmtree(tmp_path / folder, ignore_errors=True)
        (tmp_path / folder).mkdir()
        path = tmp_path / folder / "model.onnx"
        onnx.save(scaling(factor), path, save_as_external_data=external, location="w.bin")
        for file in path.parent.iterdir():
            os.utime(file, (1, 1))
        return path

    assert [factor_of(save(2, "a")), factor_of(save(2, "b")), len(compiles)] == [2, 2, 1]
    assert [factor_of(save(3, "a")), factor_of(save(2, "a")), len(compiles)] == [3, 2, 2]


def test_another_processor_or_nnkiln_compiles_again(compiles, monkeypatch):
    data = scaling(2).SerializeToString()
    factor_of(data)
    monkeypatch.setattr(libraries, "host_identity", lambda: "another")
    factor_of(data)
    monkeypatch.setattr(libraries, "SOURCE_DIGEST", b"newer")
    assert [factor_of(data), factor_of(data), len(compiles)] == [2, 2, 3]


def test_a_damaged_library_is_built_again_and_a_touched_one_is_not(compiles, monkeypatch):
    kept, keep = [], library_cache.keep
    monkeypatch.setattr(library_cache, "keep", lambda *a: kept.append(keep(*a)) or kept[-1])
    data = scaling(2).SerializeToString()
    factor_of(data)
    os.utime(kept[0], (5, 5))  # as a copy of the cache has it
    assert [factor_of(data), len(compiles)] == [2, 1]
    content = kept[0].read_bytes()
    weights = onnx.load_from_string(data).graph.initializer[0].raw_data
    kept[0].unlink()
    kept[0].write_bytes(content.replace(weights, bytes(len(weights))))
    assert [factor_of(data), len(compiles)] == [2, 2]


def test_a_library_that_does_not_fit_still_runs(compiles, monkeypatch):
    monkeypatch.setattr(cache, "move_in", lambda *arguments: None)
    with pytest.warns(UserWarning, match="each process will compile it; see NNKILN_CACHE_SIZE"):
        assert factor_of(scaling(4).SerializeToString()) == 4


def test_processes_that_start_together_compile_once(tmp_path):
    onnx.save(scaling(float(np.random.default_rng().integers(10**6))), tmp_path / "model.onnx")
    program = """
import sys, numpy, nnkiln.onnxruntime as ort
(y,) = ort.InferenceSession("model.onnx").run(None, {"x": numpy.ones(300, "f")})
print(y[0], "tvm" in sys.modules, "onnx" in sys.modules)
"""
    options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    started = [subprocess.Popen([sys.executable, "-c", program], **options) for _ in range(3)]
    outputs, errors = zip(*(process.communicate(timeout=300) for process in started), strict=True)
    assert errors == ("", "", "")  # no progress bar either, with no terminal
    values, *imports = zip(*(text.split() for text in outputs), strict=True)
    assert len(set(values)) == 1
    assert list(map(sorted, imports)) == [["False", "False", "True"]] * 2
