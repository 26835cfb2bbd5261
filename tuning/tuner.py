"""`nnkiln.tune`: from a model and a budget to records."""

from __future__ import annotations

import math
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from numbers import Real
from pathlib import Path

from ..compiler.build import lower
from ..compiler.codegen.record_keys import matches, outline, problem_key
from ..compiler.codegen.records import MixRecord, append_records, records_for, target_key
from ..compiler.driver import AnyModel, portable_graph, simplified_graph, with_formats
from ..compiler.instrument import Instrument
from ..compiler.ops.control_flow import changing_extents
from ..compiler.ops.guards import guard
from ..compiler.options import CompileOptions
from ..compiler.passes.precision.lowering import with_precisions
from ..compiler.program.builder import Lowered
from ..ir.graph import Graph
from ..ir.symbolic import symbols
from ..runtime.description import evaluate
from ..runtime.errors import Error, ReturnCode
from ..runtime.feeds import AnyShapes, Feed, Feeds, Inputs, Shapes, by_input, make_feed, shapes_of
from ..runtime.resource_limits import usable_cores
from ..targets.gpu import Target, host_of
from .candidates import CandidateBuilder
from .devices import Devices, ThisMachine
from .end_to_end import Build, ModelBenchmark, Samples, recorded_kernels
from .farm import Farm
from .kernels import Journal, Kernel
from .layer_errors import Builds
from .mix import MixSearch
from .report import MixReport, Point, Progress, Race, Report
from .search import Search
from .strategy import Config, Move, SearchState

# Of the budget, and at most in seconds: for the profile, and for each of the two end-to-end A/Bs.
_PROFILE_SHARE, _MAX_PROFILE = 0.01, 2.0
_AB_SHARE, _MAX_AB = 0.035, 20.0
# The search for a mix of precisions gains far more than that for knobs, which gets what it leaves.
_MIX_SHARE = 0.8
_GRACE_SECONDS = 5.0
# More than any cache holds, so that more would make the weights no colder.
_MAX_COLD_BYTES = 64 << 20


def tune(
    model: AnyModel,
    records: str | os.PathLike[str],
    seconds: float = 300,
    *,
    target: str = "host",
    mcpu: str | None = None,
    mattr: str | Sequence[str] | None = None,
    cc: str | None = None,
    shapes: AnyShapes | None = None,
    threads: int | None = None,
    at: Shapes | None = None,
    inputs: Inputs | None = None,
    output_names: Sequence[str] | None = None,
    signature: str | None = None,
    typical_shapes: AnyShapes | None = None,
    winograd: bool = True,
    smallest: bool = False,
    precision: str = "float32",
    calibration: Feeds | None = None,
    tolerance: float | None = None,
    weights: str | None = None,
    state: Mapping[str, str] | str | None = None,
    state_dtype: str | None = None,
    start: Mapping[str, str] | None = None,
    scheduler: str | None = None,
    devices: Devices | None = None,
    progress: Progress | None = None,
) -> Report:
    """Search for quicker kernels, add every trial to the file `records`, and report the gain.

    Args:
        model: Anything that `compile` takes. So are `target`, `mcpu`, `mattr`, `cc`, `shapes`,
            `typical_shapes`, `output_names`, `signature`, `winograd`, `smallest`, `precision`,
            `weights`, `state` and `state_dtype`. Records found with extents fixed also serve
            where they are dynamic.
        records: A run resumes from what this file holds. Give it to `compile`.
        seconds: For everything, the first build and the end-to-end A/B included.
        calibration: Real inputs, as for `compile`.
        tolerance: With `calibration`, first search for the fastest mix of precisions that keeps
            each float output's relative error within this. `precision="mixed"` compiles it.
        threads: The count to tune for; by default, the cores of the device.
        at: By input, the shape at which to time the extents that stay dynamic.
        inputs: Arrays or an `.npz` file to run the whole model on, in place of random values.
        start: Values of the schedules' knobs, such as `{"tile": "4x16"}`, from which to
            search in place of the default. Only what beats the default is ever compiled in.
        scheduler: The address of a Dask scheduler, on whose workers to measure.
        devices: Where trials run with no scheduler; by default, in a worker process here.
        progress: Called with the report so far.
    """
    began = time.monotonic()
    if tolerance is not None:
        _check_mix_options(tolerance, calibration, precision, scheduler or devices)
        precision = "mixed"
    elif calibration is not None and precision != "int8":
        raise Error(
            "calibration is given; also give a tolerance, such as 0.02, or precision='int8'"
        )
    options = CompileOptions(
        *(target, mcpu, mattr, cc, by_input(shapes), output_names, winograd, precision),
        typical_shapes=by_input(typical_shapes),
        smallest=smallest,
        records=records,
        calibration=calibration if tolerance is None else None,
        threads=threads,
        signature=signature,
        weights=weights,
        state=state,
        state_dtype=state_dtype,
    )
    resolved, path = options.find_target(), Path(records)
    if not isinstance(seconds, Real) or not 0 < seconds < math.inf:
        raise Error(f"seconds is {seconds!r}; give a finite number above 0")
    for name, value in (("at", at), ("start", start)):
        if value is not None and not isinstance(value, Mapping):
            raise Error(f"{name} is {value!r}; give a dict, or None")
    _check_records(path)
    mix = None
    if calibration is None or tolerance is None:
        graph = simplified_graph(model, resolved, options, Instrument())
        append_records(path, [])
    else:
        options = replace(options, threads=int(threads or usable_cores()))
        tolerance = float(tolerance)
        tell = partial(_tell_stage, progress, path, resolved, options.threads, began, seconds)
        search = partial(MixSearch, tolerance=tolerance, seconds=seconds * _MIX_SHARE, stage=tell)
        graph, mix, feed = _tune_mix(model, resolved, options, path, search, calibration)
        inputs = feed if inputs is None and at is None else inputs
    with ExitStack() as stack:
        if scheduler is not None:
            devices = stack.enter_context(closing(Farm(scheduler, resolved)))
        devices = devices or stack.enter_context(closing(ThisMachine()))
        threads = int(threads or devices.cores)
        journal = Journal(path, target_key(resolved), threads, records_for(path, resolved, threads))
        run = _Run(
            lower(graph, resolved, options.for_schedules),
            resolved,
            journal,
            began,
            seconds,
            progress,
            mix,
        )
        config = {knob: str(value) for knob, value in (start or {}).items()}
        return run.complete(devices, inputs, at, config)


def _check_mix_options(
    tolerance: object, calibration: object, precision: str, farm: object
) -> None:
    if not isinstance(tolerance, Real) or not 0 <= float(tolerance) < math.inf:
        raise Error(f"tolerance is {tolerance!r}; give a finite number from 0 up, such as 0.02")
    if calibration is None:
        raise Error("a tolerance needs calibration, the real inputs on which to measure the error")
    if precision not in ("float32", "mixed"):
        raise Error(f"precision is {precision!r}, but a tolerance searches for it; give only one")
    if farm:
        raise Error("a mix of precisions is measured on this machine; leave the scheduler out")


def _tune_mix(
    model: AnyModel,
    target: Target,
    options: CompileOptions,
    path: Path,
    search: Callable[[Builds], MixSearch],
    calibration: Feeds,
) -> tuple[Graph, MixReport, Feed]:
    """Record the best mix, and return its graph."""
    if host_of(target).architecture != os.uname().machine:
        found = f"a mix of precisions is measured here, where the target {target.name!r} cannot run"
        raise Error(f"{found}; tune on such a machine", ReturnCode.UNSUPPORTED)
    graph, digest = portable_graph(model, options, Instrument())
    append_records(path, [])
    plan, mix, feed = search(Builds(graph, target, options, options.threads)).run(calibration)
    graph, key = with_precisions(graph, plan), target_key(target)
    record = MixRecord(
        digest, key, options.threads or 1, mix.tolerance, graph.precisions, time.time()
    )
    append_records(path, [record])
    return with_formats(graph, target, options, Instrument()), mix, feed


def _tell_stage(
    progress: Progress | None,
    path: Path,
    target: Target,
    threads: int | None,
    began: float,
    budget: float,
    stage: str,
) -> None:
    if progress:
        seconds = time.monotonic() - began
        progress(Report(stage, str(path), target_key(target), threads or 1, {}, budget, seconds))


def _check_records(path: Path) -> None:
    """Refuse to append to a model or a library that was named by mistake."""
    try:
        with path.open("rb") as file:
            is_text = all(byte >= 32 or byte in b"\t\r\n" for byte in file.read(64))
    except (OSError, ValueError):
        return  # it is new, or else writing it will say what is wrong
    if not is_text:
        message = f"{path} is not a file of records; name a new file, such as model.tuning.jsonl"
        raise Error(message, ReturnCode.INVALID_FILE)


class _Run:
    def __init__(
        self,
        lowered: Lowered,
        target: Target,
        journal: Journal,
        began: float,
        budget: float,
        progress: Progress | None,
        mix: MixReport | None,
    ) -> None:
        self._mix = mix
        self._lowered, self._target, self._journal = lowered, target, journal
        self._began, self._budget, self._progress = began, budget, progress
        self._kernels: list[Kernel] = []
        self._history: list[Point] = []
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._untuned_ms = 0.0
        self._resumed = 0

    def complete(
        self, devices: Devices, inputs: Inputs | None, at: Shapes | None, start: Mapping[str, str]
    ) -> Report:
        lowered, journal, budget = self._lowered, self._journal, self._budget
        self._report("compiling")
        untuned = Build.of(lowered, self._target, ())
        feed = make_feed(untuned.description, inputs, at)
        self._shapes = shapes_of(feed)
        benchmark = ModelBenchmark(lowered, self._target, untuned, feed, devices, journal)

        self._report("profiling")
        profile_seconds = min(budget * _PROFILE_SHARE, _MAX_PROFILE)
        profile_began = self._elapsed()
        profile = benchmark.profile(profile_seconds)
        samples = profile.default
        values = profile.extents or untuned.description.symbol_values(list(self._shapes.values()))
        # A loop's index, which alone has a bound, is timed at its first iteration.
        extents = {s: values[s.name] if s.last is None else 0 for s in lowered.graph.symbols}
        builder = CandidateBuilder(self._target, extents)
        ab_seconds = min(budget * _AB_SHARE, _MAX_AB)
        overhead = untuned.link_seconds + self._elapsed() - profile_began - profile_seconds
        reserve = 2 * (ab_seconds + overhead)
        # Rather a little late than no search at all.
        reserve = max(min(reserve, budget / 3), reserve - _GRACE_SECONDS)
        self._untuned_ms = statistics.median(map(sum, samples))
        self._kernels = self._distinct_kernels(untuned, samples, builder, values)
        self._resume()

        traffic = untuned.description.weight_bytes + (untuned.description.arena_bytes or 0)
        tunable = [k for k in self._kernels if self._can_try(k, untuned, samples, builder)]
        cold_bytes = min(traffic, _MAX_COLD_BYTES)
        search = Search(tunable, builder, devices, journal, cold_bytes, self._searching)

        def seconds_left() -> float:
            winners = sum(kernel.winner is not kernel.inherited for kernel in tunable)
            return budget - self._elapsed() - reserve - winners * search.seconds_per_build

        self._searching()
        search.run(start, seconds_left)
        self._report("racing")
        race, retracted = benchmark.compare(self._kernels, ab_seconds)
        if retracted:
            self._follow_records()
        no_gain = Race(self._untuned_ms, self._untuned_ms, speedup=1.0, noise=0.0, is_gain=False)
        return self._report("done", race or no_gain, len(retracted))

    def _can_try(
        self, kernel: Kernel, untuned: Build, samples: Samples, builder: CandidateBuilder
    ) -> bool:
        """A kernel is safe to run alone only with extents that it has had in the model."""
        if kernel.lowering.group.root.operator is guard:
            return False
        if not untuned.description.symbols:
            return True
        used, steps = kernel.lowering.used_symbols, untuned.steps(kernel.uses[:1])
        if any(untuned.description.steps[step].repeats for step in steps):
            changing = symbols(*changing_extents(self._lowered.graph))
            if any(s in changing and s.last is None for s in used):
                return False
        has_run = any(samples[0][step] for step in steps)
        return has_run and all(builder.extents[s] >= 0 for s in used)

    def _distinct_kernels(
        self, untuned: Build, samples: Samples, builder: CandidateBuilder, values: Mapping[str, int]
    ) -> list[Kernel]:
        lowerings, steps = self._lowered.lowerings, untuned.description.steps
        by_problem: dict[str, list[int]] = defaultdict(list)
        for position, lowering in enumerate(lowerings):
            by_problem[problem_key(lowering, builder.extents)].append(position)
        kernels = []
        for problem, uses in by_problem.items():
            lowering, built = lowerings[uses[0]], untuned.kernels[uses[0]]
            ms = max(statistics.median(map(sum, untuned.share(samples, uses))), 1e-6)
            flops = sum(evaluate(steps[step].flops, values) for step in untuned.steps(uses))
            state = SearchState(ms, flops, Config(built.choices, speedup=1.0), tried={frozenset()})
            shape = builder.concrete(lowering.group.root.outputs[0].shape)
            schedule = built.plan.launches[-1].schedule
            kernels.append(Kernel(problem, lowering, shape, uses, schedule, state))
        return sorted(kernels, key=lambda kernel: -kernel.state.default_ms)

    def _resume(self) -> None:
        """Never repeat a trial, and try first what won at other extents or was left unproven."""
        by_outline = defaultdict(list)
        for record in self._journal.standing():
            by_outline[outline(record.problem)].append(record)
        for kernel in self._kernels:
            key = problem_key(kernel.lowering)
            for record in by_outline[outline(key)]:
                changes = frozenset(record.changes.items())
                is_own = record.problem == kernel.problem
                if is_own:
                    self._resumed += 1
                if is_own and record.verdict != "unproven":
                    kernel.state.tried.add(changes)
                elif record.verdict in ("won", "unproven"):
                    share = 1 if matches(key, record.problem) else 0.25
                    kernel.state.hints.append(Move(changes, share * (record.speedup - 1)))
        self._follow_records()

    def _follow_records(self) -> None:
        """Make each kernel's best what `compile` would build, if that was timed at these shapes."""
        built, used = recorded_kernels(self._lowered, self._target, self._journal.standing())
        for kernel in self._kernels:
            record, found = used[kernel.uses[0]], built[kernel.uses[0]]
            if record is None or record.problem == kernel.problem:
                kernel.winner = kernel.inherited = record
                kernel.state.best = Config(found.choices, record.speedup if record else 1.0)
                kernel.schedule = found.plan.launches[-1].schedule

    def _elapsed(self) -> float:
        return time.monotonic() - self._began

    def _searching(self) -> None:
        self._report("searching")

    def _report(self, stage: str, race: Race | None = None, withdrawn: int = 0) -> Report:
        kernels, seconds = self._kernels, self._elapsed()
        trials = sum(kernel.trials for kernel in kernels)
        estimate = self._untuned_ms + sum(k.state.ms - k.state.default_ms for k in kernels)
        is_unchanged = bool(self._history) and self._history[-1].latency_ms == estimate
        if self._untuned_ms and not (stage == "searching" and is_unchanged):
            self._history.append(Point(seconds, trials, estimate))
        report = Report(
            stage=stage,
            records=str(self._journal.path),
            target=self._journal.target,
            threads=self._journal.threads,
            input_shapes=self._shapes,
            budget_seconds=self._budget,
            seconds=seconds,
            trials=trials,
            failures=sum(kernel.failures for kernel in kernels),
            resumed_trials=self._resumed,
            untuned_ms=self._untuned_ms,
            estimated_ms=estimate,
            kernels=tuple(kernel.report() for kernel in kernels),
            history=tuple(self._history),
            race=race,
            withdrawn=withdrawn,
            mix=self._mix,
        )
        if self._progress:
            self._progress(report)
        return report
