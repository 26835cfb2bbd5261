"""End-to-end timing: where a model's time goes, and an A/B of the tuned against the untuned."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from ..compiler.build import link_program
from ..compiler.codegen.apply_records import build_as_recorded
from ..compiler.codegen.kernels import Built, build_kernels
from ..compiler.codegen.records import Record, Verdict
from ..compiler.program.builder import Lowered
from ..runtime.arrays import Array
from ..runtime.description import Description, read_description
from ..runtime.errors import Error, ReturnCode
from ..runtime.trial import Comparison, Executable, Outcome, Trial
from ..targets.gpu import Target
from ..toolchain.folders import work_folder
from .devices import Devices
from .kernels import Journal, Kernel
from .report import Race

Samples: TypeAlias = Sequence[Sequence[float]]

# Each kernel was checked closely by itself. Through a quantised model one rounding grows this far.
_MODEL_TOLERANCE = 2e-2
_LIMIT_SECONDS = 600.0
_ATTEMPTS = 3  # on devices that go away


@dataclass(frozen=True)
class Build:
    """A whole model's library. For each group, its kernels and the record that they follow."""

    kernels: Sequence[Built]
    used: Sequence[Record | None]
    executable: Executable
    description: Description
    link_seconds: float

    @classmethod
    def of(cls, lowered: Lowered, target: Target, records: Sequence[Record]) -> Build:
        kernels, used = recorded_kernels(lowered, target, records)
        began = time.monotonic()
        with work_folder() as folder:
            path = link_program(lowered.program(kernels), kernels, folder / "model.so", target)
            executable, description = Executable(path.read_bytes()), read_description(path)
        return cls(kernels, used, executable, description, time.monotonic() - began)

    def steps(self, uses: Sequence[int]) -> list[int]:
        """Return the steps that compute some groups."""
        names = {name for use in uses for name in self.kernels[use].names}
        return [i for i, step in enumerate(self.description.steps) if step.kernel in names]

    def share(self, samples: Samples, uses: Sequence[int]) -> Samples:
        steps = self.steps(uses)
        return [[sample[step] for step in steps] for sample in samples]


def recorded_kernels(
    lowered: Lowered, target: Target, records: Sequence[Record]
) -> tuple[list[Built], list[Record | None]]:
    build = partial(build_kernels, target=target, progress=lambda *_: None)
    return build_as_recorded(lowered.lowerings, records, build)


@dataclass(frozen=True)
class ModelBenchmark:
    """Times whole models on `feed`, each against the untuned one."""

    lowered: Lowered
    target: Target
    untuned: Build
    feed: Mapping[str, Array]
    devices: Devices
    journal: Journal

    def profile(self, seconds: float) -> Outcome:
        outcome = self._run(self.untuned, seconds)
        if outcome.failure is not None:
            raise Error(
                f"cannot time the untuned model: {outcome.failure}. Tune on a device of the "
                "target, and give inputs if the model refuses random ones",
                ReturnCode.FAILED,
            )
        return outcome

    def compare(self, kernels: Sequence[Kernel], seconds: float) -> tuple[Race | None, set[Kernel]]:
        """A/B the model as `compile` would build it, and retract the records that do not help.

        Return the last A/B, unless no record is left, and the kernels whose record was retracted.
        """
        retracted: set[Kernel] = set()
        tuned, outcome = None, Outcome()
        for is_last in (False, True):
            records = self.journal.standing()
            if not any(recorded_kernels(self.lowered, self.target, records)[1]):
                break
            tuned = tuned or Build.of(self.lowered, self.target, records)
            followers = {k: record for k in kernels if (record := tuned.used[k.uses[0]])}
            outcome = self._sample_more(tuned, seconds, outcome)
            whole = None if outcome.failure else Comparison.of(outcome.default, outcome.candidate)
            if whole and not is_last:
                if losers := self._losers(followers, tuned, outcome):
                    for kernel in losers:
                        self._retract(kernel, followers[kernel], tuned, "withdrawn")
                    retracted.update(losers)
                    tuned, outcome = None, Outcome()
                    continue
                if not whole.is_gain:
                    continue
            if whole is None or whole.is_loss:
                self._withdraw_all(followers, tuned)
                retracted.update(followers)
                break
            if not whole.is_gain:
                for kernel, record in followers.items():
                    if _is_new(kernel):
                        self._retract(kernel, record, tuned, "unproven")
                        retracted.add(kernel)
            numbers = (whole.first_ms, whole.second_ms, whole.speedup, whole.noise)
            return Race(*numbers, whole.is_gain), retracted
        return None, retracted

    def _sample_more(self, tuned: Build, seconds: float, earlier: Outcome) -> Outcome:
        """Add to the samples of an earlier A/B of the same library."""
        found = self._run(tuned, seconds)
        if found.is_lost:
            message = f"the end-to-end A/B could not run: {found.failure}; tune again to resume"
            raise Error(message, ReturnCode.UNAVAILABLE_DEVICE)
        default = [*earlier.default, *found.default]
        return Outcome(default, default, [*earlier.candidate, *found.candidate], found.failure)

    def _losers(
        self, kernels: Mapping[Kernel, Record], tuned: Build, found: Outcome
    ) -> list[Kernel]:
        """An older record may serve other models well, so it goes only for a clear loss."""
        losers = []
        for kernel in kernels:
            before = self.untuned.share(found.default, kernel.uses)
            inside = Comparison.of(before, tuned.share(found.candidate, kernel.uses))
            has_lost = inside.speedup < 1 if _is_new(kernel) else inside.is_loss
            if has_lost:
                losers.append(kernel)
        return losers

    def _retract(self, kernel: Kernel, record: Record, tuned: Build, verdict: Verdict) -> None:
        """Say so under the kernel's own problem, as the record may be one from other extents."""
        journal, choices = self.journal, tuned.kernels[kernel.uses[0]].choices
        if record.problem == kernel.problem:
            journal.add(journal.revised(record, verdict))
        else:
            journal.add(journal.entry(kernel.problem, choices, verdict, record.speedup))
        if _is_new(kernel) and kernel.inherited:
            journal.add(journal.revised(kernel.inherited, "won"))
        kernel.winner = kernel.inherited = kernel.inherited if _is_new(kernel) else None

    def _withdraw_all(self, followers: Mapping[Kernel, Record], tuned: Build) -> None:
        """Leave the model with no record at all, not even the next best."""
        for kernel, record in followers.items():
            kernel.inherited = None
            self._retract(kernel, record, tuned, "withdrawn")
        while any(used := recorded_kernels(self.lowered, self.target, self.journal.standing())[1]):
            left = {id(record): record for record in used if record}.values()
            self.journal.add(*(self.journal.revised(record, "withdrawn") for record in left))

    def _run(self, build: Build, seconds: float) -> Outcome:
        trial = Trial(
            default=self.untuned.executable,
            incumbent=self.untuned.executable,
            candidate=build.executable,
            inputs=self.feed,
            threads=self.journal.threads,
            seconds=seconds,
            limit_seconds=seconds + _LIMIT_SECONDS,
            screens=False,
            tolerance=_MODEL_TOLERANCE,
        )
        for _ in range(_ATTEMPTS):
            outcome = self.devices.submit(trial).result()
            if not outcome.is_lost:
                break
        return outcome


def _is_new(kernel: Kernel) -> bool:
    return kernel.winner is not kernel.inherited
