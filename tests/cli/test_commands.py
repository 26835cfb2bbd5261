import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

import nnkiln
from nnkiln.runtime.description import read_description

from .networks import floats, make, perceptron_answer, save, single

HOSTILE = "[bold]x[/nope]:smile:\x1b[2J\x9b\u202e"


def test_compile_then_run_from_file_to_file(command, model):
    written = json.loads(command("compile", model, "--json").stdout)
    assert (written["library"], written["header"]) == ("perceptron.so", "perceptron.h")
    x = np.random.default_rng(1).standard_normal((5, 8), np.float32)
    np.savez("in.npz", x=x)
    assert "[5, 8]" in command("run", "perceptron.so", "--inputs", "in.npz", "-o", "out").stdout
    np.testing.assert_allclose(np.load("out")["y"], perceptron_answer(x), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "expected"), [("x=3x8", [3, 8]), ("x=nx8", ["n", 8]), ("x=max_n,8", ["max_n", 8])]
)
def test_compile_takes_shapes_outputs_and_a_dump_folder(command, model, shape, expected):
    options = "--shape", shape, "--output-names", "hidden0,y", "--dump", "stages"
    command("compile", model, "-o", "m.so", *options)
    facts = json.loads(command("inspect", "m.so", "--json").stdout)
    outputs = [(port["name"], port["shape"]) for port in facts["outputs"]]
    assert outputs == [("hidden0", expected), ("y", expected)]
    assert {".txt", ".tir", ".s"} <= {path.suffix for path in Path("stages").iterdir()}


def test_random_inputs_follow_the_seed_and_the_shape(command, library):
    runs = [
        json.loads(command("run", library, "--shape", "x=7x8", "--seed", seed, "--json").stdout)
        for seed in (1, 1, 2)
    ]
    assert runs[0] == runs[1] != runs[2]
    assert runs[0]["outputs"][0]["shape"] == [7, 8]


def test_bench_reports_the_ratio_to_the_fastest_peer(command, model, library):
    options = "--against", "onnxruntime,openvino", "--threads", 1, "--seconds", 0.01, "--json"
    result = json.loads(command("bench", model, library, *options).stdout)
    medians = {name: timing["median_ms"] for name, timing in result["timings"].items()}
    assert list(medians) == ["nnkiln", "onnxruntime", "openvino"]
    fastest = min(medians["onnxruntime"], medians["openvino"])
    assert result["speedup"] == pytest.approx(fastest / medians["nnkiln"])
    assert sys.modules["openvino_telemetry"] is None


def test_profile_accounts_for_every_step_and_writes_a_trace(command, library):
    options = "--shape", "x=5x8", "--seconds", 0.01, "--threads", 1
    result = json.loads(command("profile", library, *options, "--trace", "t.json", "--json").stdout)
    kernels, steps = result["kernels"], nnkiln.load(library).description.steps
    assert sorted(kernel["step"] for kernel in kernels) == list(range(len(steps)))
    assert kernels == sorted(kernels, key=lambda kernel: -kernel["median_ms"])
    assert sum(kernel["share"] for kernel in kernels) == pytest.approx(1)
    assert sum(kernel["flops"] for kernel in kernels) == 3 * 2 * 5 * 8 * 8
    for kernel in (kernel for kernel in kernels if kernel["gflops"]):
        assert kernel["gflops"] == pytest.approx(kernel["flops"] / kernel["median_ms"] / 1e6)
        assert kernel["share_of_peak"] == pytest.approx(kernel["gflops"] / result["peak_gflops"])
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    assert [event["args"]["kernel"] for event in events] == [step.kernel for step in steps]
    assert '"dense1" (MatMul)' in command("profile", library, *options).stdout


def test_inspect_describes_a_model_even_if_it_is_refused(command, model):
    facts = json.loads(command("inspect", model, "--json").stdout)
    assert facts["operators"] == {"MatMul": 3, "Relu": 3}
    assert facts["outputs"] == [{"name": "y", "dtype": "float32", "shape": ["batch", 8]}]
    result = command("inspect", save(single("Odd", domain="com.example"), "odd.onnx"), status=1)
    assert "float32" in result.stdout and "Odd" in result.stderr


def test_every_listed_target_is_in_the_table(command):
    names = [target["name"] for target in json.loads(command("targets", "--json").stdout)]
    assert {"host", "x86-64-v3", "aarch64"} <= set(names)
    assert [line.split()[0] for line in command("targets").stdout.splitlines()[2:]] == names


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compile absent.onnx", "cannot read absent.onnx"),
        ("compile junk", "is not an ONNX model"),
        ("compile MODEL --target z80", "choose one of host"),
        ("run MODEL", "is not a library; make one with"),
        ("run junk.so", "cannot use junk.so"),
        ("run LIBRARY --inputs junk", "write it with numpy.savez"),
        ("run LIBRARY --inputs doubles.npz", 'input "x" has dtype float64'),
        ("run LIBRARY --inputs doubles.npz -o doubles.npz", "one of the files to read"),
        ("run LIBRARY --shape z=1x8", 'there is no input "z"'),
        ("run LIBRARY --shape x=1x9", "but the model takes [batch, 8]"),
        ("run LIBRARY --shape x=99999999999999999x8", "give a smaller shape"),
        ("run LIBRARY -o absent/out.npz", "cannot write absent/out.npz"),
        ("verify LIBRARY", "give the ONNX file before it"),
        ("verify MODEL MODEL", "is not a library"),
        ("bench LIBRARY --against onnxruntime", "give the ONNX file before it"),
        ("bench MODEL --against other", "choose from onnxruntime, openvino"),
        ("bench LIBRARY --seconds inf", "give a finite number"),
        ("profile LIBRARY --output-names hidden0", "is already compiled"),
    ],
)
def test_a_refusal_is_a_message_and_status_1(command, model, library, arguments, message):
    for name in ("junk", "junk.so"):
        Path(name).write_bytes(b"\xff" * 100)
    np.savez("doubles.npz", x=np.full((1, 8), 1e300))
    words = [{"MODEL": model, "LIBRARY": library}.get(word, word) for word in arguments.split()]
    result = command(*words, "--json", status=1)
    assert result.stderr.startswith("error: ") and message in result.stderr
    assert message in json.loads(result.stdout)["error"]["message"]


@pytest.mark.parametrize(
    "options",
    ["--shape =1x8", "--shape x=1xx8", "--shape x=-2x8", "--shape x=1 --shape x=2", "--threads 0"],
)
def test_wrong_usage_is_status_2(command, library, options):
    assert "Invalid value" in command("run", library, *options.split(), status=2).stderr


@pytest.mark.parametrize(("peer", "extra"), [("onnxruntime", "verify"), ("openvino", "bench")])
def test_a_missing_peer_names_its_extra(command, model, monkeypatch, peer, extra):
    monkeypatch.setitem(sys.modules, peer, None)
    assert f"nnkiln[{extra}]" in command("bench", model, "--against", peer, status=1).stderr


def test_a_models_names_are_printed_as_inert_text(command):
    command("compile", save(single("Relu", HOSTILE), "named.onnx"))
    refused = save(single(HOSTILE, domain="com.example"), "refused.onnx")
    texts = [command(name, "named.so").stdout for name in ("run", "inspect")]
    for text in (*texts, command("compile", refused, status=1).stderr):
        assert r"[bold]x[/nope]:smile:\x1b[2J\x9b\u202e" in text
        assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize("arguments", ["--help", "run @", "inspect @", "bench @ --seconds 0.01"])
def test_using_a_library_does_not_import_the_compiler(library, arguments):
    words = [library if word == "@" else word for word in arguments.split()]
    command = [sys.executable, "-X", "importtime", "-m", "nnkiln.cli", *words]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "numpy" in imported, done.stderr
    assert imported.isdisjoint({"tvm", "onnx", "onnxruntime", "nnkiln.compiler"})


def test_a_terminal_gets_a_progress_bar_and_json_stays_clean(library):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "nnkiln.cli", "bench", library, "--seconds", "0.01", "--json"]
    environment = os.environ | {"TERM": "xterm"}
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=terminal, env=environment, timeout=120
    )
    os.close(terminal)
    with os.fdopen(screen, "rb", buffering=0) as shown:
        assert b"timing" in shown.read(4096)
    assert list(json.loads(done.stdout)["timings"]) == ["nnkiln"]


def test_winograd_can_be_turned_off(command):
    node = helper.make_node("Conv", ["x", "w"], ["y"], pads=[1] * 4)
    image, weight = (1, 64, 32, 32), np.ones((64, 64, 3, 3), np.float32)
    save(make([node], [floats("x", *image)], [floats("y", *image)], w=weight), "convnet.onnx")
    for options, expected in ((), True), (("--no-winograd",), False):
        command("compile", "convnet.onnx", "-o", "m.so", *options)
        schedules = [step.schedule for step in read_description("m.so").steps]
        assert any("winograd" in schedule for schedule in schedules) == expected
