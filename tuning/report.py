"""What a tuning run says while it goes, and at its end. All of it is plain data."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class KernelReport:
    """One distinct kernel, which a run of the model launches `count` times."""

    problem: str  # its key in the records
    sources: tuple[str, ...]  # the model's nodes in its first use
    shape: tuple[int, ...]  # of its result
    count: int
    default_ms: float  # of one use, in the untuned model
    best_ms: float
    speedup: float  # of the best over the default
    schedule: str  # the best's
    choices: Mapping[str, str]  # where the best departs from the default
    trials: int  # in this run
    failures: int  # of those: wrong, crashed, hung or lost


@dataclass(frozen=True)
class Point:
    """The model's latency as the kernels' own timings predict it, `seconds` into the run."""

    seconds: float
    trials: int
    latency_ms: float


@dataclass(frozen=True)
class Race:
    """The end-to-end A/B: the model without and with the records, timed alternately."""

    untuned_ms: float
    tuned_ms: float
    speedup: float  # the median ratio of paired samples
    noise: float  # a speedup within this of 1 means nothing
    is_gain: bool


@dataclass(frozen=True)
class Report:
    stage: str  # "compiling", "profiling", "searching", "racing" or "done"
    records: str
    target: str
    threads: int
    input_shapes: Mapping[str, tuple[int, ...]]
    budget_seconds: float
    seconds: float
    trials: int
    failures: int
    resumed_trials: int  # that the records already held for these kernels
    untuned_ms: float  # 0 until it is profiled
    estimated_ms: float
    kernels: tuple[KernelReport, ...]  # the one that takes most of the time first
    history: tuple[Point, ...]
    race: Race | None  # None until it is done
    withdrawn: int  # kernels that won alone but not in the whole model

    @property
    def verdict(self) -> str:
        if self.race is None:
            return "The tuned model has not been benchmarked against the untuned one yet."
        race = self.race
        if not race.is_gain:
            return f"Nothing was gained beyond the noise: a run takes {race.untuned_ms:.4g} ms."
        return (
            f"A run takes {race.tuned_ms:.4g} ms in place of {race.untuned_ms:.4g} ms: "
            f"{race.speedup:.3f} times as fast, give or take {race.noise:.3f}."
        )


# Called at each new stage and after each trial, never during a timing on this machine.
Progress: TypeAlias = Callable[[Report], None]
