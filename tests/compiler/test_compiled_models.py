"""Whole ONNX models through `nnkiln.compile`: their answers, their kernels and their files."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx import numpy_helper

import nnkiln
from nnkiln.compiler.driver import read_graph
from nnkiln.compiler.passes.pipeline import simplify
from nnkiln.runtime.description import read_description
from nnkiln.toolchain.cache import cache_directory
from small_models import cnn, mlp, model, transformer_layer


def assert_agrees(source, path, *feeds):
    oracle = onnxruntime.InferenceSession(source.SerializeToString())
    with nnkiln.load(path) as network:
        for feed in feeds:
            (found,), (expected,) = network.run(feed), oracle.run(None, feed)
            limit = 1e-5 * np.abs(expected).max()
            np.testing.assert_allclose(found, expected, rtol=0, atol=limit, strict=True)


def kernel_of(path, name):
    """Return the last kernel that computes some of a node."""
    steps = read_description(path).steps
    return [step for step in steps if any(f'"{name}"' in text for text in step.sources)][-1]


FEED = {"x": np.linspace(-2, 2, 7 * 64, dtype="f").reshape(7, 64)}


def test_a_transformer_layer_at_many_lengths(tmp_path):
    source, rng, feeds = transformer_layer(), np.random.default_rng(0), []
    path = nnkiln.compile(source, tmp_path / "m.so")
    for length in *range(1, 35), 257, 512:
        ids = rng.integers(0, 50, (1 + length % 3, length))
        feeds.append({"ids": ids, "mask": (ids % 4 > 0).astype(np.int64)})
    assert_agrees(source, path, *feeds)
    assert kernel_of(path, "c0").schedule.startswith("attention")
    assert kernel_of(path, "q0") == kernel_of(path, "k1") == kernel_of(path, "v1")
    for first, last in ("q0", "q1"), ("c0", "c1"), ("o0", "o1"), ("f0", "f4"), ("f6", "f"):
        assert kernel_of(path, first) == kernel_of(path, last)
    for name in "q", "k", "v", "c":
        assert kernel_of(path, name).schedule.startswith(("matmul", "attention"))
    with nnkiln.load(path) as network, pytest.raises(nnkiln.Error, match=r'"embedded".* is 50'):
        network.run({"ids": np.array([[3, 50]]), "mask": np.array([[1, 1]])})


def test_a_cnn_stays_channels_last_and_folds_its_batch_norms(tmp_path):
    source = cnn()
    path = nnkiln.compile(source, tmp_path / "m.so")
    assert_agrees(
        source, path, {"x": np.random.default_rng(0).normal(size=(2, 3, 48, 48)).astype("f")}
    )
    operators = [node.operator.name for node in simplify(read_graph(source)).nodes]
    assert operators.count("transpose") == 1  # of the input
    assert "multiply" not in operators and "sqrt" not in operators
    for name, schedule in (
        ("a2", "conv3x3"),
        ("b", "winograd"),
        ("c", "depthwise"),
        ("d0", "conv1x1"),
    ):
        assert kernel_of(path, name).schedule.startswith(schedule)


def test_one_dimensional_convolutions_stay_channels_last(tmp_path):
    text = """line (float[2, 4, 50] x) => (float[2, 4, 50] y) {
        a = Conv<pads = [1, 1]>(x, up, bias)  b = Relu(a)  c = Conv(b, mix)  d = Add(b, c)
        y = Conv<pads = [2, 2], dilations = [2]>(d, down) }"""
    source = model(text, up=(16, 4, 3), bias=(16,), mix=(16, 16, 1), down=(4, 16, 3))
    path = nnkiln.compile(source, tmp_path / "m.so")
    assert_agrees(source, path, {"x": np.random.default_rng(0).normal(size=(2, 4, 50)).astype("f")})
    operators = [node.operator.name for node in simplify(read_graph(source)).nodes]
    assert operators.count("transpose") == 2  # of the input and of the output


@pytest.mark.slow
@pytest.mark.parametrize(("target", "machine"), [("x86-64-v4", "x86_64"), ("aarch64", "aarch64")])
def test_other_targets_build(tmp_path, target, machine):
    for source, shapes in (cnn(), None), (transformer_layer(), {"ids": (1, 9), "mask": (1, 9)}):
        path = nnkiln.compile(source, tmp_path / "m.so", target=target, shapes=shapes)
        description = read_description(path)
        assert (description.target, description.architecture) == (target, machine)


def test_a_changed_weight_gives_the_new_answer_at_the_same_path(tmp_path):
    old, new = mlp(), mlp()
    weight = numpy_helper.to_array(new.graph.initializer[2]).copy()
    weight[:, 3] += 1
    new.graph.initializer[2].CopyFrom(numpy_helper.from_array(weight, "w2"))
    with nnkiln.load(nnkiln.compile(old, tmp_path / "m.so")) as loaded:
        before = loaded.run(FEED)
        assert_agrees(new, nnkiln.compile(new, tmp_path / "m.so"), FEED)
        np.testing.assert_array_equal(loaded.run(FEED), before)


def test_a_failed_compile_leaves_the_previous_library(tmp_path):
    path = nnkiln.compile(mlp(), tmp_path / "m.so")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}

    def interrupt(stage, done, total):
        if stage == "link":
            raise KeyboardInterrupt

    with pytest.raises(nnkiln.Error, match='"d"'):
        nnkiln.compile(mlp(w2=(95, 5)), path)
    with pytest.raises(KeyboardInterrupt):
        nnkiln.compile(mlp(b1=np.ones(96, "f")), path, progress=interrupt)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_library_is_small_and_needs_only_libc(tmp_path):
    path = nnkiln.compile(mlp(), tmp_path / "m.so")
    weights = sum(len(weight.raw_data) for weight in mlp().graph.initializer)
    assert path.stat().st_size < weights + 100_000
    listing = subprocess.run(["ldd", path], capture_output=True, text=True, check=True).stdout
    needed = set(re.findall(r"(\w+)\.so\S* =>", listing))
    assert "libc" in needed and needed <= {"libc", "libm", "libpthread", "libdl"}


def test_the_c_example_runs_a_compiled_model(tmp_path):
    nnkiln.compile(mlp(), tmp_path / "model.so")
    example = Path(__file__).parents[2] / "examples/c/run_model.c"
    compiler = ["cc"] if shutil.which("cc") else [sys.executable, "-m", "ziglang", "cc"]
    subprocess.run([*compiler, "-I.", example, "./model.so", "-o", "run"], cwd=tmp_path, check=True)
    line = subprocess.check_output(["./run", "3"], cwd=tmp_path, text=True)
    oracle = onnxruntime.InferenceSession(mlp().SerializeToString())
    (expected,) = oracle.run(None, {"x": np.ones((3, 64), "f")})
    assert line.startswith("y [3, 5] ")
    np.testing.assert_allclose(np.array(line.split()[3:], float), expected.flat[:8], atol=1e-5)


def test_the_kernel_cache(tmp_path):
    def built_anew(source):
        reports = []
        path = nnkiln.compile(source, tmp_path / "m.so", progress=lambda *r: reports.append(r))
        assert_agrees(source, path, FEED)
        _, cached, total = next(report for report in reports if report[0] == "kernels")
        return total - cached

    built_anew(mlp())
    assert built_anew(mlp()) == 0
    assert built_anew(mlp(b2=np.ones(5, "f"))) == 0
    source = mlp(factor=np.float32(0.37))  # a lone number is part of the code
    assert built_anew(source) == 1
    key = kernel_of(tmp_path / "m.so", "c").kernel.split("_")[1]
    (entry,) = cache_directory().glob(f"kernels/{key}*")
    whole = entry.read_bytes()
    for damaged in whole[:-100], whole[:900] + bytes([whole[900] ^ 1]) + whole[901:]:
        entry.write_bytes(damaged)
        assert built_anew(source) == 1
    assert built_anew(source) == 0
