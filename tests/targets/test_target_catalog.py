import os
import re
from dataclasses import replace
from pathlib import Path

import pytest
import tvm
from tvm import te
from tvm.target import codegen

import nnkiln
from nnkiln.targets.catalog import names, resolve
from nnkiln.targets.features import PROBES, X86_64, X86_64_UNUSED
from nnkiln.targets.gpu import host_of
from nnkiln.targets.host import best_level, cache_sizes
from nnkiln.toolchain.cache import cache_directory


def llvm_features(options):
    return set(codegen.llvm_get_cpu_features(tvm.target.Target(options)))


def flags_of(name):
    return {X86_64[feature].flag for feature in resolve(name).features}


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(nnkiln.Error, match=r"'x86'.*host, x86-64, x86-64-v2, x86-64-v3, x86-64-v4"):
        resolve("x86")


@pytest.mark.parametrize("level", ["x86-64-v2", "x86-64-v3", "x86-64-v4"])
def test_a_level_has_the_features_that_llvm_gives_it(level):
    implied = llvm_features({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": level})
    assert set(resolve(level).features) == implied & {*X86_64, *X86_64_UNUSED}


@pytest.mark.parametrize("name", names())
def test_llvm_has_every_listed_feature(name, capfd):
    assert resolve(name).name == name
    cpu = host_of(resolve(name))
    assert set(cpu.features) <= llvm_features(cpu.llvm_options())
    assert "not a recognized" not in capfd.readouterr().err


def test_the_host_claims_only_what_linux_reports():
    host, flags = resolve("host"), Path("/proc/cpuinfo").read_text().split()
    assert host.architecture == os.uname().machine
    assert all(PROBES[host.architecture][name].flag in flags for name in host.features)


def test_a_hidden_feature_lowers_the_level():
    full = flags_of("x86-64-v4") | {"avx512_vnni"}
    assert "avx512vnni" in best_level("x86_64", full).features
    for hidden, level in [("avx512bw", "x86-64-v3"), ("fma", "x86-64-v2")]:
        assert best_level("x86_64", full - {hidden}) == replace(resolve(level), name="host")
    assert best_level("x86_64", set()).features == ("sse2",)
    assert best_level("aarch64", {"asimd", "asimddp"}).features == ("neon", "dotprod")


@pytest.mark.parametrize("mcpu", ["sapphirerapids", "diamondrapids", "znver5", "bdver4"])
@pytest.mark.parametrize("level", ["x86-64-v2", "x86-64-v3", "x86-64-v4"])
def test_a_processors_name_brings_no_unchecked_features(mcpu, level):
    cpu = replace(resolve(level), mcpu=mcpu)
    enabled = llvm_features(cpu.llvm_options())
    assert enabled & {*X86_64, *X86_64_UNUSED} == set(cpu.features)
    assert {name for name in enabled if name.startswith("avx")} <= set(cpu.features)


@pytest.mark.parametrize(
    ("level", "mcpu", "register"),
    [
        ("x86-64-v4", "x86-64-v4", "zmm"),
        ("x86-64-v4", "sapphirerapids", "zmm"),
        ("x86-64-v3", "sapphirerapids", "ymm"),
        ("x86-64-v2", "znver4", "xmm"),
    ],
)
def test_sixteen_lanes_use_the_targets_widest_registers(level, mcpu, register):
    x = te.placeholder((16,), "float32")
    y = te.compute((16,), lambda i: x[i] * x[i], name="y")
    schedule = tvm.s_tir.Schedule(te.create_prim_func([x, y]))
    schedule.vectorize(*schedule.get_loops(schedule.get_sblock("y")))
    target = tvm.target.Target(replace(resolve(level), mcpu=mcpu).llvm_options())
    assembly = tvm.tirx.build(schedule.mod, target.with_host(target)).inspect_source("asm")
    assert set(re.findall(r"mulps\s.*%([xyz]mm)", assembly)) == {register}


def test_cache_sizes_skip_instruction_caches_and_gaps(tmp_path):
    rows = [("Data", 1, "48K"), ("Instruction", 1, "32K"), ("Unified", 2, "2048K"), ("Data", 3, "")]
    for index, row in enumerate(rows):
        (tmp_path / f"index{index}").mkdir()
        for name, value in zip(("type", "level", "size"), row, strict=True):
            (tmp_path / f"index{index}" / name).write_text(f"{value}\n")
    assert cache_sizes(tmp_path) == {1: 48 * 1024, 2: 2048 * 1024}
    assert cache_sizes(tmp_path / "absent") == {}


def test_cache_directory(tmp_path, monkeypatch):
    monkeypatch.delenv("NNKILN_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_directory() == tmp_path / "nnkiln"
    monkeypatch.setenv("NNKILN_CACHE_DIR", str(tmp_path / "a" / "b"))
    assert cache_directory() == tmp_path / "a" / "b" and cache_directory().is_dir()
    (tmp_path / "file").touch()
    monkeypatch.setenv("NNKILN_CACHE_DIR", str(tmp_path / "file" / "unusable"))
    assert cache_directory().is_dir() and tmp_path not in cache_directory().parents
