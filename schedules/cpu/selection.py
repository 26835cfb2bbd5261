"""Which schedules can compute what, best guess first."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ...targets.cpu import Cpu
from ..problems import Computation
from . import generic
from .draft import Draft


def candidates(computation: Computation, cpu: Cpu) -> Iterator[Callable[[Draft], None]]:
    """Yield the ways to write a computation's kernels. The last one can write any."""
    yield generic.schedule
