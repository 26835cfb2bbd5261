"""Searches for the fastest mix of precisions whose error is within a tolerance."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..compiler.passes.precision.calibration import calibrate, listed, read_feeds
from ..compiler.passes.precision.choosing import integer_settings
from ..compiler.passes.precision.layers import PRECISIONS, Layer, find_layers, is_possible
from ..compiler.passes.precision.lowering import with_precisions
from ..compiler.passes.precision.settings import Plan, Setting
from ..ir.builder import errors_from
from ..runtime.dtypes import is_float
from ..runtime.errors import Error
from ..runtime.feeds import Feed, Feeds
from ..runtime.loader import Network
from ..targets.cpu import Cpu
from .layer_errors import Builds, worst_error
from .report import LayerReport, LayerTrial, MixPoint, MixReport

_HELD_OUT_EVERY = 3
# Other inputs than the calibration's may be a little worse.
_MARGIN = 0.92
# A smaller gain, of a layer or of the model, may be noise, and is not worth any error.
_MIN_GAIN = 1.03
_MAX_MIXES = 6
# Layers with a smaller share of the model's time are not worth two more builds.
_MIN_SURVEYED = 0.1
# Of the budget: for one pass over the feeds, one timing, and one precision's errors by layer.
_PASS_SHARE, _TIMING_SHARE, _ERRORS_SHARE = 0.02, 0.01, 0.06
# The share after which no further precision is tried, to leave time for the mixes.
_SURVEY_SHARE = 0.55
_MIN_TIMINGS, _MAX_TIMINGS = 3, 200


@dataclass(frozen=True)
class _Option:
    setting: Setting
    saved_ms: float
    error: float


@dataclass
class MixSearch:
    """`stage` is told what is going on. `seconds` is a target, which one build may overrun."""

    builds: Builds
    tolerance: float
    seconds: float
    stage: Callable[[str], None]
    _began: float = field(default_factory=time.monotonic)

    def run(self, calibration: Feeds) -> tuple[Plan, MixReport, Feed]:
        """Return the best plan, an account of the search, and a feed to time the model on."""
        items = listed(calibration)
        self._layers = find_layers(self.builds.graph)
        self._plans: list[tuple[Plan, MixPoint]] = []
        self._trials: dict[Layer, dict[str, LayerTrial]] = defaultdict(dict)
        self._options: dict[Layer, list[_Option]] = defaultdict(list)
        self.stage("compiling")
        with self.builds.network(self.builds.graph) as net:
            self._float: Network = net
            self._take_feeds(dict(read_feeds(items, self._float.description)))
            for precision in PRECISIONS:
                if not self._plans or self._share_used() < _SURVEY_SHARE:
                    self._survey(precision)
            self._search()
        return *self._best(), self._searched[0]

    def _share_used(self) -> float:
        return (time.monotonic() - self._began) / self.seconds

    def _take_feeds(self, feeds: Mapping[str, Feed]) -> None:
        """Take as many as there is time for, spread over all, and hold some out."""
        if not any(is_float(y.dtype) for y in self._float.outputs):
            raise Error("the model has no float output for a tolerance to bound; use output_names")
        if len(feeds) < 2:
            raise Error("the calibration has one feed; give more, so that some can check the mix")
        labels = list(feeds)
        with errors_from(labels[0]):
            self._float.run(feeds[labels[0]])
            self._run_seconds = sum(_step_times(self._float, feeds[labels[0]])) / 1e3 + 1e-5
        count = max(int(self.seconds * _PASS_SHARE / self._run_seconds), 2 * _HELD_OUT_EVERY)
        chosen = np.linspace(0, len(labels) - 1, min(count, len(labels))).astype(int)
        self._searched: list[Feed] = []
        self._held_out: list[Feed] = []
        self._expected: dict[int, list[np.ndarray]] = {}
        for number, label in enumerate(labels[position] for position in chosen):
            (self._held_out if number % _HELD_OUT_EVERY == 1 else self._searched).append(
                feeds[label]
            )
            with errors_from(label):
                self._expected[id(feeds[label])] = self._float.run(feeds[label])
        (times,) = self._timings(self._float)
        self._float_ms = _by_layer(self._layers, self._float, times)
        self._whole_ms = float(times.sum())

    def _survey(self, precision: str) -> None:
        """Measure each layer's time and error in one precision."""
        cpu = self.builds.target
        assert isinstance(cpu, Cpu)
        layers = [layer for layer in self._layers if is_possible(layer, precision, cpu)]
        if sum(self._float_ms[layer] for layer in layers) <= _MIN_SURVEYED * self._whole_ms:
            return
        self.stage(f"measuring {precision}")
        plan: Plan = dict.fromkeys(layers, Setting(precision))
        if precision == "int8":
            inputs = (layer.x for layer in layers if not layer.is_nested)
            statistics = calibrate(self.builds.graph, inputs, self._searched, lambda *_: None)
            plan = integer_settings(layers, statistics, cpu)
        times = self._measure(plan, f"all {precision}")
        gaining = {x: plan[x] for x in plan if times[x] * _MIN_GAIN < self._float_ms[x]}
        runs = int(self.seconds * _ERRORS_SHARE / (2 * self._run_seconds))
        errors = self.builds.layer_errors(gaining, self._searched, runs)
        for layer in plan:
            self._trials[layer][precision] = LayerTrial(times[layer], errors.get(layer))
            if layer in errors and math.isfinite(errors[layer]):
                saved = self._float_ms[layer] - times[layer]
                self._options[layer].append(_Option(plan[layer], saved, errors[layer]))

    def _search(self) -> None:
        """Errors add roughly as squares. Each mix that is built corrects the next estimate."""
        allowed, tried = self.tolerance * _MARGIN, [{}, *(plan for plan, _ in self._plans)]
        for number in range(1, _MAX_MIXES + 1):
            plan, estimate = best_mix(self._options, allowed)
            is_late = self._share_used() > 1 and any(map(self._passes, self._points()))
            if plan in tried or is_late:
                return
            tried.append(plan)
            self.stage(f"trying mix {number}")
            self._measure(plan, f"mix {number}")
            point = self._plans[-1][1]
            found = max(point.error, point.held_out_error * _MARGIN)
            # Aiming a little low lets the search end on the right side.
            ratio = 0.97 * self.tolerance * _MARGIN / found if found else 2
            allowed = estimate * min(max(ratio, 0.25), 2)

    def _measure(self, plan: Plan, label: str) -> dict[Layer, float]:
        """Note a plan's latency and error, and return its layers' times."""
        with self.builds.network(with_precisions(self.builds.graph, plan)) as net:
            error, held_out = (
                self._error(net, feeds) for feeds in (self._searched, self._held_out)
            )
            ours, floats = self._timings(net, self._float)
            # The machine's speed drifts, so only the ratio is comparable with earlier timings.
            ours = ours * self._whole_ms / floats.sum()
            self._plans.append((plan, MixPoint(label, float(ours.sum()), error, held_out)))
            return _by_layer(self._layers, net, ours)

    def _error(self, net: Network, feeds: Sequence[Feed]) -> float:
        try:
            found = [net.run(feed) for feed in feeds]
        except Error:  # an index that the float model computes may now be out of range
            return math.inf
        return worst_error(found, [self._expected[id(feed)] for feed in feeds])

    def _timings(self, *nets: Network) -> list[np.ndarray]:
        """Return each network's median time for each step, from runs in turn."""
        count = int(self.seconds * _TIMING_SHARE / (2 * self._run_seconds))
        rounds = [
            [_step_times(net, self._searched[0], warm=len(nets) > 1) for net in nets]
            for _ in range(min(max(count // 2, _MIN_TIMINGS), _MAX_TIMINGS))
        ]
        return [np.median(samples, 0) for samples in zip(*rounds, strict=True)]

    def _points(self) -> list[MixPoint]:
        return [point for _, point in self._plans]

    def _passes(self, point: MixPoint) -> bool:
        return point.error <= self.tolerance * _MARGIN and point.held_out_error <= self.tolerance

    def _best(self) -> tuple[Plan, MixReport]:
        start = MixPoint("float32", self._whole_ms, 0.0, 0.0)
        gaining = [
            (plan, point)
            for plan, point in self._plans
            if self._passes(point) and point.latency_ms * _MIN_GAIN < self._whole_ms
        ]
        plan, best = min(gaining, key=lambda pair: pair[1].latency_ms, default=({}, start))
        layers = tuple(
            LayerReport(
                name=layer.name,
                shape=layer.weight.shape,
                precision=plan[layer].precision if layer in plan else "float32",
                float_ms=self._float_ms[layer],
                trials=self._trials[layer],
            )
            for layer in self._layers
        )
        counts = len(self._searched), len(self._held_out)
        return plan, MixReport(self.tolerance, *counts, best, (start, *self._points()), layers)


def best_mix(options: Mapping[Layer, Sequence[_Option]], allowed: float) -> tuple[Plan, float]:
    """Take what saves most for its squared error, while it fits. Return the estimated error too."""
    chosen: dict[Layer, _Option] = {}
    room = allowed**2
    while True:
        moves = []
        for layer, candidates in options.items():
            now = chosen.get(layer)
            for option in candidates:
                gain = option.saved_ms - (now.saved_ms if now else 0)
                cost = option.error**2 - (now.error**2 if now else 0)
                if gain > 0 and cost <= room:
                    moves.append((gain / max(cost, 1e-30), cost, layer, option))
        if not moves:
            plan = {layer: chosen[layer].setting for layer in options if layer in chosen}
            return plan, math.hypot(*(option.error for option in chosen.values()))
        _, cost, layer, option = max(moves, key=lambda move: move[0])
        chosen[layer], room = option, room - cost


def _step_times(net: Network, feed: Feed, warm: bool = False) -> list[float]:
    if warm:  # the other network has just had the caches
        net.run(feed)
    return [(end - start) / 1e6 for start, end in net.profile(feed)]


def _by_layer(layers: Sequence[Layer], net: Network, times: np.ndarray) -> dict[Layer, float]:
    """Share each step's time among the layers whose nodes it computes."""
    by_source: dict[str, list[Layer]] = defaultdict(list)
    for layer in layers:
        by_source[layer.node.source].append(layer)
    found = dict.fromkeys(layers, 0.0)
    for step, milliseconds in zip(net.description.steps, times.tolist(), strict=True):
        owners = [layer for source in step.sources for layer in by_source.get(source, ())]
        for layer in owners:
            found[layer] += milliseconds / len(owners)
    return found
