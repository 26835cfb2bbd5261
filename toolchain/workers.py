"""Processes that do risky work, so that a crash or a hang costs one call."""

from __future__ import annotations

import gc
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe, wait
from typing import Generic, NoReturn, TypeVar

from ..runtime.errors import Error
from ..runtime.garbage import YOUNG_OBJECTS
from .errors import ResourceError, resource_error, shortage_in
from .forking import detach, memory_file, others_are_asleep, state_and_ticks, unlock_properties
from .process import blocking, ending

Request = TypeVar("Request")
Result = TypeVar("Result")

# With no limit, a call that sleeps through so long waits for a lock that was held at the fork.
_STUCK_SECONDS = 10.0
_STDERR_TAIL_BYTES = 4000
# How long to wait for a moment at which to fork, and between looks.
_FORK_TIMEOUT_SECONDS = 0.25
_POLL_SECONDS = 0.002
_in_process_lock = threading.Lock()  # for calls in this process, as LLVM has global options


class WorkerError(Exception):
    """Stands as a cause for what a worker raised. Its text is the traceback there."""


@dataclass(frozen=True)
class WorkerFailure:
    """Stands for the result of a call that raised, crashed or hung."""

    reason: str
    details: str = field(default="", compare=False)  # a traceback, or the stderr tail
    error: Error | None = field(default=None, compare=False)  # if it raised one of ours


@dataclass
class _Call(Generic[Request]):
    request: Request
    deadline: float
    is_retry: bool
    ticks: int = -1  # of the processor's time that its worker had used, at the last look


@dataclass(frozen=True)
class _Process:
    pid: int
    log: int  # the descriptor of its standard error


class Workers(Generic[Request, Result]):
    """Up to `count` forks that call `function`. Executors can neither stop nor outlive a hang.

    They are forked so that none spends three seconds on importing TVM, and not by
    `multiprocessing`, which refuses to in a daemon.
    """

    def __init__(self, function: Callable[[Request], Result], count: int) -> None:
        self._function, self.count = function, count
        self._processes: dict[Connection, _Process] = {}

    def each(
        self, requests: Sequence[Request], limit_seconds: float | None = None
    ) -> Iterator[tuple[Request, Result | WorkerFailure]]:
        """Yield each request with its result, as they come. Each call has `limit_seconds`.

        A lack of disk space or the like is not a request's fault, so it is raised. With no
        limit, a call is made in this process if its other threads leave no safe moment to fork.
        """
        fork_timeout, must_fork = _FORK_TIMEOUT_SECONDS, limit_seconds is not None
        seconds = _STUCK_SECONDS if limit_seconds is None else limit_seconds
        waiting = [(request, False) for request in reversed(requests)]
        busy: dict[Connection, _Call[Request]] = {}
        try:
            while waiting or busy:
                while waiting and len(busy) < self.count:
                    if (pipe := self._idle(busy, fork_timeout, must_fork)) is None:
                        fork_timeout = 0
                        break
                    request, is_retry = waiting.pop()
                    busy[pipe] = _Call(request, time.monotonic() + seconds, is_retry)
                    with suppress(OSError):  # it has died, which reading will show
                        pipe.send(request)
                if not busy:
                    request = waiting.pop()[0]
                    with _in_process_lock:
                        computed = self._function(request)
                    yield request, computed
                    continue
                soonest = min(call.deadline for call in busy.values())
                ready = wait(list(busy), max(soonest - time.monotonic(), 0))
                for pipe, call in list(busy.items()):
                    if pipe in ready:
                        result = self._receive(pipe)
                    elif time.monotonic() < call.deadline:
                        continue
                    elif limit_seconds is not None:
                        self._stop(pipe)
                        result = WorkerFailure(f"it did not end within {limit_seconds:.3g} s")
                    elif _is_working(self._processes[pipe].pid, call):
                        call.deadline = time.monotonic() + seconds
                        continue
                    else:
                        self._stop(pipe)
                        if not call.is_retry:
                            waiting.append((busy.pop(pipe).request, True))
                            continue
                        result = WorkerFailure("its process got stuck")
                    del busy[pipe]
                    yield call.request, result
        finally:
            for pipe in busy.keys() & self._processes.keys():
                self._stop(pipe)

    def close(self) -> None:
        for process in self._processes.values():  # first, so that they end side by side
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)
        for pipe in list(self._processes):
            self._stop(pipe)

    def _idle(
        self, busy: Container[Connection], fork_timeout: float, must: bool
    ) -> Connection | None:
        """Find or start a worker. Return None if forking is not safe now, unless it `must` be."""
        for pipe in [pipe for pipe in self._processes if pipe not in busy]:
            if not pipe.poll():
                return pipe
            self._stop(pipe)  # it ended with the thread that forked it
        deadline = time.monotonic() + fork_timeout
        try:
            while not (started := self._fork(must and time.monotonic() >= deadline)):
                if time.monotonic() >= deadline and not must:
                    break
                time.sleep(_POLL_SECONDS)
        except OSError as error:
            raise resource_error("start a worker process", error) from error
        return started

    def _fork(self, must: bool) -> Connection | None:
        unlock_properties()
        parent, (ours, theirs) = os.getpid(), Pipe()
        with theirs, ExitStack() as unused:
            unused.enter_context(ours)
            unused.callback(os.close, log := memory_file())
            # Or else Ctrl-C could come before the child is noted here, or run our handlers there.
            with blocking(signal.valid_signals()):
                if not (must or others_are_asleep()):
                    return None
                if (pid := os.fork()) == 0:
                    _serve(self._function, theirs, log, parent)
                self._processes[ours] = _Process(pid, log)
                unused.pop_all()
        return ours

    def _receive(self, pipe: Connection) -> Result | WorkerFailure:
        try:
            result: Result | WorkerFailure = pipe.recv()
        except (EOFError, OSError) as error:
            if isinstance(error, TimeoutError):
                raise
            status, stderr_tail = self._stop(pipe)
            if shortage := shortage_in(stderr_tail, status):
                raise resource_error("go on in a worker process", shortage) from None
            return WorkerFailure(f"its process died ({ending(status)})", stderr_tail)
        if isinstance(result, WorkerFailure) and isinstance(result.error, ResourceError):
            raise result.error
        return result

    def _stop(self, pipe: Connection) -> tuple[int, str]:
        """Return its exit status and the tail of its stderr."""
        process, status = self._processes.pop(pipe), 0
        try:
            # The program around us may reap children itself.
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(process.pid, signal.SIGKILL)
                status = os.waitstatus_to_exitcode(os.waitpid(process.pid, 0)[1])
            start = max(os.fstat(process.log).st_size - _STDERR_TAIL_BYTES, 0)
            stderr_tail = os.pread(process.log, _STDERR_TAIL_BYTES, start)
        finally:
            os.close(process.log)
            pipe.close()
        return status, stderr_tail.decode(errors="replace").strip()


def _is_working(pid: int, call: _Call[Request]) -> bool:
    before, (state, call.ticks) = call.ticks, state_and_ticks(pid)
    return state != "S" or call.ticks != before


def _serve(
    function: Callable[[Request], Result], pipe: Connection, log: int, parent: int
) -> NoReturn:
    try:
        detach(pipe.fileno(), log)
        gc.freeze()  # a collection would go through the parent's objects, and so copy their pages
        gc.set_threshold(YOUNG_OBJECTS)
        while os.getppid() == parent:
            request = pipe.recv()
            try:
                pipe.send(function(request))
            except Exception as error:
                reason = str(error).partition("\n")[0] or repr(error)
                ours = error if isinstance(error, Error) else None
                pipe.send(WorkerFailure(reason, traceback.format_exc(), ours))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
