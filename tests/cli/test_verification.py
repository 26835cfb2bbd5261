import json
import math
import os
from dataclasses import replace

import numpy as np
import onnx
import pytest

import nnkiln
from nnkiln.compiler import driver
from nnkiln.compiler.codegen.records import Record, append_records, target_key
from nnkiln.runtime.description import read_description
from nnkiln.targets.catalog import resolve
from nnkiln.tools import bisection
from nnkiln.tools.comparison import compare
from small_models import model as small_model

from .networks import WEIGHTS, perceptron, save

NAN, INF = math.nan, math.inf


def with_wrong_layer(layer, folder):
    weights = WEIGHTS.copy()
    weights[layer] *= 1.01
    return save(perceptron(weights), folder / "wrong.onnx")


@pytest.mark.parametrize(
    ("found", "expected", "difference", "passes"),
    [
        ([100.0, 0.005], [100.0, 0.0], 5e-5, True),
        ([100.0, 0.02], [100.0, 0.0], 2e-4, False),
        ([NAN, INF, 1.0], [NAN, INF, 1.0], 0, True),
        ([INF, 2.0], [INF, 1.0], 1, False),
        ([NAN, 1.0], [1.0, NAN], INF, False),
        ([-INF], [INF], INF, False),
        ([1e-9], [0.0], INF, False),
        ([], [], 0, True),
        (2.0, 1.0, 1, False),
        ([[1.0]], [1.0], INF, False),
        ([1], [1.0], INF, False),
        ([2**60 + 1], [2**60], 0, False),
        ([True, True], [True, False], 1, False),
    ],
)
def test_comparison(found, expected, difference, passes):
    result = compare("y", np.array(found), np.array(expected))
    assert (result.difference, result.problem is None) == (pytest.approx(difference), passes)


def test_a_right_answer_passes(command, model, library):
    assert "passed" in command("verify", model, library).stdout
    result = json.loads(command("verify", model, "--output-names", "product1", "--json").stdout)
    assert result["passed"] and [output["name"] for output in result["outputs"]] == ["product1"]


def test_inner_values_of_a_model_with_external_weights(tmp_path):
    path = tmp_path / "split.onnx"
    onnx.save(perceptron(), path, save_as_external_data=True, size_threshold=0)
    assert nnkiln.verify(path, output_names=["hidden1"]).passed


@pytest.mark.parametrize("layer", range(3))
def test_a_miscompiled_node_is_named(command, model, tmp_path, monkeypatch, layer):
    wrong, read_graph = with_wrong_layer(layer, tmp_path), driver.read_graph
    monkeypatch.setattr(driver, "read_graph", lambda _, *rest: read_graph(wrong, *rest))
    result = command("verify", model, "--shape", "x=4x8", status=1)
    assert f'the first to differ is node "dense{layer}" (MatMul)' in result.stderr


def test_another_models_library_blames_no_node(model, tmp_path):
    other = nnkiln.compile(with_wrong_layer(0, tmp_path), tmp_path / "other.so")
    result = nnkiln.verify(model, other)
    assert (result.passed, result.node) == (False, None)
    assert "from another model" in result.explanation
    assert nnkiln.verify(model, other, tolerance=0.02).passed


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="it runs a library for x86-64")
def test_bisection_rebuilds_with_the_librarys_own_options(tmp_path, monkeypatch):
    """Only Winograd spreads a NaN, so a rebuild with the default would blame the convolution."""
    text = """g (float[n, 32, 24, 24] x) => (float[n, 32, 24, 24] y) {
        c = Conv<pads = [1, 1, 1, 1]>(x, w)  y = Mul(c, factor)
    }"""
    right, wrong = (
        save(small_model(text, w=(32, 32, 3, 3), factor=np.float32(n)), tmp_path / f"{n}.onnx")
        for n in (2, 3)
    )
    read_graph, seen = driver.read_graph, []

    def miscompile(_, options):
        seen.append(options)
        return read_graph(wrong, options)

    monkeypatch.setattr(driver, "read_graph", miscompile)
    options = {"winograd": False, "shapes": {"x": [1, 32, 24, 24]}, "mattr": ["-fma"]}
    library = nnkiln.compile(right, tmp_path / "m.so", target="x86-64-v2", **options)
    x = np.random.default_rng(0).standard_normal((1, 32, 24, 24), np.float32)
    x[0, 0, 9, 9] = np.nan
    assert nnkiln.verify(right, library, inputs={"x": x}).node == "y"
    assert len(seen) > 2
    assert all(replace(x, output_names=None) == seen[0] for x in seen)


def test_bisection_follows_the_librarys_tuning_records(tmp_path, monkeypatch):
    text = "g (float[12, 24] x) => (float[12, 40] y) { y = MatMul(x, w) }"
    right = save(small_model(text, w=(24, 40)), tmp_path / "right.onnx")
    wrong = save(small_model(text, w=np.ones((24, 40), "f")), tmp_path / "wrong.onnx")
    host, records = resolve("host"), tmp_path / "records.jsonl"
    problem = "dot(float32[12,24], constant float32[24,40]) -> float32[12,40]"
    config = {"tile": f"2x{host.vector_bytes // 4}"}
    append_records(records, [Record(problem, target_key(host), 1, config, ("tile",), "won", 2, 1)])
    library = nnkiln.compile(wrong, tmp_path / "m.so", records=records)
    records.unlink()
    schedules, load = [], bisection.load_or_emulate

    def noting(path, threads):
        schedules.extend(step.schedule for step in read_description(path).steps)
        return load(path, threads)

    monkeypatch.setattr(bisection, "load_or_emulate", noting)
    assert not nnkiln.verify(right, library).passed
    assert len(schedules) == 1 and config["tile"] in schedules[0]


def test_the_phase_of_an_empty_bin_is_within_the_references_spread(tmp_path):
    """On a constant signal all bins but one are rounding error. A wrong magnitude still fails."""
    text = """g (float[1, 100, 1] x) => (float[1, 17, 11] phase, float[1, 17, 11] real)
    <int64 step = {5}, int64 length = {20}, int64 first = {0}, int64 second = {1}> {
        s = STFT(x, step, , length)
        r = Gather<axis = 3>(s, first)  i = Gather<axis = 3>(s, second)  real = Mul(r, gain)
        q = Div(i, r)  phase = Atan(q)
    }"""
    right, wrong = (
        save(small_model(text, gain=np.float32(n)), tmp_path / f"{n}.onnx") for n in (1.3, 1.31)
    )
    inputs = {"x": np.full((1, 100, 1), 0.7, "f")}
    with pytest.warns(UserWarning, match="rounding alone"):
        assert nnkiln.verify(right, inputs=inputs).passed
    result = nnkiln.verify(right, nnkiln.compile(wrong, tmp_path / "m.so"), inputs=inputs)
    assert [output.problem is None for output in result.outputs] == [True, False]
