"""Lets Python's signal handlers run while a model does, so that Ctrl-C ends the run."""

from __future__ import annotations

from collections.abc import Iterator
from ctypes import CFUNCTYPE, c_int32


class Poll:
    """`function` is for the library to call. It gives 1 once a handler has raised an exception."""

    def __init__(self) -> None:
        self.raised: list[BaseException] = []
        answers = _answers(self.raised)
        next(answers)
        self.function = CFUNCTYPE(c_int32)(answers.__next__)


def _answers(raised: list[BaseException]) -> Iterator[int]:
    """Resuming runs the pending handlers. A function would meet them before its `try`."""
    while True:
        try:
            while True:
                yield len(raised)
        except GeneratorExit:
            return
        except BaseException as error:
            raised.append(error)
