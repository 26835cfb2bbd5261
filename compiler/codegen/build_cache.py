"""Keeps built kernels in the cache, as pickles.

An entry is trusted like the rest of the cache, whose machine code a compile loads and runs.
"""

from __future__ import annotations

import hashlib
import pickle
from pathlib import Path
from typing import Any

import tvm

from ...toolchain import cache


def load(key: str) -> Any:
    """Return None if the entry is missing or damaged, or names a class that has since moved."""
    stored = cache.load("kernels", key)
    try:
        return None if stored is None else pickle.loads(stored)
    except (pickle.UnpicklingError, EOFError, ImportError, AttributeError):
        return None


def save(key: str, built: object) -> None:
    cache.save("kernels", key, pickle.dumps(built))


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
