"""The rules of conftest.py, which keep a check from passing without having been made."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import nnkiln
from nnkiln.runtime.errors import InternalError


def test_an_internal_error_satisfies_only_a_test_that_names_it():
    for expected in nnkiln.Error, Exception, (ValueError, nnkiln.Error):
        with pytest.raises(AssertionError, match="is_wanted"), pytest.raises(expected):
            raise InternalError("ours")
    with pytest.raises(InternalError, match="ours"):
        raise InternalError("ours")


SKIPPING = """
import pytest

@pytest.mark.skipif(True, reason="cc is not installed")
def test_marked(): pass

def test_tool(): pytest.skip("no OpenCL device")

def test_hardware(): pytest.skip("there is no cuda device")
"""


@pytest.mark.parametrize(
    ("ci", "summary"), [("", "4 skipped"), ("1", "1 failed, 1 skipped, 2 errors")]
)
def test_a_missing_tool_fails_in_ci(ci, summary, tmp_path):
    shutil.copy(Path(__file__).with_name("conftest.py"), tmp_path)
    (tmp_path / "test_skips.py").write_text(SKIPPING)
    (tmp_path / "test_module.py").write_text("import pytest; pytest.importorskip('absent')")
    command = [sys.executable, "-m", "pytest", "-q", "--continue-on-collection-errors"]
    environment = {**os.environ, "NNKILN_CI": ci, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1].startswith(summary), done.stdout
