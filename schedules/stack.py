"""Recursion of any depth, without raising the limit of the user's process."""

from __future__ import annotations

import contextvars
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def call_with_room(function: Callable[..., T], *args: object) -> T:
    """Call `function`, on a new thread with an empty stack if half of this one's is used."""
    try:
        sys._getframe(sys.getrecursionlimit() // 2)
    except ValueError:
        pass
    else:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(contextvars.copy_context().run, function, *args).result()
    return function(*args)
