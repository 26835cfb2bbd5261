"""Earlier releases, from the repository's history."""

import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
RELEASES = ["c02e50b", "f7febef", "b76ee8e"]


def unpack(commit, folder):
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit {commit}: git fetch --unshallow")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder
