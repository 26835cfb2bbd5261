import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from nnkiln.compiler.link.library import write_library
from nnkiln.targets import portable

from .programs import layer


@pytest.fixture(scope="session")
def baseline():
    """A target that this machine runs, found without TVM."""
    cpu = {"x86_64": portable.X86_64, "aarch64": portable.AARCH64}[os.uname().machine]
    return replace(cpu, name="baseline")


@pytest.fixture(scope="session")
def cc():
    """Calls the system's compiler, as a user of the header would."""

    def call(*arguments, compiler="cc"):
        if not shutil.which(compiler):
            pytest.skip(f"{compiler} is not installed")
        done = subprocess.run([compiler, *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    return call


@pytest.fixture(scope="session")
def kernel_object(cc, tmp_path_factory):
    path = tmp_path_factory.mktemp("kernels") / "kernels.o"
    cc("-O2", "-fPIC", "-c", Path(__file__).with_name("kernels.c"), "-o", path)
    return path


@pytest.fixture
def build(kernel_object, baseline, tmp_path):
    def write(program, name="model.so", target=baseline, **options):
        objects = {step.kernel: kernel_object for step in program.steps}
        return write_library(program, objects, tmp_path / name, target, **options)

    return write


@pytest.fixture(scope="session")
def layer_library(kernel_object, baseline, tmp_path_factory):
    program = layer(ranges={"rows": (0, 100_000)})
    objects = {step.kernel: kernel_object for step in program.steps}
    return write_library(program, objects, tmp_path_factory.mktemp("layer") / "layer.so", baseline)
