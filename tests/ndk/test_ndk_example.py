"""examples/c/nnrt_classifier.c, here and on an emulated device."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import nnkiln
from nnkiln import nnrt
from nnkiln.nnrt import ReturnCode
from nnkiln.runtime.description import read_description
from nnkiln.targets.qemu import find_qemu
from targets.emulated import require_qemu

from .programs import link, run

EXAMPLE = Path(__file__).parents[2] / "examples" / "c" / "nnrt_classifier.c"
DEVICE = "aarch64-ohos"
FILE = "model.nnkiln-cache"
WEIGHTS = np.float32([[0.5, -1, 0.25, 0], [-0.5, 0.75, 0, 0.25], [0.25, 0.25, -0.5, 1]])
BIAS = np.float32([0.5, 0, -0.25])
SAMPLES = np.float32([[1, 2, 3, 4], [2, -1, 0.5, 0]])


def assert_classifies(done):
    assert (done.returncode, done.stderr) == (0, "")
    powers = np.exp(np.maximum(SAMPLES @ WEIGHTS.T + BIAS, 0))
    expected = (powers / powers.sum(1, keepdims=True)).ravel()
    lines = dict(line.split(":") for line in done.stdout.splitlines())
    assert list(lines) == ["from the model", "from the cache"]
    for line in lines.values():
        np.testing.assert_allclose(np.float64(line.split()), expected, atol=1e-6)


def classifier():
    b = nnkiln.Builder()
    x = b.input("features", "float32", ("batch", 4))
    b.output(b.softmax(b.relu(b.full_connection(x, WEIGHTS, BIAS)), axis=1))
    return b


@pytest.fixture(scope="module")
def program(ndk, tmp_path_factory):
    return link(EXAMPLE, ndk, tmp_path_factory.mktemp("example") / "classifier", "-std=c99")


@pytest.mark.slow
def test_it_compiles_once_and_then_needs_no_compiler(program, tmp_path):
    alone = {"NNKILN_COMPILER": "none"}
    assert run(program, tmp_path, env=alone).returncode == ReturnCode.UNSUPPORTED
    assert_classifies(run(program, tmp_path))
    assert_classifies(run(program, tmp_path, env=alone))

    (tmp_path / FILE).unlink()
    again = run(program, tmp_path, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    assert again.returncode == 0 and "c_api.serving" in again.stderr and "tvm" not in again.stderr


@pytest.mark.slow
def test_on_a_device_from_a_cache_made_here(program, tmp_path, monkeypatch):
    require_qemu(DEVICE, monkeypatch)
    zig = (sys.executable, "-m", "ziglang", "cc", "-target", "aarch64-linux-musl")
    for name in "ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR":
        monkeypatch.setenv(name, str(tmp_path / "zig"))
    theirs = nnkiln.ndk(tmp_path / "ndk", target=DEVICE)
    options = "-O2", "-dynamic", "-rtlib=none"
    foreign = link(EXAMPLE, theirs, tmp_path / "classifier", *options, compiler=zig)
    here, there = tmp_path / "here", tmp_path / "there"
    here.mkdir()
    there.mkdir()

    def on_device():
        qemu = find_qemu("aarch64", is_musl=True).command
        return run(*qemu, foreign, there, env={"PATH": str(there)})

    refused = on_device()
    assert refused.returncode == ReturnCode.UNSUPPORTED
    assert (
        f"(nnkiln is not on PATH); run this program with NNKILN_TARGET={DEVICE}" in refused.stderr
    )

    assert_classifies(run(program, here, env={**os.environ, "NNKILN_TARGET": DEVICE}))
    shutil.copy(here / "host.nnkiln-cache", there / FILE)
    assert "it is for another architecture" in on_device().stderr
    shutil.copy(here / FILE, there / FILE)
    assert_classifies(on_device())

    (there / FILE).unlink()
    nnrt.Compilation(classifier(), target=DEVICE, cache_dir=there, cache_version=1).build()
    assert_classifies(on_device())


def test_a_compilation_for_another_target(tmp_path):
    other = "riscv64-v" if os.uname().machine == "aarch64" else DEVICE
    made = nnrt.Compilation(classifier(), target=other, cache_dir=tmp_path).build()
    assert made.to_bytes() == (tmp_path / FILE).read_bytes()
    (tmp_path / "model.so").write_bytes(made.to_bytes()[64:])
    assert read_description(tmp_path / "model.so").target == other
    assert nnrt.Compilation(classifier(), target=other, cache_dir=tmp_path).build().from_cache
    with pytest.raises(nnkiln.Error, match=other.partition("-")[0]):
        nnrt.Executor(made)
    for target, message in [
        ("x86-64-v2", f"is for the target '{other}', not 'x86-64-v2'"),
        ("cuda", "is an accelerator"),
        (3, "it must be a name"),
    ]:
        with pytest.raises(nnkiln.Error, match=message):
            nnrt.Compilation(target=target, cache_dir=tmp_path).build()
