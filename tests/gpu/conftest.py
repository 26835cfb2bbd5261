import shutil
import subprocess

import pytest

from nnkiln.runtime.drivers import accelerators
from nnkiln.toolchain.linker import RUNTIME_SOURCES


@pytest.fixture(scope="session")
def opencl():
    """The first OpenCL device."""
    found = [device for device in accelerators() if device.api == "opencl"]
    return found[0] if found else pytest.skip("no OpenCL device: apt install pocl-opencl-icd")


@pytest.fixture(scope="session")
def strict_cc():
    def call(*arguments):
        if not shutil.which("cc"):
            pytest.skip("cc is not installed")
        command = ["cc", "-Wall", "-Wextra", "-Werror", "-I", RUNTIME_SOURCES, *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    return call
