"""One asynchronous run, which is settled once: by its own end, or by its time limit."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeAlias

from ..runtime.arrays import Array
from ..runtime.errors import Error, InternalError, ReturnCode

OnRunDone: TypeAlias = Callable[[Any, ReturnCode, list[Array] | None], object]


class PendingRun:
    def __init__(self, on_done: OnRunDone | None, user_data: Any, timeout_ms: float | None) -> None:
        self.future: Future[list[Array]] = Future()
        self.future.set_running_or_notify_cancel()
        self._on_done, self._user_data, self._timeout_ms = on_done, user_data, timeout_ms
        self._start = time.monotonic()
        self._claim = threading.Lock()  # taken, for good, by whoever settles the run
        self._timer = None
        if timeout_ms is not None:
            seconds = min(timeout_ms / 1000, threading.TIMEOUT_MAX)
            self._timer = threading.Timer(seconds, self._expire)
            self._timer.start()

    def run(
        self, compute: Callable[[], list[Array]], deliver: Callable[[list[Array]], list[Array]]
    ) -> None:
        """Compute the results unless it is too late, and deliver them if it still is not."""
        try:
            results = None if self._is_late() else compute()
        except Exception as error:
            if self._is_late():
                self._expire()
            elif self._claim.acquire(blocking=False):
                self._report(error)
            return
        if results is None or self._is_late():
            self._expire()
        elif self._claim.acquire(blocking=False):
            try:
                outcome: list[Array] | Exception = deliver(results)
            except Exception as error:
                outcome = error
            self._report(outcome)

    @property
    def seconds_left(self) -> float | None:
        if self._timeout_ms is None:
            return None
        return max(self._timeout_ms / 1000 - (time.monotonic() - self._start), 0.0)

    def _is_late(self) -> bool:
        return self.seconds_left == 0

    def _expire(self) -> None:
        if self._claim.acquire(blocking=False):
            message = f"the run did not end within {self._timeout_ms} ms; allow it more time"
            self._report(Error(message, ReturnCode.TIMEOUT))

    def _report(self, outcome: list[Array] | Exception) -> None:
        """Call back first, so that whoever waits on the future knows that it has happened."""
        if self._timer:
            self._timer.cancel()
        if isinstance(outcome, list):
            self._call_back(ReturnCode.SUCCESS, outcome)
            self.future.set_result(outcome)
            return
        if isinstance(outcome, MemoryError):
            outcome = Error("the run ran out of memory", ReturnCode.MEMORY_ERROR)
        error = outcome if isinstance(outcome, Error) else InternalError(repr(outcome))
        self._call_back(error.code, None)
        self.future.set_exception(error)

    def _call_back(self, code: ReturnCode, results: list[Array] | None) -> None:
        try:
            if self._on_done:
                self._on_done(self._user_data, code, results)
        except Exception:
            logging.getLogger("nnkiln").exception("the on_done callback of a run raised an error")
