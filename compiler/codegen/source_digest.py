"""Identifies the compiler, so that no cached kernel can be stale."""

from __future__ import annotations

import hashlib
from pathlib import Path

import tvm


def source_digest(root: Path) -> bytes:
    """Hash TVM's version and every source file of the package at `root`."""
    # Folder by folder, since those of an editable install are links, which `rglob` passes over.
    folders = [marker.parent for marker in root.glob("*/__init__.py")]
    paths = [*root.glob("*.py"), *(path for folder in folders for path in folder.rglob("*"))]
    digest = hashlib.sha256(tvm.__version__.encode())
    for path in sorted(path for path in paths if path.suffix in (".py", ".c", ".h")):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.digest()


# Taken now, since an upgrade may later change the files under a running process.
SOURCE_DIGEST = source_digest(Path(__file__).parents[2])
