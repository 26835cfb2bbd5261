"""Runs cases in a process that is capped in time and memory, and says how each ended."""

import faulthandler
import math
import multiprocessing
import re
import resource
import signal
import time
import traceback
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nnkiln.runtime.errors import Error, InternalError

CPU_SECONDS = 20
MEMORY_BYTES = 2 << 30  # beyond what the process starts with
# The processes that build kernels inherit a limit on CPU time, which rises with each case.
_CASES_PER_WORKER = 250
_MAX_WAIT = 300  # seconds, even on a busy machine, before a case counts as asleep


@dataclass(frozen=True)
class Outcome:
    verdict: str  # "accepted", "refused" or "finding"
    kind: str = ""  # what findings with one cause share
    detail: str = ""


class _OutOfTime(BaseException):
    """No `except Exception` in the product may swallow it."""


def outcomes(attempt, cases, cpu_seconds=CPU_SECONDS):
    """Yield each case with the outcome of `attempt(case)`. A worker that dies is replaced."""
    worker = None
    try:
        for count, case in enumerate(cases, 1):
            worker = worker or _Worker(attempt, cpu_seconds)
            outcome = worker.run(case)
            if outcome.verdict == "finding" or count % _CASES_PER_WORKER == 0:
                worker.stop()
                worker = None
            yield case, outcome
    finally:
        if worker:
            worker.stop()


class _Worker:
    def __init__(self, attempt, cpu_seconds):
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(
            target=_serve, args=(attempt, cpu_seconds, self._pipe, theirs), daemon=True
        )
        self._process.start()
        theirs.close()

    def run(self, case):
        self._pipe.send(case)
        if not self._pipe.poll(_MAX_WAIT):
            return Outcome("finding", "a hang")
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            status = self._process.exitcode
            return Outcome("finding", signal.Signals(-status).name if status < 0 else "an exit")

    def stop(self):
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _serve(attempt, cpu_seconds, parents_end, pipe):
    parents_end.close()
    faulthandler.disable()
    warnings.simplefilter("ignore")
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    _limit(resource.RLIMIT_AS, mapped + MEMORY_BYTES)
    _limit(resource.RLIMIT_CORE, 0)
    signal.signal(signal.SIGPROF, _interrupt)
    with suppress(EOFError, ConnectionError):  # the parent was stopped
        while True:
            case = pipe.recv()
            # The timer gives a traceback. The limit ends native code, which no handler interrupts.
            _limit(resource.RLIMIT_CPU, math.ceil(time.process_time() + 1.5 * cpu_seconds))
            signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
            outcome = _judge(attempt, case)
            signal.setitimer(signal.ITIMER_PROF, 0)
            pipe.send(outcome)


def _limit(kind, most):
    _, hard = resource.getrlimit(kind)
    resource.setrlimit(kind, (most if hard == resource.RLIM_INFINITY else min(most, hard), hard))


def _interrupt(*_):
    raise _OutOfTime


def _judge(attempt, case):
    try:
        attempt(case)
    except BaseException as error:
        if isinstance(error, Error) and not isinstance(error, InternalError):
            return Outcome("refused", detail=str(error))
        return Outcome("finding", _kind(traceback.format_exc()), traceback.format_exc())
    return Outcome("accepted")


def _kind(report):
    """Name the first exception in a traceback, which may be a kernel builder's, and its place."""
    first = re.split("\nThe above exception|\nDuring handling", report)[0]
    places = re.findall(r'/nnkiln/.*?(\w+\.py)", line \d+, in (\S+)', first) or [()]
    names = re.findall(r"^(?:\w+\.)*(\w+)(?::|$)", first, re.MULTILINE)
    name = next((name for name in names if name != "WorkerError"), "a dead builder")
    return f"{name} in {':'.join(places[-1])}"
