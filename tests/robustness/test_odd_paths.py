"""Any path that Linux allows works, and none reaches a shell."""

import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import nnkiln
from nnkiln.nnrt import ReturnCode
from nnkiln.targets.emulation import EmulatedNetwork
from nnkiln.targets.qemu import find_qemu

from .building import Site, assert_scales, contents, scaling, script, unseen

ODD = os.fsdecode(b"-@ a,b;'c\"\\d $(touch ran) `touch ran` $ORIGIN %s*:=\n\xc3\xa9\xff")


@pytest.fixture
def odd(tmp_path, monkeypatch):
    """All its folders are inside one with an odd name, in which the test runs."""
    site = Site(tmp_path / ODD, monkeypatch)
    monkeypatch.chdir(site.out)
    yield site
    assert list(tmp_path.rglob("ran")) == [] and contents(site.tmp) == {}


@pytest.mark.parametrize("name", [ODD, ODD[1:]], ids=["dash", "at"])
def test_the_model_the_library_the_dump_and_the_cache(odd, name):
    Path(f"{name}.onnx").write_bytes(scaling().SerializeToString())
    assert_scales(nnkiln.compile(f"{name}.onnx", f"{name}.so", dump=name), 3)
    assert {path.suffix for path in Path(name).iterdir()} == {".txt", ".tir", ".s"}
    assert Path(f"{name}.h").exists()


@pytest.mark.skipif(not shutil.which("gcc"), reason="gcc is not installed")
def test_a_c_compiler_of_the_users(odd):
    cc = script(odd.out / ODD, 'exec gcc "$@" -O0')
    first = nnkiln.compile(scaling(), "@model.so", cc=str(cc)).read_bytes()
    assert_scales("@model.so", 3)
    assert nnkiln.compile(scaling(), "@model.so", cc=shlex.quote(str(cc))).read_bytes() == first


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
def test_nvcc(odd, monkeypatch):
    monkeypatch.setenv(
        "NNKILN_NVCC", str(script(odd.out / ODD, 'pwd -P >> "$0.log"; exec nvcc "$@"'))
    )
    library = nnkiln.compile(scaling(unseen()), odd.library, target="cuda")
    assert b".target sm_80" in library.read_bytes()
    # Only `--version` ran in the odd folder, which nvcc would have named to its shell.
    assert (odd.out / f"{ODD}.log").read_bytes().count(os.fsencode(ODD)) == 1


def test_qemu(odd):
    try:
        find_qemu(os.uname().machine)
    except nnkiln.Error as error:
        pytest.skip(str(error))
    target = {"x86_64": "x86-64-v2", "aarch64": "aarch64"}[os.uname().machine]
    library = nnkiln.compile(scaling(), f"{ODD}.so", target=target)
    assert EmulatedNetwork(library).run([np.ones(4, "f")])[0].tolist() == [3] * 4


def test_paths_that_cannot_work_are_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe.so")
    for path in "a\0b.so", "\ud800.so", None, tmp_path / ("n" * 300), tmp_path / "pipe.so":
        with pytest.raises(nnkiln.Error) as caught:
            nnkiln.compile(scaling(), path)
        assert caught.value.code == ReturnCode.INVALID_PATH
    with pytest.raises(nnkiln.Error, match="is the model itself"):
        nnkiln.compile(tmp_path / "m.h", tmp_path / "m.so")
