"""Describing a CPU and a toolchain, and what happens to a library on the wrong machine."""

import json
import os
import shlex
import shutil
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import nnkiln
from nnkiln.cli.app import app
from nnkiln.runtime.description import read_description
from nnkiln.runtime.elf import needs_musl
from nnkiln.runtime.errors import ReturnCode
from nnkiln.targets import qemu
from nnkiln.targets.catalog import resolve
from nnkiln.targets.custom import customize
from nnkiln.toolchain.cc import find_driver
from small_models import model

from .emulated import emulate, require_qemu, rv64

HERE = os.uname().machine
FOREIGN = "riscv64-v" if HERE == "aarch64" else "aarch64"
TABLE = np.random.default_rng(0).standard_normal((5, 19), "f")
IDS = {"ids": np.array([4, 0, 2])}


def lookup(table=TABLE):
    text = "m (int64[n] ids) => (float[n, 19] y) { rows = Gather(table, ids)  y = Mul(rows, rows) }"
    return model(text, table=table)


ANSWER = TABLE[IDS["ids"]] ** 2


def command(*arguments, status=0):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("target", "mcpu", "mattr", "like", "extra"),
    [
        ("aarch64", "cortex-a76", None, "aarch64-dotprod", ()),
        ("aarch64", None, "+v8.2a,dotprod, +fullfp16", "aarch64-dotprod", ()),
        ("aarch64-dotprod", "cortex-a53", None, "aarch64", ()),
        ("aarch64", "neoverse-v2", ["-fullfp16", "-dotprod"], "aarch64", ("i8mm",)),
        ("x86-64-v2", "haswell", None, "x86-64-v3", ()),
        ("x86-64-v2", "cascadelake", None, "x86-64-v4", ("avx512vnni",)),
        ("x86-64-v4", None, "-avx512f", "x86-64-v3", ()),
        ("riscv64-v", None, "+zba", "riscv64-v", ("zba",)),
    ],
)
def test_a_described_cpu(target, mcpu, mattr, like, extra):
    cpu, known = customize(resolve(target), mcpu, mattr), resolve(like)
    assert set(cpu.features) == {*known.features, *extra}
    assert (cpu.vector_bytes, cpu.vector_registers) == (known.vector_bytes, known.vector_registers)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("aarch64", {"mcpu": "cortex-a67"}, "no aarch64 processor 'cortex-a67'.*cortex-a76"),
        ("aarch64", {"mcpu": "?"}, "choose from .*neoverse-n1"),
        ("aarch64", {"mcpu": 76}, "mcpu is 76"),
        ("x86-64-v3", {"mcpu": "cortex-a76"}, "is for aarch64, but .* is x86_64"),
        ("x86-64-v3", {"mcpu": "i686"}, "no x86_64 processor 'i686'"),
        ("riscv64-v", {"mcpu": "rocket-rv32"}, "no riscv64 processor"),
        ("aarch64", {"mattr": "+dotprd"}, "no aarch64 feature 'dotprd'; did you mean dotprod"),
        ("aarch64", {"mattr": "+avx2"}, "'avx2' is for x86_64"),
        ("aarch64", {"mattr": "-neon"}, "needs neon"),
        ("aarch64", {"mattr": 3}, "mattr is 3"),
        ("aarch64", {"cc": "no-such-cc"}, "cannot find the C compiler 'no-such-cc'"),
        ("aarch64", {"cc": " "}, "give a C compiler's command"),
        ("aarch64", {"cc": "false"}, "false` ended with status 1"),
        (FOREIGN, {"cc": "gcc"}, f"'gcc' builds for {HERE}"),
    ],
)
def test_a_bad_description_is_refused(target, options, message, tmp_path):
    with pytest.raises(nnkiln.Error, match=message):
        nnkiln.compile(lookup(), tmp_path / "m.so", target=target, **options)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "mattr", "lesser", "feature", "enough"),
    [
        ("aarch64-dotprod", None, "cortex-a53", "fullfp16", "neoverse-n1"),
        ("aarch64", "+dotprod", "a64fx", "dotprod", "cortex-a76"),
        ("aarch64-ohos", "+dotprod", "cortex-a72", "dotprod", "cortex-a76"),
        ("riscv64-v", None, "sifive-u54", "v", rv64(512)),
        ("riscv64-v", "+zvl256b", rv64(128), "zvl256b", rv64(256)),
        ("x86-64-v2", None, "Conroe", "cx16|sse4.1", "Nehalem"),
        ("x86-64-v3", None, "Nehalem", "movbe", "Haswell"),
        ("x86-64-v3", None, "Haswell,-xsave", "xsave", None),
        ("x86-64-v3", None, "Haswell,-fma", "fma", None),
        ("x86-64-v4", None, "Haswell", "avx512f", None),
    ],
)
def test_a_missing_feature_is_named(target, mattr, lesser, feature, enough, tmp_path, monkeypatch):
    require_qemu(target, monkeypatch)
    path = nnkiln.compile(lookup(), tmp_path / "m.so", target=target, mattr=mattr)
    assert needs_musl(path) == (target == "aarch64-ohos")
    with pytest.raises(nnkiln.Error, match=f"this CPU lacks ({feature}), .*{target}") as caught:
        emulate(path, IDS, lesser)
    assert caught.value.code == ReturnCode.UNSUPPORTED
    if enough:
        np.testing.assert_array_equal(emulate(path, IDS, enough)[0], ANSWER)


@pytest.fixture
def foreign(tmp_path, monkeypatch):
    """A model and its library, in the present folder."""
    monkeypatch.chdir(tmp_path)
    onnx.save(lookup(), "m.onnx")
    np.savez("in.npz", **IDS)
    feature = "+dotprod" if FOREIGN == "aarch64" else "+zvl256b"
    report = command("compile", "m.onnx", "--target", FOREIGN, "--mattr", feature)
    assert report["target"] == f"{FOREIGN} {feature}"
    return read_description("m.so").architecture


def test_load_names_both_architectures(foreign):
    with pytest.raises(nnkiln.Error, match=f"for {foreign}, but this machine is {HERE}") as caught:
        nnkiln.load("m.so")
    assert caught.value.code == ReturnCode.UNSUPPORTED


def test_run_and_verify_emulate(foreign, monkeypatch):
    require_qemu(FOREIGN, monkeypatch)
    command("run", "m.so", "--inputs", "in.npz", "-o", "out.npz")
    np.testing.assert_array_equal(np.load("out.npz")["y"], ANSWER)
    assert command("verify", "m.onnx", "m.so", "--inputs", "in.npz")["passed"]
    assert command("verify", "m.onnx", "--target", FOREIGN, "--inputs", "in.npz")["passed"]

    onnx.save(lookup(TABLE + 1), "other.onnx")
    report = command("verify", "other.onnx", "m.so", "--inputs", "in.npz", status=1)
    assert "agrees when it is compiled anew" in report["explanation"]

    np.savez("in.npz", ids=np.array([1, 7]))
    error = command("run", "m.so", "--inputs", "in.npz", status=1)["error"]
    assert '"rows"' in error["message"] and error["code"] == "FAILED"
    np.savez("in.npz", ids=np.zeros(0, np.int64))
    assert command("run", "m.so", "--inputs", "in.npz")["outputs"][0]["shape"] == [0, 19]

    monkeypatch.setenv("QEMU_CPU", "no-such-cpu")
    assert "no-such-cpu" in command("run", "m.so", status=1)["error"]["message"]


def test_without_qemu_the_error_says_what_to_install(foreign, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(qemu._MACHINES, foreign, replace(qemu._MACHINES[foreign], glibc_loader="?"))
    error = command("run", "m.so", status=1)["error"]
    assert error["code"] == "UNSUPPORTED"
    assert f"qemu-{foreign}" in error["message"]
    assert "apt install qemu-user libc6-" in error["message"]


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no system C compiler")
def test_the_systems_compiler_links(tmp_path):
    folder = tmp_path / "a, b"
    folder.mkdir()
    path = nnkiln.compile(lookup(), folder / "m.so", cc="cc -Wl,-soname,by-cc")
    assert b"by-cc" in path.read_bytes()
    with nnkiln.load(path) as network:
        np.testing.assert_array_equal(network.run(IDS)[0], ANSWER)


def test_a_clang_is_told_the_triple():
    clang = shlex.join([sys.executable, "-m", "ziglang", "clang"])
    assert find_driver(clang, resolve(FOREIGN))[-1] == f"--target={resolve(FOREIGN).triple}"
