"""Caches and offline models through the C API, and their exchange with Python."""

import hashlib
import struct
from functools import cache

import numpy as np
import pytest

import nnkiln
from nnkiln import nnrt
from nnkiln.nnrt import Op, ReturnCode

from . import calls

FILE = "model.nnkiln-cache"
X = np.float32([1, 2, 3])


def scaling(model, factor):
    x, y = model.add_tensor("float32", [3]), model.add_tensor("float32", [3])
    model.add_operation(Op.MUL, [], [x, model.add_tensor("float32", [1], data=[factor])], [y])
    model.specify_inputs_and_outputs([x], [y])
    model.finish()
    return model


def factor_of(compilation):
    if isinstance(compilation, nnrt.Compilation):
        (y,) = nnrt.Executor(compilation.build()).run_sync([X])
    else:
        (y,) = compilation.run([X])
    (factor,) = set(y / X)
    return factor


@cache
def tripling_library():
    return nnrt.Compilation(scaling(nnrt.Model(), 3)).build().to_bytes()[64:]


def stored(version=7, device=1, format=1, library=None):
    """Return a cache without a digest, laid out as docs/nnrt.md says."""
    library = library or tripling_library()
    header = b"NNKCACHE" + struct.pack("<IIQQ", format, version, device, len(library))
    return header + hashlib.sha256(header + library).digest() + library


def flipped(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


@pytest.fixture
def compilation(library, tmp_path):
    def make(factor=None, version=7):
        model = factor and scaling(calls.Model(library), factor)
        return calls.Compilation(library, model, tmp_path, version)

    return make


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setenv("NNKILN_COMPILER", "none")


@pytest.mark.slow
def test_a_cache_serves_only_its_own_model(compilation, tmp_path, monkeypatch, capfd):
    (tmp_path / FILE).write_bytes(stored(version=6))
    assert factor_of(compilation(2)) == 2
    data = (tmp_path / FILE).read_bytes()
    assert struct.unpack_from("<8sIIQQ", data) == (b"NNKCACHE", 2, 7, 1, len(data) - 96)
    assert data[32:64] == hashlib.sha256(data[:32] + data[64:]).digest()
    assert [path.name for path in tmp_path.iterdir()] == [FILE]

    with monkeypatch.context() as patch:
        patch.setenv("NNKILN_COMPILER", "none")
        assert factor_of(compilation(2)) == factor_of(compilation()) == 2
        assert compilation(5).code() == ReturnCode.UNSUPPORTED
        assert "made from another model; and there is no compiler here" in capfd.readouterr().err
    assert factor_of(compilation(5)) == 5

    (tmp_path / FILE).write_bytes(data)
    settings = {"cache_dir": tmp_path, "cache_version": 7}
    assert factor_of(nnrt.Compilation(**settings)) == 2
    assert nnrt.Compilation.from_bytes(data).to_bytes() == data
    assert factor_of(nnrt.Compilation(scaling(nnrt.Model(), 3), **settings)) == 3


def test_versions_of_a_cache_from_python(compilation, tmp_path, no_compiler):
    assert compilation().code() == ReturnCode.INVALID_PARAMETER
    assert compilation(3).code() == ReturnCode.UNSUPPORTED
    (tmp_path / FILE).write_bytes(stored())
    assert factor_of(compilation()) == factor_of(compilation(3)) == 3
    assert compilation(version=8).code() == ReturnCode.INVALID_PARAMETER
    assert compilation(3, version=8).code() == ReturnCode.UNSUPPORTED
    assert compilation(3, version=6).code() == ReturnCode.OPERATION_FORBIDDEN


UNUSABLE = {
    "not an nnkiln compilation cache": lambda: b"",
    "but should be": lambda: stored()[:-1],
    "checksum is wrong": lambda: flipped(stored(), 5000),
    "has format 3": lambda: stored(format=3),
    "for device 2": lambda: stored(device=2),
    "another architecture": lambda: stored(library=flipped(tripling_library(), 19)),
}


@pytest.mark.parametrize("reason", UNUSABLE)
def test_an_unusable_cache(reason, compilation, tmp_path, no_compiler, capfd):
    (tmp_path / FILE).write_bytes(UNUSABLE[reason]())
    assert compilation().code() == ReturnCode.INVALID_FILE
    assert compilation(3).code() == ReturnCode.UNSUPPORTED
    assert capfd.readouterr().err.count(reason) == 2


@pytest.mark.parametrize("padding", range(0, 64, 7))
def test_checksums_of_any_length(padding, compilation, tmp_path):
    (tmp_path / FILE).write_bytes(stored(library=tripling_library() + bytes(padding)))
    assert factor_of(compilation()) == 3


@pytest.mark.slow
def test_a_cache_that_cannot_be_saved(compilation, tmp_path):
    (tmp_path / FILE).mkdir()
    assert compilation(2).code() == ReturnCode.SAVE_CACHE_EXCEPTION
    assert [path.name for path in tmp_path.iterdir()] == [FILE]


@pytest.mark.parametrize(
    ("script", "code"), [("exit 0", ReturnCode.UNSUPPORTED), ("kill -9 $$", ReturnCode.FAILED)]
)
def test_a_compiler_that_gives_no_answer(script, code, compilation, tmp_path, monkeypatch):
    (tmp_path / "compiler").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "compiler").chmod(0o700)
    monkeypatch.setenv("NNKILN_COMPILER", str(tmp_path / "compiler"))
    assert compilation(2).code() == code


def test_an_offline_model_that_is_replaced(library, tmp_path):
    path = nnkiln.compile(scaling(nnrt.Model(), 2), tmp_path / "model.so")
    first = calls.Compilation(library, offline=path)
    assert factor_of(first) == 2
    path.unlink()
    assert calls.Compilation(library, offline=path).code() == ReturnCode.INVALID_PATH
    path.write_bytes(tripling_library())
    assert factor_of(calls.Compilation(library, offline=path)) == 3


DAMAGED = {
    "not a library": lambda: b"text",
    "cut short": lambda: tripling_library()[:3000],
    "does not match its checksum": lambda: flipped(tripling_library(), 5000),
}


@pytest.mark.parametrize("reason", DAMAGED)
def test_a_damaged_offline_model(reason, library, tmp_path, capfd):
    (tmp_path / "model.so").write_bytes(DAMAGED[reason]())
    assert calls.Compilation(library, offline=tmp_path / "model.so").code() == ReturnCode.FAILED
    assert reason in capfd.readouterr().err
