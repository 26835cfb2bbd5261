"""Programs that were built with released_abi.h, a copy of the released header, keep working."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import nnkiln
from nnkiln.toolchain.linker import RUNTIME_SOURCES

HERE = Path(__file__).parent
MAY_GROW = {"nnkiln_model", "nnkiln_tensor"}

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="cc is not installed")


def declarations(path):
    """Return the members of each structure, and every other declaration, without comments."""
    text = re.sub(r"/\*.*?\*/", "", path.read_text(), flags=re.DOTALL)
    structure = re.compile(r"typedef struct (\w+) \{(.*?)\} \1;", re.DOTALL)
    members = {
        name: [" ".join(member.split()) for member in body.split(";")[:-1]]
        for name, body in structure.findall(text)
    }
    rest = structure.sub("", text)
    others = re.findall(r"NNKILN_\w+ =? ?-?\d+|^(?:typedef|const) [^;]*;", rest, re.MULTILINE)
    return members, {" ".join(item.split()) for item in others}


def test_the_header_has_only_been_added_to():
    released, released_others = declarations(HERE / "released_abi.h")
    present, present_others = declarations(RUNTIME_SOURCES / "nnkiln.h")
    assert len(released) == 5 and len(released_others) > 20
    assert released_others <= present_others
    for name, members in released.items():
        assert present[name][: len(members) if name in MAY_GROW else None] == members


def test_a_program_built_with_the_released_header_runs_a_new_library(tmp_path):
    b = nnkiln.Builder()
    b.output(b.pow(b.exp(b.input("x", "float32", ("rows", 2))), 2.0), name="y")
    library = nnkiln.compile(b, tmp_path / "some-net.so")
    naming = [f'-DMODEL_HEADER="{HERE / "released_abi.h"}"', "-DMODEL=nnkiln_get_model"]
    example = HERE.parents[1] / "examples" / "c" / "run_model.c"
    subprocess.run(["cc", *naming, example, library, "-o", tmp_path / "main"], check=True)
    name, _, values = subprocess.check_output([tmp_path / "main", "3"], text=True).partition("]")
    assert name == "y [3, 2"
    np.testing.assert_allclose(list(map(float, values.split())), [np.exp(2)] * 6, rtol=1e-5)
    assert "nnkiln_model_some_net(void)" in library.with_suffix(".h").read_text()
