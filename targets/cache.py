"""Where results of earlier builds are kept."""

from __future__ import annotations

import atexit
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path


def cache_directory() -> Path:
    """Return an existing, writable folder: `NNKILN_CACHE_DIR`, or `nnkiln` in the user's cache.

    If that cannot be written to, a temporary folder stands in until the process ends.
    """
    try:
        chosen = os.environ.get("NNKILN_CACHE_DIR") or (
            Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nnkiln"
        )
        directory = Path(chosen).absolute()
        directory.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):  # the second is for a user with no home
        return _temporary_directory()
    return directory if os.access(directory, os.W_OK | os.X_OK) else _temporary_directory()


@cache
def _temporary_directory() -> Path:
    directory, owner = tempfile.mkdtemp(prefix="nnkiln-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # not a forked worker
            shutil.rmtree(directory, ignore_errors=True)

    return Path(directory)
