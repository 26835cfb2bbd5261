"""A library whose extents and steps depend on data, as each of its users meets it."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import parser

import nnkiln
from nnkiln import nnrt
from nnkiln.runtime.drivers import accelerators

HEADER = '<ir_version: 10, opset_import: ["": 21]>'
POSITIVES = f"""{HEADER}
g (float[n] x) => (float[n] doubled, float[?] found) <float zero = {{0}}> {{
    doubled = Add (x, x)
    is_positive = Greater (x, zero)
    found = Compress (x, is_positive)
}}"""
# A product before a loop, one inside it, and one in a branch that the inputs below do not take.
LOOPING = f"""{HEADER}
g (float[n,16] x, float[16,16] w, bool[n] keep, int64 turns, bool p)
    => (float[?,16] y, float[?,?,16] all)
{{
    kept = Compress <axis = 0> (x, keep)
    first = MatMul (kept, w)
    last, all = Loop (turns, "", first) <body = b (int64 i, bool c, float[?,16] u) => (
        bool c1, float[?,16] u1, float[?,16] row
    ) {{ c1 = Identity (c)  row = MatMul (u, w)  u1 = Tanh (row) }}>
    y = If (p) <
        then_branch = t () => (float[?,16] t0) {{ one = Gather (x, turns)  t0 = Mul (x, one) }},
        else_branch = e () => (float[?,16] e0) {{ e0 = Add (last, first) }}>
}}"""


def looping_case(rows, turns):
    rng = np.random.default_rng(rows)
    x, w = rng.standard_normal((rows, 16), np.float32), rng.standard_normal((16, 16), np.float32)
    keep, w = np.arange(rows) % 3 > 0, w / 4
    last = first = x[keep] @ w
    stacked = np.zeros((turns, *first.shape), np.float32)
    for turn in range(turns):
        stacked[turn] = last @ w
        last = np.tanh(stacked[turn])
    feed = {"x": x, "w": w, "keep": keep, "turns": np.array(turns), "p": np.array(False)}
    return feed, [last + first, stacked]


@pytest.fixture(scope="module")
def positives(tmp_path_factory):
    return nnkiln.compile(parser.parse_model(POSITIVES), tmp_path_factory.mktemp("p") / "model.so")


@pytest.fixture
def looping(tmp_path):
    onnx.save(parser.parse_model(LOOPING), tmp_path / "looping.onnx")
    return tmp_path / "looping.onnx"


@pytest.mark.skipif(not shutil.which("cc"), reason="cc is not installed")
def test_from_c(positives, tmp_path):
    source = Path(__file__).with_name("unforeseen.c")
    subprocess.run(
        ["cc", "-I", positives.parent, source, positives, "-o", tmp_path / "main"], check=True
    )
    done = subprocess.run([tmp_path / "main"], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")


def test_from_python(positives):
    x, doubled, room = np.float32([1, -2, 3]), np.zeros(3, np.float32), np.zeros(9, np.float32)
    with nnkiln.load(positives) as net:
        _, first = net.run([x])
        _, second = net.run([-x], [doubled, room])
        assert (first.tolist(), second.tolist(), room[0], doubled[1]) == ([1, 3], [2], 2, 4)
        assert net.extents([x]) == {"n": 3, net.outputs[1].shape[0]: 2}
        with pytest.raises(nnkiln.Error, match=r"float32 \[2\]"):
            net.run([x], [doubled, room[:1]])


def test_from_an_executor(positives):
    executor = nnrt.Executor(nnrt.Compilation.from_library(positives))
    assert executor.output_shape(1) == (-1,)
    with pytest.raises(nnkiln.Error):
        executor.run_sync([np.float32([1, -2, 3])], [np.zeros(3, "f"), np.zeros(1, "f")])
    assert executor.output_shape(1) == (2,)


def test_to_relax_names_the_node():
    with pytest.raises(nnkiln.Error, match=r"\(Compress\): data decides"):
        nnkiln.to_relax(parser.parse_model(POSITIVES))


def test_verify_and_profile(looping, tmp_path):
    feed, _ = looping_case(9, 3)
    library = nnkiln.compile(looping, tmp_path / "model.so")
    assert nnkiln.verify(looping, library, inputs=feed).passed
    kernels = nnkiln.profile(library, inputs=feed, seconds=0.01, trace=tmp_path / "t.json").kernels
    kernels.sort(key=lambda kernel: kernel.flops)  # a product's operand is packed first
    by_source = {source: kernel for kernel in kernels for source in kernel.sources}
    first, row = (by_source[f'node "{name}" (MatMul)'] for name in ("first", "row"))
    assert (first.shape, first.flops, row.gflops) == ((6, 16), 6 * 512, None)
    assert 'node "t0" (Mul)' not in by_source


def test_tuning_uses_the_extents_of_a_real_run(looping, tmp_path):
    report = nnkiln.tune(looping, tmp_path / "records", 1, inputs=looping_case(90, 3)[0], threads=1)
    products = [kernel.shape for kernel in report.kernels if "dot" in kernel.problem]
    assert set(products) == {(60, 16)} and not report.failures


@pytest.mark.skipif(all(x.api != "opencl" for x in accelerators()), reason="no OpenCL device")
def test_on_a_gpu(looping, tmp_path):
    with nnkiln.load(nnkiln.compile(looping, tmp_path / "model.so", target="opencl")) as net:
        assert any(step.repeats and step.place == "device" for step in net.description.steps)
        for rows, turns in (5, 2), (9000, 3), (1, 2), (7, 0):
            feed, expected = looping_case(rows, turns)
            for ours, theirs in zip(net.run(feed), expected, strict=True):
                np.testing.assert_allclose(ours, theirs, atol=1e-4, strict=True)
        with pytest.raises(nnkiln.Error, match="out of range"):
            net.run({**feed, "turns": np.array(7), "p": np.array(True)})
