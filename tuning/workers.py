"""Processes that do risky work, so that a crash or a hang costs one call."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Generic, TypeVar

Request = TypeVar("Request")
Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Casualty:
    """Stands for the answer of a call that raised, crashed or hung."""

    reason: str


class Workers(Generic[Request, Answer]):
    """Up to `count` forks that call `function`. Executors can neither stop nor outlive a hang."""

    def __init__(self, function: Callable[[Request], Answer], count: int) -> None:
        self._function, self.count = function, count
        self._processes: dict[Connection, BaseProcess] = {}

    def each(
        self, requests: Sequence[Request], limit_seconds: float
    ) -> Iterator[tuple[Request, Answer | Casualty]]:
        """Yield each request with its answer, as they come. Each call has `limit_seconds`."""
        waiting = list(reversed(requests))
        busy: dict[Connection, tuple[Request, float]] = {}
        try:
            while waiting or busy:
                while waiting and len(busy) < self.count:
                    pipe = next((p for p in self._processes if p not in busy), None) or self._fork()
                    request = waiting.pop()
                    try:
                        busy[pipe] = request, time.monotonic() + limit_seconds
                        pipe.send(request)
                    except OSError:
                        pass  # it has died, which reading will show
                soonest = min(deadline for _, deadline in busy.values())
                ready = wait(list(busy), max(soonest - time.monotonic(), 0))
                for pipe, (request, deadline) in list(busy.items()):
                    if pipe in ready:
                        answer = self._receive(pipe)
                    elif time.monotonic() >= deadline:
                        self._stop(pipe)
                        answer = Casualty(f"it did not end within {limit_seconds:.3g} s")
                    else:
                        continue
                    del busy[pipe]
                    yield request, answer
        finally:
            for pipe in busy.keys() & self._processes.keys():
                self._stop(pipe)

    def close(self) -> None:
        for pipe in list(self._processes):
            self._stop(pipe)

    def _fork(self) -> Connection:
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(self._function, theirs), daemon=True)
        process.start()
        theirs.close()
        self._processes[ours] = process
        return ours

    def _receive(self, pipe: Connection) -> Answer | Casualty:
        try:
            answer: Answer | Casualty = pipe.recv()
        except (EOFError, OSError):
            status = self._stop(pipe)
            cause = signal.strsignal(-status) if status < 0 else f"status {status}"
            return Casualty(f"its process died ({cause})")
        return answer

    def _stop(self, pipe: Connection) -> int:
        process = self._processes.pop(pipe)
        process.kill()
        process.join()
        pipe.close()
        return process.exitcode or 0


def _serve(function: Callable[[Request], Answer], pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=_end_with_parent, daemon=True).start()
    while True:
        request = pipe.recv()
        try:
            pipe.send(function(request))
        except Exception as error:
            pipe.send(Casualty(str(error).partition("\n")[0] or repr(error)))


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
