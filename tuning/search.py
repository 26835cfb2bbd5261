"""Builds candidates, measures them, and records each trial."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace

from ..runtime.resource_limits import usable_cores
from ..runtime.trial import Comparison, Outcome, Trial
from ..toolchain.workers import WorkerFailure, Workers
from .candidates import CandidateBuilder, Variant
from .devices import Devices
from .kernels import Journal, Kernel
from .strategy import Changes, Config, Move, Strategy

# Most candidates lose, and this long shows it.
_SCREENING_SECONDS = 0.03
# Builds differ in length. With several for each worker, few wait for the last.
_BUILDS_PER_WORKER = 3
_BUILD_LIMIT_SECONDS = 60.0
# A trial has hung after this long, and as many runs of the default as a slow candidate might need.
_TRIAL_LIMIT_SECONDS, _TRIAL_LIMIT_RUNS = 8.0, 1000
_DEFAULT: Changes = frozenset()


@dataclass(frozen=True)
class _PendingTrial:
    kernel: Kernel
    move: Move | None  # None to learn how quick the start is
    candidate: Variant
    incumbent: Variant
    seconds: float  # that building it took


class Search:
    """`after_trial` is called when each has been recorded."""

    def __init__(
        self,
        kernels: Sequence[Kernel],
        builder: CandidateBuilder,
        devices: Devices,
        journal: Journal,
        cold_bytes: int,
        after_trial: Callable[[], None],
    ) -> None:
        self._kernels, self._builder, self._devices = list(kernels), builder, devices
        self._journal, self._cold_bytes, self._after_trial = journal, cold_bytes, after_trial
        self._strategy = Strategy([kernel.state for kernel in kernels], builder.extents)
        self._workers = Workers(self._build, usable_cores())
        self._pending: dict[Future[Outcome], _PendingTrial] = {}
        self._build_seconds: list[float] = []

    @property
    def seconds_per_build(self) -> float:
        """With all the build workers busy."""
        return sum(self._build_seconds) / max(len(self._build_seconds), 1) / self._workers.count

    def run(self, start: Mapping[str, str], seconds_left: Callable[[], float]) -> None:
        by_state = {kernel.state: kernel for kernel in self._kernels}
        most = max(self._workers.count * _BUILDS_PER_WORKER, self._devices.slots)
        try:
            self._begin_at(start, most, seconds_left)
            while (left := seconds_left()) > 0:
                count = min(most, max(int(left / 2 / max(self.seconds_per_build, 0.1)), 1))
                if batch := self._strategy.propose(count):
                    self._try([(by_state[state], move) for state, move in batch], seconds_left)
                elif self._pending:
                    self._collect(len(self._pending) - 1)
                else:
                    break
            self._collect(0)
        finally:
            self._workers.close()

    def _begin_at(self, start: Mapping[str, str], most: int, left: Callable[[], float]) -> None:
        """Make `start` the incumbent of each kernel that has any of its knobs and no winner."""
        asked = [
            (kernel, None)
            for kernel in self._kernels
            if kernel.winner is None and start.keys() & kernel.state.best.choices.offered.keys()
        ]
        for first in range(0, len(asked), most):
            if left() > 0:
                self._try(asked[first : first + most], left, frozenset(start.items()))
        self._collect(0)

    def _build(self, request: tuple[int, Changes]) -> tuple[Variant, float]:
        began, (position, changes) = time.monotonic(), request
        lowering = replace(self._kernels[position].lowering, choices=dict(changes))
        return self._builder.variant(lowering), time.monotonic() - began

    def _try(
        self,
        batch: Sequence[tuple[Kernel, Move | None]],
        seconds_left: Callable[[], float],
        start: Changes = _DEFAULT,
    ) -> None:
        wanted = [(kernel, move.changes if move else start) for kernel, move in batch]
        built = self._variants(wanted, seconds_left)
        for kernel, move in batch:
            changes = move.changes if move else start
            found, default, incumbent = built[kernel, changes], kernel.default, kernel.incumbent
            if isinstance(found, WorkerFailure) or default is None or incumbent is None:
                if seconds_left() > 0:  # or else it may only have been cut short
                    self._fail_to_build(kernel, changes, found)
                continue
            candidate, seconds = found
            # Values that are not offered fall away, and what is left may have been tried.
            actual = frozenset(candidate.choices.changes.items())
            if actual != changes and actual in kernel.state.tried:
                continue
            kernel.state.tried.add(actual)
            self._collect(self._devices.slots - 1)
            if seconds_left() > 0:
                self._submit(kernel, move, default, candidate if actual else default, seconds)
                self._collect(len(self._pending))

    def _variants(
        self, wanted: Sequence[tuple[Kernel, Changes]], seconds_left: Callable[[], float]
    ) -> dict[tuple[Kernel, Changes], tuple[Variant, float] | WorkerFailure]:
        """Build candidates, and the defaults and incumbents that they are the first to need."""
        if self._devices.is_this_machine:
            self._collect(0)
        needed = list(wanted)
        for kernel, _ in wanted:
            if kernel.incumbent is None:
                needed += [(kernel, _DEFAULT), (kernel, kernel.state.best.changes)]
        requests = list(dict.fromkeys((self._kernels.index(k), changes) for k, changes in needed))
        limit = min(_BUILD_LIMIT_SECONDS, max(seconds_left(), 0) + 1)
        built = {
            (self._kernels[position], changes): result
            for (position, changes), result in self._workers.each(requests, limit)
        }
        self._build_seconds += [x[1] for x in built.values() if not isinstance(x, WorkerFailure)]
        for kernel, _ in wanted:
            if kernel.incumbent is None:
                default, best = built[kernel, _DEFAULT], built[kernel, kernel.state.best.changes]
                if not isinstance(default, WorkerFailure) and not isinstance(best, WorkerFailure):
                    kernel.default, kernel.incumbent = default[0], best[0]
        return built

    def _fail_to_build(self, kernel: Kernel, changes: Changes, found: object) -> None:
        kernel.trials += 1
        kernel.failures += 1
        if isinstance(found, WorkerFailure):
            self._journal.add(self._journal.entry(kernel.problem, dict(changes), "failed", 0))
        kernel.state.trial_seconds *= 2
        self._after_trial()

    def _submit(
        self,
        kernel: Kernel,
        move: Move | None,
        default: Variant,
        candidate: Variant,
        seconds: float,
    ) -> None:
        incumbent = kernel.incumbent or default
        run_seconds = kernel.state.default_ms / len(kernel.uses) / 1000
        trial = Trial(
            default=default.executable,
            incumbent=incumbent.executable,
            candidate=candidate.executable,
            inputs=self._builder.inputs(kernel.lowering),
            threads=self._journal.threads,
            seconds=_SCREENING_SECONDS,
            limit_seconds=_TRIAL_LIMIT_SECONDS + _TRIAL_LIMIT_RUNS * run_seconds,
            cold_bytes=self._cold_bytes,
            screens=move is not None,
        )
        seconds = seconds / self._workers.count + max(3 * _SCREENING_SECONDS, 30 * run_seconds)
        pending = _PendingTrial(kernel, move, candidate, incumbent, seconds)
        self._pending[self._devices.submit(trial)] = pending

    def _collect(self, most: int) -> None:
        """Record the trials that are over, and wait until no more than `most` are pending."""
        while True:
            for future in [future for future in self._pending if future.done()]:
                self._judge(self._pending.pop(future), future.result())
                self._after_trial()
            if len(self._pending) <= max(most, 0):
                return
            wait(self._pending, return_when=FIRST_COMPLETED)

    def _judge(self, pending: _PendingTrial, outcome: Outcome) -> None:
        kernel, state, choices = pending.kernel, pending.kernel.state, pending.candidate.choices
        journal = self._journal
        kernel.trials += 1
        state.trial_seconds = pending.seconds
        if outcome.failure is not None:
            kernel.failures += 1
            if not outcome.is_lost:
                journal.add(journal.entry(kernel.problem, choices, "failed", 0))
                if pending.move:
                    self._strategy.learn(state, pending.move, speedup=0, is_better=False)
            return
        comparison = Comparison.of(outcome.incumbent, outcome.candidate)
        overall = Comparison.of(outcome.default, outcome.candidate) if outcome.default else None
        speedup = overall.speedup if overall else state.best.speedup * comparison.speedup
        # On a farm, another candidate may have taken the lead meanwhile.
        is_current = pending.incumbent is kernel.incumbent or speedup > state.best.speedup
        is_better = overall is not None and comparison.is_gain and is_current
        has_won = (is_better or pending.move is None) and overall is not None and overall.is_gain
        if pending.move is None:
            is_better = True
            state.tried.discard(_DEFAULT)
            state.best = Config(choices, speedup)
        else:
            is_better = has_won if kernel.winner else is_better
            self._strategy.learn(state, pending.move, speedup, is_better)
            state.note(pending.move, Config(choices, speedup), is_better)
        record = journal.entry(kernel.problem, choices, "won" if has_won else "lost", speedup)
        beaten = [journal.revised(kernel.winner, "lost")] if has_won and kernel.winner else []
        journal.add(record, *beaten)
        if is_better:
            kernel.incumbent, kernel.schedule = pending.candidate, pending.candidate.schedule
        if has_won:
            kernel.winner = record
