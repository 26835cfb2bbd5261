"""Processes that do risky work, so that a crash or a hang costs one call."""

from __future__ import annotations

import ctypes
import faulthandler
import gc
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Generic, NoReturn, TypeVar

from ..runtime.errors import Error
from ..targets.resources import ResourceError, resource_error, shortage_in
from ..targets.tools import ending

Request = TypeVar("Request")
Answer = TypeVar("Answer")

# With no limit, a call that sleeps through so long waits for a lock that was held at the fork.
_STUCK_SECONDS = 10.0
_LAST_WORDS_BYTES = 4000
_SET_PARENT_DEATH_SIGNAL = 1
_prctl = ctypes.CDLL(None).prctl


class WorkerError(Exception):
    """Stands as a cause for what a worker raised. Its text is the traceback there."""


@dataclass(frozen=True)
class Casualty:
    """Stands for the answer of a call that raised, crashed or hung."""

    reason: str
    details: str = field(default="", compare=False)  # a traceback, or a process's last words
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


class Workers(Generic[Request, Answer]):
    """Up to `count` forks that call `function`. Executors can neither stop nor outlive a hang.

    They are forked so that none spends three seconds on importing TVM, and not by
    `multiprocessing`, which refuses to in a daemon.
    """

    def __init__(self, function: Callable[[Request], Answer], count: int) -> None:
        self._function, self.count = function, count
        self._processes: dict[Connection, _Process] = {}

    def each(
        self, requests: Sequence[Request], limit_seconds: float | None = None
    ) -> Iterator[tuple[Request, Answer | Casualty]]:
        """Yield each request with its answer, as they come. Each call has `limit_seconds`.

        A lack of disk space or the like is not a request's fault, so it is raised.
        """
        seconds = _STUCK_SECONDS if limit_seconds is None else limit_seconds
        waiting = [(request, False) for request in reversed(requests)]
        busy: dict[Connection, _Call[Request]] = {}
        try:
            while waiting or busy:
                while waiting and len(busy) < self.count:
                    pipe, (request, is_retry) = self._idle(busy), waiting.pop()
                    busy[pipe] = _Call(request, time.monotonic() + seconds, is_retry)
                    with suppress(OSError):  # it has died, which reading will show
                        pipe.send(request)
                soonest = min(call.deadline for call in busy.values())
                ready = wait(list(busy), max(soonest - time.monotonic(), 0))
                for pipe, call in list(busy.items()):
                    if pipe in ready:
                        answer = self._receive(pipe)
                    elif time.monotonic() < call.deadline:
                        continue
                    elif limit_seconds is not None:
                        self._stop(pipe)
                        answer = Casualty(f"it did not end within {limit_seconds:.3g} s")
                    elif _is_working(self._processes[pipe].pid, call):
                        call.deadline = time.monotonic() + seconds
                        continue
                    else:
                        self._stop(pipe)
                        if not call.is_retry:
                            waiting.append((busy.pop(pipe).request, True))
                            continue
                        answer = Casualty("its process got stuck")
                    del busy[pipe]
                    yield call.request, answer
        finally:
            for pipe in busy.keys() & self._processes.keys():
                self._stop(pipe)

    def close(self) -> None:
        for pipe in list(self._processes):
            self._stop(pipe)

    def _idle(self, busy: dict[Connection, _Call[Request]]) -> Connection:
        for pipe in [pipe for pipe in self._processes if pipe not in busy]:
            if not pipe.poll():
                return pipe
            self._stop(pipe)  # it ended with the thread that forked it
        try:
            return self._fork()
        except OSError as error:
            raise resource_error("start a worker process", error) from error

    def _fork(self) -> Connection:
        parent, (ours, theirs) = os.getpid(), Pipe()
        # Or else Ctrl-C could come before the child is noted here, or run our handlers there.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        log = -1
        try:
            log = os.memfd_create("nnkiln-worker")
            if (pid := os.fork()) == 0:
                _serve(self._function, theirs, log, parent)
            self._processes[ours] = _Process(pid, log)
        except OSError:
            ours.close()
            if log >= 0:
                os.close(log)
            raise
        finally:
            theirs.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return ours

    def _receive(self, pipe: Connection) -> Answer | Casualty:
        try:
            answer: Answer | Casualty = pipe.recv()
        except (EOFError, OSError) as error:
            if isinstance(error, TimeoutError):
                raise
            status, words = self._stop(pipe)
            if shortage := shortage_in(words, status):
                raise resource_error("go on in a worker process", shortage) from None
            return Casualty(f"its process died ({ending(status)})", words)
        if isinstance(answer, Casualty) and isinstance(answer.error, ResourceError):
            raise answer.error
        return answer

    def _stop(self, pipe: Connection) -> tuple[int, str]:
        """Return its exit status and its last words."""
        process, status = self._processes.pop(pipe), 0
        try:
            # The program around us may reap children itself.
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(process.pid, signal.SIGKILL)
                status = os.waitstatus_to_exitcode(os.waitpid(process.pid, 0)[1])
            start = max(os.fstat(process.log).st_size - _LAST_WORDS_BYTES, 0)
            words = os.pread(process.log, _LAST_WORDS_BYTES, start)
        finally:
            os.close(process.log)
            pipe.close()
        return status, words.decode(errors="replace").strip()


def _is_working(pid: int, call: _Call[Request]) -> bool:
    try:
        state, *numbers = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return True
    before, call.ticks = call.ticks, int(numbers[10]) + int(numbers[11])
    return state != b"S" or call.ticks != before


def _serve(
    function: Callable[[Request], Answer], pipe: Connection, log: int, parent: int
) -> NoReturn:
    try:
        _prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL))
        gc.freeze()  # the parent's garbage may have finalizers, which are not ours to run
        _let_go(pipe.fileno(), log)
        _renew_property_locks()
        while os.getppid() == parent:
            request = pipe.recv()
            try:
                pipe.send(function(request))
            except Exception as error:
                reason = str(error).partition("\n")[0] or repr(error)
                ours = error if isinstance(error, Error) else None
                pipe.send(Casualty(reason, traceback.format_exc(), ours))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _let_go(pipe: int, log: int) -> None:
    """Give up the signal handlers, sockets and locked files of the program that was forked."""
    faulthandler.disable()
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    # They stay open, so that no object of the parent's can write to a file that reuses the number.
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in {int(path.name) for path in Path("/proc/self/fd").glob("*")} - {1, pipe, log}:
        os.dup2(nothing, descriptor)
    if pipe != 2:
        os.dup2(log, 2)
    sys.stderr = os.fdopen(log, "w", buffering=1, errors="backslashreplace")


def _renew_property_locks() -> None:
    """In Python 3.11 a `cached_property` has one lock, which another thread may have held."""
    for name, module in list(sys.modules.items()):
        if name.startswith(f"{__package__.partition('.')[0]}."):
            for kind in [value for value in vars(module).values() if isinstance(value, type)]:
                for member in vars(kind).values():
                    if isinstance(member, cached_property):
                        vars(member)["lock"] = threading.RLock()
