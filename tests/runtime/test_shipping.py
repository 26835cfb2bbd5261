"""A library as an application's developer meets it: linked, installed, moved and damaged."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import nnkiln
from nnkiln.runtime.opening import open_library
from nnkiln.runtime.trial import Executable, Trial
from small_models import cnn, model

HERE = Path(__file__).parent
X = np.arange(4, dtype="f")

MAIN = """
#include <stdio.h>
#include "first.h"
#include "Second.h"

static void show(const nnkiln_model *model) {
  nnkiln_context *context;
  float x[] = {0, 1, 2, 3}, y[4];
  if (model->create(2, &context)) return;
  if (!model->run(context, &(nnkiln_input){x, sizeof x}, &(nnkiln_output){y, sizeof y}))
    printf("%g %g %g %g\\n", y[0], y[1], y[2], y[3]);
  model->destroy(context);
}

int main(void) { show(nnkiln_model_first()), show(nnkiln_model_Second()); }
"""
PROJECT = """
cmake_minimum_required(VERSION 3.21)
project(app C)
find_package(first REQUIRED)
find_package(Second REQUIRED)
add_executable(app main.c)
target_link_libraries(app nnkiln::first nnkiln::Second)
set_target_properties(app PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")
install(TARGETS app)
if(SHARED)
  install(IMPORTED_RUNTIME_ARTIFACTS nnkiln::first nnkiln::Second DESTINATION lib)
endif()
"""


def scaling(factor):
    """Two of these have kernels of the same names."""
    return model(
        "m (float[4] x) => (float[4] y) { y = MatMul(x, w) }", w=np.eye(4, dtype="f") * factor
    )


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("suffix", [".so", ".a"])
def test_a_cmake_application_runs_once_its_build_is_gone(suffix, tmp_path):
    if not shutil.which("cmake"):
        pytest.skip("cmake is not installed")
    work = tmp_path / "work"
    (made := work / "made").mkdir(parents=True)
    for name, factor, target in ("first", 2, "host"), ("Second", 3, "x86-64"):
        target = target if os.uname().machine == "x86_64" else "host"
        nnkiln.compile(scaling(factor), made / (name + suffix), cmake=True, target=target)
    models = made.rename(work / "my models")
    (work / "main.c").write_text(MAIN)
    (work / "CMakeLists.txt").write_text(PROJECT)
    settings = [f"-DCMAKE_PREFIX_PATH={models}", f"-DSHARED={int(suffix == '.so')}"]
    run("cmake", "-S", work, "-B", work / "build", *settings)
    run("cmake", "--build", work / "build")
    run("cmake", "--install", work / "build", "--prefix", tmp_path / "installed")
    shutil.rmtree(work)
    moved = (tmp_path / "installed").rename(tmp_path / "elsewhere")
    assert run(moved / "bin" / "app", cwd="/") == "0 2 4 6\n0 3 6 9\n"
    assert (moved / "lib").exists() == (suffix == ".so")


def test_the_manuals_recipe_needs_no_search_path(cc, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nnkiln.compile(scaling(2), "first.so")
    nnkiln.compile(scaling(3), "Second.a")
    Path("main.c").write_text(MAIN)
    Path("out").mkdir()
    cc("main.c", "./first.so", "Second.a", "-lm", "-pthread", "-o", "out/app")
    assert run("out/app") == "0 2 4 6\n0 3 6 9\n"
    assert nnkiln.inspect("Second.a", check=True).inputs[0].name == "x"
    with pytest.raises(nnkiln.Error, match="static archive, which only a linker can use"):
        nnkiln.load("Second.a")


def test_a_rebuilt_library_with_a_soname_is_loaded_anew(tmp_path):
    nets = [nnkiln.load(nnkiln.compile(scaling(n), tmp_path / "m.so", cmake=True)) for n in (2, 3)]
    assert "Library soname: [m.so]" in run("readelf", "-d", tmp_path / "m.so")
    assert [net.run([X])[0][1] for net in nets] == [2, 3]


def test_a_callers_arena(cc, tmp_path):
    library = nnkiln.compile(cnn(), tmp_path / "cnn.so", shapes=(2, 3, 48, 48))
    cc("-I", tmp_path, HERE / "own_arena.c", library, "-o", tmp_path / "main")
    assert run(tmp_path / "main") == ""


@pytest.mark.parametrize("name", ["m.so", "m.a"])
def test_damaged_weights_are_found_on_request(name, tmp_path):
    path = nnkiln.compile(scaling(2), tmp_path / name)
    assert nnkiln.inspect(path, check=True).is_checked
    with open_library(path) as elf:
        weights = elf.section(".nnkiln.weights")
    path.write_bytes(path.read_bytes().replace(weights, bytes(len(weights))))
    assert not nnkiln.inspect(path).is_checked
    for checking in [nnkiln.inspect, nnkiln.load][: 1 + (name == "m.so")]:
        with pytest.raises(nnkiln.Error, match="weights do not match their checksum"):
            checking(path, check=True)


def test_another_system_is_refused_plainly():
    code = """
import sys, nnkiln
sys.platform = "darwin"
try: nnkiln.compile
except nnkiln.Error as error: print(error.code.name, error)
"""
    assert run(sys.executable, "-c", code).startswith("UNSUPPORTED nnkiln needs Linux")


def test_a_trial_in_bfloat16_needs_only_numpy(tmp_path):
    text = "m (bfloat16[4] x) => (bfloat16[4] y) { y = Add(x, x) }"
    code = nnkiln.compile(model(text), tmp_path / "m.so").read_bytes()
    default, candidate = Executable(code), Executable(code)
    trial = Trial(default, default, candidate, {"x": X.astype(ml_dtypes.bfloat16)}, 1, 0.001, 60)
    assert pickle.loads(pickle.dumps(trial)).inputs["x"].dtype == ml_dtypes.bfloat16
    (tmp_path / "trial").write_bytes(pickle.dumps(trial, protocol=5))
    device = """
import pickle, sys
sys.modules["ml_dtypes"] = None
from nnkiln.runtime.trial import run_trial
print(run_trial(pickle.load(open("trial", "rb"))).failure)
"""
    assert run(sys.executable, "-c", device, cwd=tmp_path) == "None\n"
