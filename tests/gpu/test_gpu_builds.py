"""Building for accelerators, which needs none."""

import shutil
import struct
import subprocess
from importlib.util import find_spec

import numpy as np
import pytest

import nnkiln
from nnkiln.runtime.description import read_description
from nnkiln.runtime.errors import ReturnCode
from nnkiln.toolchain import cuda

_CUDA_MACHINE = struct.pack("<H", 190)  # ELF's number


def layer():
    b = nnkiln.Builder()
    weight = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    b.output(b.softmax(b.matmul(b.input("x", "float32", (64, 64)), weight), axis=1))
    return b


@pytest.mark.parametrize(
    ("nvcc", "precision"), [("nvcc", "float16"), ("none", "float32"), ("none", "float16")]
)
def test_a_cuda_library_holds_two_cubins_and_ptx(nvcc, precision, monkeypatch, tmp_path):
    if nvcc == "nvcc" and not shutil.which("nvcc"):
        pytest.skip("nvcc is not installed")
    if nvcc == "none" and not find_spec("nvidia"):
        pytest.skip("NVRTC is not installed: pip install 'nnkiln[cuda]'")
    monkeypatch.setenv("NNKILN_NVCC", nvcc)
    options = {"target": "cuda", "precision": precision, "dump": tmp_path}
    content = nnkiln.compile(layer(), tmp_path / "model.so", **options).read_bytes()
    files = content.split(b"\x7fELF")
    assert [file[14:16] == _CUDA_MACHINE for file in files[1:]] == [False, True, True]
    assert b".target sm_80" in content
    assert (b"mma.sync" in content) == (precision == "float16")
    assert b"div.approx" not in content and b"div.full" not in content
    assert read_description(tmp_path / "model.so").device.architectures == ("sm_80", "sm_90")
    assert any("__global__" in file.read_text() for file in tmp_path.glob("*.cu"))

    monkeypatch.setattr(type(cuda.find_compiler()), "compile", None)  # it is cached
    assert nnkiln.compile(layer(), tmp_path / "model.so", **options).read_bytes() == content


def test_a_missing_compiler_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("NNKILN_NVCC", "/no/nvcc")
    with pytest.raises(nnkiln.Error, match="NNKILN_NVCC is '/no/nvcc'"):
        nnkiln.compile(layer(), tmp_path / "model.so", target="cuda")
    monkeypatch.setattr(cuda, "find_spec", lambda name: None)
    with pytest.raises(nnkiln.Error, match=r"pip install 'nnkiln\[cuda\]'"):
        cuda._compiler.__wrapped__(None)


def test_only_a_gpu_library_can_open_a_driver(tmp_path):
    if not shutil.which("readelf"):
        pytest.skip("readelf is not installed")
    for target in ("host", "opencl"):
        path = nnkiln.compile(layer(), tmp_path / "model.so", target=target)
        listing = subprocess.check_output(["readelf", "-dW", "--dyn-syms", path], text=True)
        assert ("dlopen" in listing) == (target == "opencl") and "OpenCL" not in listing


def test_an_accelerator_may_have_a_foreign_host(tmp_path):
    found = read_description(nnkiln.compile(layer(), tmp_path / "a.so", target="opencl+aarch64"))
    assert (found.architecture, found.device.api) == ("aarch64", "opencl")


def test_a_cpu_library_takes_no_device(tmp_path):
    path = nnkiln.compile(layer(), tmp_path / "model.so")
    assert nnkiln.load(path).device_name is None
    with pytest.raises(nnkiln.Error, match="is for the CPU 'host'"):
        nnkiln.load(path, device=0)


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        ({"precision": "float16"}, ReturnCode.UNSUPPORTED, "'host' lacks"),
        ({"precision": "float16", "target": "opencl"}, ReturnCode.UNSUPPORTED, "tensor cores"),
        ({"precision": "half", "target": "cuda"}, ReturnCode.INVALID_PARAMETER, "'float16'"),
        ({"target": "cuda+opencl"}, ReturnCode.INVALID_PARAMETER, "choose a CPU"),
        ({"target": "opencl+"}, ReturnCode.INVALID_PARAMETER, "there is no target ''"),
    ],
)
def test_bad_options_are_refused(options, code, message, tmp_path):
    with pytest.raises(nnkiln.Error, match=message) as caught:
        nnkiln.compile(layer(), tmp_path / "model.so", **options)
    assert caught.value.code == code
