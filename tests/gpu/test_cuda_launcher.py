"""The CUDA launcher's calls and failures, on a mock of the driver."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from nnkiln.ir.symbolic import symbol
from nnkiln.toolchain.linker import RUNTIME_SOURCES

from .cuda_scenarios import SCENARIOS
from .mock_library import write

HERE = Path(__file__).parent
DRIVER_HEADER = RUNTIME_SOURCES / "gpu" / "cuda_driver.h"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return write(tmp_path_factory.mktemp("cuda") / "model.so", symbol("rows"))


@pytest.fixture(scope="module")
def mock_folder(strict_cc, tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    options = ["-shared", "-fPIC", "-w", "-Wl,-soname,libcuda.so.1"]
    strict_cc(*options, HERE / "mock_cuda.c", "-o", folder / "libcuda.so.1")
    return folder


def python(*arguments, drivers):
    environment = {**os.environ, "LD_LIBRARY_PATH": str(drivers), "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(name, library, mock_folder, tmp_path):
    if name.startswith("fixed"):
        library = write(tmp_path / "fixed.so", 6)
    done = python(HERE / "cuda_scenarios.py", name, library, drivers=mock_folder)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (None, "UNAVAILABLE_DEVICE there is no CUDA driver"),
        ("int cuInit(void) { return 0; }", "UNSUPPORTED the CUDA driver is too old: it lacks cu"),
    ],
)
def test_a_missing_or_old_driver_is_refused(source, expected, library, strict_cc, tmp_path):
    driver = tmp_path / "libcuda.so.1"
    driver.write_text("A file that cannot be loaded hides any real driver.")
    if source:
        (tmp_path / "old.c").write_text(source)
        strict_cc("-shared", "-fPIC", tmp_path / "old.c", "-o", driver)
    program = """
import sys, nnkiln
try: nnkiln.load(sys.argv[1])
except nnkiln.Error as error: print(error.code.name, error)
"""
    assert python("-c", program, library, drivers=tmp_path).stdout.startswith(expected)


def test_the_declarations_are_those_of_nvidias_header(strict_cc, tmp_path):
    nvcc = shutil.which("nvcc")
    folders = [Path("/usr/local/cuda"), *([Path(nvcc).resolve().parents[1]] if nvcc else [])]
    headers = [x / "include" / "cuda.h" for x in folders if (x / "include" / "cuda.h").exists()]
    if not headers:
        pytest.skip("the CUDA toolkit's cuda.h is not installed")
    # With these, the header declares every function under the name that the driver exports.
    internal = "#define __CUDA_API_VERSION_INTERNAL\n#define CUDA_ENABLE_DEPRECATED\n"
    ours = DRIVER_HEADER.read_text()
    ours = ours.replace("const cu_launch *", "const CUDA_KERNEL_NODE_PARAMS_v1 *")
    ours = ours.replace("const cu_copy *", "const CUDA_MEMCPY3D_v2 *")
    same = {
        "sizeof(cu_launch)": "sizeof(CUDA_KERNEL_NODE_PARAMS_v1)",
        "sizeof(cu_copy)": "sizeof(CUDA_MEMCPY3D_v2)",
        "CUDA_OUT_OF_MEMORY": "CUDA_ERROR_OUT_OF_MEMORY",
        "CUDA_NOT_INITIALIZED": "CUDA_ERROR_NOT_INITIALIZED",
        "CUDA_NO_DEVICE": "CUDA_ERROR_NO_DEVICE",
        "CUDA_NO_BINARY": "CUDA_ERROR_NO_BINARY_FOR_GPU",
        "CUDA_CAPTURE_RELAXED": "CU_STREAM_CAPTURE_MODE_RELAXED",
        "CUDA_CAPABILITY_MAJOR": "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR",
        "CUDA_CAPABILITY_MINOR": "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR",
        "CUDA_NON_BLOCKING": "CU_STREAM_NON_BLOCKING",
        "CUDA_HOST_MEMORY": "CU_MEMORYTYPE_HOST",
        "CUDA_DEVICE_MEMORY": "CU_MEMORYTYPE_DEVICE",
    }
    assert set(re.findall(r"(CUDA_\w+) = ", ours)) <= same.keys()
    launch = {"function": "func", "grid": "gridDimX", "block": "blockDimX", "extra": "extra"}
    launch |= {"shared_bytes": "sharedMemBytes", "parameters": "kernelParams"}
    copy = {"bytes": "WidthInBytes", "height": "Height", "depth": "Depth"}
    for end, prefix in (("source", "src"), ("destination", "dst")):
        members = {"memory": "MemoryType", "host": "Host", "device": "Device", "pitch": "Pitch"}
        copy |= {f"{end}.{mine}": prefix + theirs for mine, theirs in members.items()}
    for mine, theirs, members in (
        ("cu_launch", "CUDA_KERNEL_NODE_PARAMS_v1", launch),
        ("cu_copy", "CUDA_MEMCPY3D_v2", copy),
    ):
        same |= {f"offsetof({mine}, {a})": f"offsetof({theirs}, {b})" for a, b in members.items()}
    checks = "".join(f'_Static_assert((long){a} == (long){b}, "{a}");\n' for a, b in same.items())
    checks += "#define SAME(name, ...) cu_result (*same_##name)(__VA_ARGS__) = name;\n"
    source = f'{internal}#include "{headers[0]}"\n{ours}\n{checks}CUDA_FUNCTIONS(SAME)\n'
    (tmp_path / "same.c").write_text(source)
    strict_cc("-fsyntax-only", tmp_path / "same.c")


@pytest.mark.parametrize("name", ["launcher.c", "cuda.c", "opencl.c"])
def test_the_launchers_compile_without_warnings(name, strict_cc):
    strict_cc("-fsyntax-only", RUNTIME_SOURCES / "gpu" / name)
