"""How real OpenCL drivers differ from PoCL, as strict_opencl.c has it."""

import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nnkiln
from small_models import cnn, model

pytestmark = pytest.mark.usefixtures("opencl")

RELU = "m (float[n] x) => (float[n] y) { y = Relu(x) }"
SCRIPT = """
import pickle, sys, nnkiln
results = []
try:
    net = nnkiln.load("m.so")
    for feed in pickle.load(sys.stdin.buffer):
        try: results.append(net.run(feed)[0])
        except nnkiln.Error as error: results.append(error.code.name)
    results.append(net.device_name)
except nnkiln.Error as error:
    results.append(f"{error.code.name} {error}")
pickle.dump(results, sys.stdout.buffer)
"""


@pytest.fixture(scope="module")
def driver(strict_cc, tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "libstrict.so"
    source = Path(__file__).with_name("strict_opencl.c")
    strict_cc("-shared", "-fPIC", source, "-Wl,--no-as-needed", "-l:libOpenCL.so.1", "-o", path)
    return path


@pytest.fixture
def on_driver(driver, tmp_path):
    """Returns each feed's first output or error, and then the device's name or the load's error."""

    def run(source, feeds, work_group=None, **liberties):
        nnkiln.compile(source, tmp_path / "m.so", target="opencl", work_group=work_group)
        settings = {"NNKILN_OPENCL_DRIVER": str(driver)} | {k: str(v) for k, v in liberties.items()}
        printed = subprocess.check_output(
            [sys.executable, "-c", SCRIPT],
            input=pickle.dumps(feeds),
            cwd=tmp_path,
            env=os.environ | settings,
        )
        return pickle.loads(printed)

    return run


def source_of(library):
    return re.search(rb"/\* The types and single[^\0]*", library.read_bytes())[0].decode()


def test_a_gpu_is_preferred_to_an_accelerator_before_it(on_driver):
    (name,) = on_driver(model(RELU), [], ACCELERATOR_FIRST=1, POCL_DEVICES="basic pthread")
    assert name.startswith("pthread")


def test_small_runs_work_after_memory_ran_out_at_first_use(on_driver):
    feeds = [[np.ones(n, "f")] for n in (8, 1 << 20, 8)]
    _, refusal, again, _ = on_driver(model(RELU), feeds, BACKED_BYTES=1 << 20)
    assert refusal == "MEMORY_ERROR" and again.tolist() == [1] * 8


@pytest.mark.slow
def test_smaller_work_groups_and_no_fma(on_driver, tmp_path):
    feed = [np.random.default_rng(0).standard_normal((2, 3, 48, 48), "f")]
    (refusal,) = on_driver(cnn(), [feed], LARGEST_GROUP=64)
    assert re.match("UNSUPPORTED .* at most 64, .* --work-group", refusal)
    found, _ = on_driver(cnn(), [feed], work_group=64, LARGEST_GROUP=64, NO_FMA=1)
    (wanted,) = nnkiln.load(nnkiln.compile(cnn(), tmp_path / "host.so")).run(feed)
    np.testing.assert_allclose(found, wanted, 0, 1e-5 * np.abs(wanted).max())


def test_weights_may_exceed_the_largest_buffer(on_driver):
    weights = np.random.default_rng(0).integers(-3, 4, (3, 128, 128)).astype("f")
    text = """m (float[2, 128] x) => (float[2, 128] y) {
        a = MatMul(x, u)  b = Relu(a)  c = MatMul(b, v)  d = Relu(c)
        e = MatMul(d, w)  y = Add(e, k)
    }"""
    source, x = (
        model(text, **dict(zip("uvw", weights, strict=True)), k=weights[0, 0]),
        np.eye(2, 128, dtype="f"),
    )
    found, _ = on_driver(source, [[x]], LARGEST_BUFFER=150_000)
    wanted = np.maximum(np.maximum(x @ weights[0], 0) @ weights[1], 0) @ weights[2] + weights[0, 0]
    np.testing.assert_array_equal(found, wanted)


def test_quotients_are_exact_though_the_drivers_are_not(on_driver):
    a, b = np.mgrid[1:200, 1:200].reshape(2, -1).astype("f")
    source = model("m (float[n] a, float[n] b) => (float[n] y) { y = Div(a, b) }")
    edges = np.float32([[0, 1, np.inf, 1, 0, -0.0, 1e-38], [1, 0, 1, np.inf, 0, 1, 1e38]])
    found, special, _ = on_driver(source, [[a, b], list(edges)], INEXACT_DIVISION=1)
    np.testing.assert_array_equal(found, a / b)
    np.testing.assert_array_equal(special, [0, np.inf, np.inf, 0, np.nan, 0, 0])


def test_the_source_is_opencl_c_1_2_with_few_arguments(tmp_path):
    names = [f"x{i}" for i in range(300)]
    inputs = ", ".join(f"float[2, 3] {name}" for name in names)
    text = f"m ({inputs}) => (float[2, 900] y) {{ y = Concat<axis = 1>({', '.join(names)}) }}"
    library = nnkiln.compile(model(text), tmp_path / "m.so", target="opencl")
    source = source_of(library)
    parameters = re.findall(r"__kernel void \w+\((.*?)\) \{", source)
    assert 100 < max(x.count(",") + 1 for x in parameters) <= 128
    assert "__VA_ARGS__" not in source and source.count("reqd_work_group_size") == len(parameters)


def test_openharmonys_drivers_are_found_by_name(on_driver, driver, tmp_path):
    """A file that cannot be loaded hides the usual names."""
    for name in "libOpenCL.so.1", "libOpenCL.so":
        (tmp_path / name).write_text("hidden")
    real = subprocess.check_output(["cc", "-print-file-name=libOpenCL.so.1"], text=True).strip()
    shutil.copy(real, tmp_path / "libhvgr_v200.so")
    feeds, search = (
        [[np.float32([-1, 2])]],
        {"NNKILN_OPENCL_DRIVER": "", "LD_LIBRARY_PATH": tmp_path},
    )
    assert on_driver(model(RELU), feeds, **search)[0].tolist() == [0, 2]
    (refusal,) = on_driver(model(RELU), [], NNKILN_OPENCL_DRIVER="libnone.so")
    assert refusal.startswith("UNAVAILABLE_DEVICE") and "libnone.so" in refusal
