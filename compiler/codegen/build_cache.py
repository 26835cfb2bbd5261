"""Keeps built kernels in the cache, as pickles.

An entry is trusted like the rest of the cache, whose machine code a compile loads and runs.
"""

from __future__ import annotations

import pickle
from typing import Any

import tvm

from ...toolchain import cache
from ...toolchain.sources import SOURCE_DIGEST

COMPILER_DIGEST = SOURCE_DIGEST + tvm.__version__.encode()


def load(key: str) -> Any:
    """Return None if the entry is missing or damaged, or names a class that has since moved."""
    stored = cache.load("kernels", key)
    try:
        return None if stored is None else pickle.loads(stored)
    except (pickle.UnpicklingError, EOFError, ImportError, AttributeError):
        return None


def save(key: str, built: object) -> None:
    cache.save("kernels", key, pickle.dumps(built))
