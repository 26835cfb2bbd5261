import os
import subprocess
import sys

import numpy as np
import pytest
from onnx import numpy_helper

import nnkiln
from nnkiln.compiler.link.library import write_library
from nnkiln.compiler.program.program import Step
from small_models import mlp

from . import host_scenarios
from .programs import program, result


@pytest.fixture(scope="module")
def folder(kernel_object, baseline, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("host"), mlp()
    nnkiln.compile(model, folder / "mlp.so")
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    np.savez(folder / "mlp.npz", **weights)
    arrived = result("arrived", (), "int64")
    meeting = program([], [arrived], [Step("meet", (arrived,), 1, 1)])
    write_library(meeting, {"meet": kernel_object}, folder / "meeting.so", baseline)
    return folder


@pytest.mark.parametrize("name", host_scenarios.SCENARIOS)
def test_scenario(name, folder):
    command = [sys.executable, "-X", "faulthandler", host_scenarios.__file__, name, folder]
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
