"""Where trials run."""

from __future__ import annotations

from concurrent.futures import Future
from typing import Protocol

from ..runtime.resource_limits import usable_cores
from ..runtime.trial import Outcome, Trial, run_trial
from ..toolchain.workers import WorkerFailure, Workers


class Devices(Protocol):
    """One or more machines of the same kind, each of which runs one trial at a time."""

    @property
    def slots(self) -> int:
        """How many trials can be in flight now."""

    @property
    def cores(self) -> int:
        """Of one device: the threads to tune for, unless the user names a count."""

    @property
    def is_this_machine(self) -> bool:
        """Whether building here would disturb a timing."""

    def submit(self, trial: Trial) -> Future[Outcome]:
        """Start `run_trial(trial)`, which must end within `trial.limit_seconds` of its start.

        A crash, a hang or a lost device is an `Outcome` with a `failure`. An `Error`, raised here
        or by the future, says that no trial can run any more.
        """

    def close(self) -> None: ...


class ThisMachine:
    """Runs each trial in a worker process, and returns when it is over."""

    slots = 1
    is_this_machine = True

    def __init__(self) -> None:
        self.cores = usable_cores()
        self._workers = Workers(run_trial, 1)

    def submit(self, trial: Trial) -> Future[Outcome]:
        ((_, result),) = self._workers.each([trial], trial.limit_seconds)
        future: Future[Outcome] = Future()
        future.set_result(
            Outcome(failure=result.reason) if isinstance(result, WorkerFailure) else result
        )
        return future

    def close(self) -> None:
        self._workers.close()
