import json
import math

import numpy as np
import onnx
import pytest

import nnkiln
from nnkiln.compiler import driver
from nnkiln.tools.comparison import compare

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
