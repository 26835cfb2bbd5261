"""Keeps what has been built, by a key that covers all that went into it."""

from __future__ import annotations

import hashlib
import pickle
import tempfile
from pathlib import Path
from typing import Any

from ...targets.cache import cache_directory

_FORMAT = b"nnkiln kernel 1\n"


def load(key: str) -> Any:
    """Return None if the entry is missing or damaged."""
    try:
        stored = (cache_directory() / "kernels" / key).read_bytes().removeprefix(_FORMAT)
    except OSError:
        return None
    checksum, payload = stored[:32], stored[32:]
    if checksum != hashlib.sha256(key.encode() + payload).digest():
        return None
    return pickle.loads(payload)


def save(key: str, built: object) -> None:
    payload = pickle.dumps(built)
    folder = cache_directory() / "kernels"
    try:
        folder.mkdir(exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(_FORMAT + hashlib.sha256(key.encode() + payload).digest() + payload)
        Path(file.name).replace(folder / key)
    except OSError:
        pass  # a cache that cannot be written only costs time
