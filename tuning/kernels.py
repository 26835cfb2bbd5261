"""A model as the tuner sees it: its distinct kernels, and what the records say of each."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..compiler.codegen.lowering import Lowering
from ..compiler.codegen.records import Record, Verdict, append_records, standing
from ..schedules.choices import Choices
from .candidates import Variant
from .report import KernelReport
from .strategy import SearchState


@dataclass(eq=False)
class Kernel:
    """The groups of a model that have one problem. The first stands for them all in trials."""

    problem: str
    lowering: Lowering
    shape: tuple[int, ...]
    uses: Sequence[int]  # positions among the model's groups
    schedule: str
    state: SearchState
    inherited: Record | None = None  # the winner that this run began with
    winner: Record | None = None
    default: Variant | None = None  # these two are built when a trial first needs them
    incumbent: Variant | None = None
    trials: int = 0
    failures: int = 0

    def report(self) -> KernelReport:
        state, count = self.state, len(self.uses)
        sources = (node.source for node in self.lowering.group.nodes if node.source)
        return KernelReport(
            problem=self.problem,
            sources=tuple(dict.fromkeys(sources)),
            shape=self.shape,
            count=count,
            default_ms=state.default_ms / count,
            best_ms=state.ms / count,
            speedup=state.best.speedup,
            schedule=self.schedule,
            choices=state.best.choices.changes,
            trials=self.trials,
            failures=self.failures,
        )


@dataclass
class Journal:
    """The records of one target and count of threads, kept in step with their file."""

    path: Path
    target: str
    threads: int
    records: list[Record]
    _latest: float = field(init=False)

    def __post_init__(self) -> None:
        self._latest = max((record.time for record in self.records), default=0)

    def standing(self) -> list[Record]:
        return standing(self.records)

    def entry(
        self, problem: str, choices: Choices | Mapping[str, str], verdict: Verdict, speedup: float
    ) -> Record:
        """Describe a trial. A plain mapping is the config of a candidate that failed to build."""
        if isinstance(choices, Choices):
            taken, changed = choices.taken, tuple(choices.changes)
        else:
            taken, changed = dict(choices), tuple(choices)
        values = (taken, changed, verdict, round(speedup, 4), self.now())
        return Record(problem, self.target, self.threads, *values)

    def now(self) -> float:
        """Later than every record, even one from a machine whose clock is ahead."""
        self._latest = round(max(time.time(), self._latest + 0.002), 3)
        return self._latest

    def revised(self, record: Record, verdict: Verdict) -> Record:
        return replace(record, verdict=verdict, time=self.now())

    def add(self, *records: Record) -> None:
        append_records(self.path, records)
        self.records += records
