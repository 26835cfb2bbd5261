"""The commands on a TFLite file, and the benchmark script."""

import json
import sys
import zipfile

import pytest
from typer.testing import CliRunner

import nnkiln
from nnkiln.cli.app import app
from nnkiln.compiler import driver
from tflite_files import RELU, File, options


def perceptron(wrong=None, dtype="float32"):
    """Three layers of one shape, and so one kernel. The weights of layer `wrong` are larger."""
    f = File()
    is_quantised = dtype == "int8"
    x = f.input((4, 8), dtype, (0.1, -5) if is_quantised else None, name="x")
    for layer in range(3):
        weights = f.draw((8, 8), dtype)
        if is_quantised:
            weight = f.constant(weights, dtype, (0.01 if layer == wrong else 0.005, 0))
        else:
            weight = f.constant(weights * (1.01 if layer == wrong else 1))
        table = options("FullyConnected", fused_activation_function=RELU)
        x = f.op("FULLY_CONNECTED", [x, weight, None], table, name=f"dense{layer}")
    f.output(x)
    return f.declare_shapes()


def command(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def answer(*arguments, status=0):
    return json.loads(command(*arguments, "--json", status=status).stdout)


def test_every_command_takes_a_file(tmp_path):
    model, library = perceptron().save(tmp_path / "model.TFLite"), tmp_path / "model.so"
    command("compile", model, "-o", library)
    assert "in LiteRT's" in command("verify", model, library).stdout
    assert answer("verify", model, "--output-names", "dense1")["passed"]
    timed = answer("bench", model, library, "--against", "litert", "--seconds", 0.001)
    assert list(timed["timings"]) == ["nnkiln", "litert"]
    assert "choose litert" in command("bench", model, "--against", "onnxruntime", status=1).stderr
    kernels = answer("profile", model, "--seconds", 0.001)["kernels"]
    assert 'node "dense2" (FULLY_CONNECTED)' in [name for k in kernels for name in k["sources"]]
    facts = answer("inspect", model)
    assert (facts["format"], facts["operators"]) == ("TFLite", {"FULLY_CONNECTED": 3})
    command("tune", model, "--records", tmp_path / "records.jsonl", "--seconds", 0.01)


def test_a_model_with_a_custom_operator_is_described_and_checked_up_to_it(tmp_path):
    f = perceptron()
    f.graph.outputs = [f.op("Warp", f.graph.outputs, name="warped")]
    model = f.save(tmp_path / "model.tflite")
    facts = answer("inspect", model, status=1)
    assert "Warp (a custom operator)" in facts["refusal"]
    assert facts["inputs"] == [{"name": "x", "dtype": "float32", "shape": [4, 8]}]
    assert nnkiln.verify(model, output_names=["dense2"]).passed


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_miscompiled_node_is_named(dtype, tmp_path, monkeypatch):
    model = perceptron(None, dtype).save(tmp_path / "model.tflite")
    assert nnkiln.verify(model).passed
    wrong, read_graph = perceptron(1, dtype).save(tmp_path / "wrong.tflite"), driver.read_graph
    monkeypatch.setattr(driver, "read_graph", lambda _, *rest: read_graph(wrong, *rest))
    assert 'differ is node "dense1" (FULLY_CONNECTED)' in command("verify", model, status=1).stderr


def test_a_rounding_that_the_format_leaves_open_passes(tmp_path):
    f = File()
    x = f.input((512,), "int8", (0.5, 0))
    halved = f.op("PRELU", [x, f.constant([1], "int8", (0.5, 0))], quant=(0.5, 0))
    f.output(halved, f.op("DEQUANTIZE", [halved], dtype="float32"))
    result = nnkiln.verify(f.declare_shapes().save(tmp_path / "model.tflite"))
    assert result.passed and all(output.difference > 1e-3 for output in result.outputs)


def test_the_benchmark_times_the_models_in_a_wheel(tmp_path, monkeypatch, capsys, request):
    monkeypatch.syspath_prepend(request.config.rootpath)
    from benchmarks.litert import main

    refused = perceptron()
    refused.output(refused.op("Warp", [0]))
    with zipfile.ZipFile(tmp_path / "models.whl", "w") as wheel:
        wheel.writestr("modules/face.tflite", perceptron().content())
        wheel.writestr("modules/hand.tflite", refused.content())
    arguments = [str(tmp_path / "models.whl"), "--threads", "1", "--seconds", "0.001"]
    monkeypatch.setattr(sys, "argv", ["litert", *arguments])
    main()
    printed = capsys.readouterr().out
    assert "| face |" in printed and "| hand |" not in printed and "Warp" in printed
