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
class LayerTrial:
    ms: float
    error: float | None  # with only this layer narrowed; not measured if it is no faster


@dataclass(frozen=True)
class LayerReport:
    name: str
    shape: tuple[int, ...]  # of its weights
    precision: str  # the one that was chosen
    float_ms: float
    trials: Mapping[str, LayerTrial]  # by precision


@dataclass(frozen=True)
class MixPoint:
    """A whole model that was built and measured."""

    label: str
    latency_ms: float
    error: float  # on the feeds that were searched on
    held_out_error: float


@dataclass(frozen=True)
class MixReport:
    tolerance: float
    searched_feeds: int
    held_out_feeds: int
    best: MixPoint
    points: tuple[MixPoint, ...]  # float32 first
    layers: tuple[LayerReport, ...]

    @property
    def verdict(self) -> str:
        best, narrowed = self.best, sum(layer.precision != "float32" for layer in self.layers)
        if not narrowed:
            found = f"No mix of precisions is faster within the tolerance of {self.tolerance:g}"
            return f"{found}, so the model stays in float32."
        return (
            f"With {narrowed} of {len(self.layers)} layers narrowed, the model is "
            f"{self.points[0].latency_ms / best.latency_ms:.2f} times as fast as in float32. Its "
            f"error is {best.error:.2g}, and {best.held_out_error:.2g} on the feeds held out."
        )


@dataclass(frozen=True)
class Report:
    stage: str  # "compiling", "profiling", "searching", "racing", "done", or a step of the mix
    records: str
    target: str
    threads: int
    input_shapes: Mapping[str, tuple[int, ...]]
    budget_seconds: float
    seconds: float
    trials: int = 0
    failures: int = 0
    resumed_trials: int = 0  # that the records already held for these kernels
    untuned_ms: float = 0  # until it is profiled
    estimated_ms: float = 0
    kernels: tuple[KernelReport, ...] = ()  # the one that takes most of the time first
    history: tuple[Point, ...] = ()
    race: Race | None = None  # until it is done
    withdrawn: int = 0  # kernels that won alone but not in the whole model
    mix: MixReport | None = None  # with a tolerance. The rest of the report is then of the mix

    @property
    def verdict(self) -> str:
        return f"{self.mix.verdict} {self._of_kernels}" if self.mix else self._of_kernels

    @property
    def _of_kernels(self) -> str:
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
