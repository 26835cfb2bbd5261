import json
import runpy
import subprocess
import sys
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest

import nnkiln
from nnkiln.tools import timing

from .networks import WEIGHTS, perceptron, save, single

ROOT = Path(__file__).resolve().parents[2]


def test_engines_take_turns_and_each_block_follows_a_rest(monkeypatch):
    events = []
    monkeypatch.setattr(timing.time, "sleep", lambda seconds: events.append("."))
    calls = {name: lambda name=name: events.append(name) for name in "abc"}
    timings = timing.time_interleaved(calls, 1e-9, blocks=2)
    assert "".join(event for event, _ in groupby(events)) == ".a.b.c.b.c.a"
    assert 4 <= timings["a"].calls <= events.count("a") - 2  # a warm-up is not counted


@pytest.mark.slow
def test_the_suite_goes_on_after_a_refusal(tmp_path):
    for name, model in {"odd": single("Odd", domain="com.example"), "net": perceptron()}.items():
        save(model, tmp_path / f"{name}.onnx")
        np.savez(tmp_path / f"{name}.inputs.npz", x=np.ones((2, 8), np.float32))
    options = ["--models-dir", tmp_path, "--output", tmp_path, "--chart", tmp_path / "chart.svg"]
    options += ["--seconds", "0.01", "--threads", "1", "--against", "onnxruntime"]
    command = [sys.executable, "-m", "benchmarks", "odd", "net", *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    results = json.loads((tmp_path / "results.json").read_text())
    refused, timed = results["speed"]
    assert (refused["status"], timed["status"]) == ("refused", "timed")
    assert results["geometric_means"][0]["speedup"] == pytest.approx(timed["speedup"])
    assert "| net | 1 |" in done.stdout and "- odd: refused:" in done.stdout
    assert "<svg" in (tmp_path / "chart.svg").read_text()


def test_a_wrong_answer_is_not_timed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.speed import measure_speed
    from benchmarks.suite import Model

    save(perceptron(), tmp_path / "net.onnx")
    np.savez(tmp_path / "net.inputs.npz", x=np.ones((2, 8), np.float32))
    other = nnkiln.compile(perceptron(WEIGHTS * np.float32(1.01)), tmp_path / "other.so")
    (row,) = measure_speed(Model("net"), tmp_path, other, [1], ["onnxruntime"], 0.01)
    assert (row.status, row.timings, row.speedup) == ("wrong", {}, None)


def test_the_demo_network_is_compiled_correctly(tmp_path):
    model = runpy.run_path(str(ROOT / "examples" / "small_convnet.py"))["small_convnet"]()
    assert nnkiln.verify(save(model, tmp_path / "convnet.onnx")).passed
