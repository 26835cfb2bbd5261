"""Keeps Python's garbage collector from going through a compiler's objects again and again."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# Between collections. Imports, graphs and kernels make so many small objects that Python's 700
# costs a large model a second.
YOUNG_OBJECTS = 50_000


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Of several threads, the first to come restores the program's own threshold."""
    own = gc.get_threshold()[0]
    is_raised = 0 < own < YOUNG_OBJECTS
    if is_raised:
        gc.set_threshold(YOUNG_OBJECTS)
    try:
        yield
    finally:
        if is_raised and gc.get_threshold()[0] == YOUNG_OBJECTS:
            gc.set_threshold(own)
