"""Recursion of any depth, without raising the limit of the user's process."""

from __future__ import annotations

import contextvars
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def call_with_room(
    function: Callable[Parameters, Result], *args: Parameters.args, **kwargs: Parameters.kwargs
) -> Result:
    """Call `function`, on a new thread with an empty stack if half of this one's is used."""
    try:
        sys._getframe(sys.getrecursionlimit() // 2)
    except ValueError:
        pass
    else:
        context = contextvars.copy_context()
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(lambda: context.run(function, *args, **kwargs)).result()
    return function(*args, **kwargs)
