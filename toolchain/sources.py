"""Identifies this very nnkiln, since a version number does not change with every edit."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path


def source_digest(root: Path) -> bytes:
    """Hash every source file of the package at `root`."""
    # Folder by folder, since those of an editable install are links, and a clone has other files.
    paths = list(map(str, root.glob("*.py")))
    for marker in root.glob("*/__init__.py"):
        for folder, below, names in os.walk(marker.parent):
            below[:] = set(below) - {"__pycache__"}
            paths += [f"{folder}/{name}" for name in names if name.endswith((".py", ".c", ".h"))]
    digest = hashlib.sha256()
    for path in sorted(paths):
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a session's start waits for this)
            digest.update(hashlib.sha256(file.readall()).digest())
    return digest.digest()


# Taken now, since an upgrade may later change the files under a running process.
SOURCE_DIGEST = source_digest(Path(__file__).parents[1])
