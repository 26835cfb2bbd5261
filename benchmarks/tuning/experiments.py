"""Each experiment tunes one subject from nothing, and returns a row of its table."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias
from unittest import mock

import numpy as np

import nnkiln
from nnkiln.runtime.feeds import shapes_of
from nnkiln.schedules.choices import Choices
from nnkiln.tools.peers import onnxruntime_session

from ..suite import HERE, Model
from .comparison import Comparison, check, time_libraries
from .layers import LAYERS, Layer

Row: TypeAlias = dict[str, object]

_TOKENS = 128


@dataclass(frozen=True)
class Setting:
    seconds: float
    ab_seconds: float
    threads: int
    models: Path
    folder: Path  # empty, and kept: for the records, the report and the plot
    scratch: Path

    @property
    def records(self) -> Path:
        return self.folder / "records.jsonl"


def whole_model(name: str, setting: Setting) -> Row:
    """Run the command as a user would. Its wall time includes starting Python and compiling."""
    model = Model(name, lengths=(_TOKENS if name.startswith("minilm") else None,))
    ((case, feed),) = model.feeds(setting.models).items()
    file, threads = model.file(setting.models), setting.threads
    command = [sys.executable, "-m", "nnkiln.cli", "tune", file, "--records", setting.records]
    command += ["--seconds", str(setting.seconds), "--threads", str(threads), "--json"]
    command += ["--plot", setting.folder / "plot.png"]
    command += [f"--at={k}={','.join(map(str, s))}" for k, s in shapes_of(feed).items()]
    start = time.perf_counter()
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True)
    wall = time.perf_counter() - start
    if done.returncode:
        raise nnkiln.Error(f"nnkiln tune ended with status {done.returncode}")
    (setting.folder / "report.json").write_text(done.stdout)
    report = json.loads(done.stdout)
    libraries = _libraries(file, setting)
    expected = onnxruntime_session(file, 1, optimise=False).run(None, feed)
    result = time_libraries(libraries, feed, expected, threads, setting.ab_seconds)
    improved = sum(bool(kernel["choices"]) for kernel in report["kernels"])
    return {
        "Model": case,
        "Wall time (s)": f"{wall:.0f}",
        "Trials": report["trials"],
        "Trials a second": f"{report['trials'] / wall:.1f}",
        "Kernels changed": f"{improved} of {len(report['kernels'])}",
        "Untuned (ms)": result.time("untuned"),
        "Tuned (ms)": result.time("tuned"),
        "Speed-up": result.speed("tuned", "untuned"),
        "In the tuner's A/B": f"{report['race']['speedup']:.3f}",
    }


def rate(name: str, setting: Setting) -> Row:
    wall, trials = _tune(LAYERS[name], setting)
    return {
        "Layer": LAYERS[name],
        "Wall time (s)": f"{wall:.1f}",
        "Trials": trials,
        "Trials a second": f"{trials / wall:.1f}",
    }


def recovery(name: str, setting: Setting) -> Row:
    """Make the default of every knob a bad value, and tune from there."""
    layer, pick = LAYERS[name], Choices.pick

    def pick_badly(
        self: Choices,
        knob: str,
        options: Iterable[Any],
        label: Callable[[Any], str] = str,
        also: Iterable[Any] = (),
    ) -> Any:
        # The smallest size that is valid, such as a tile of one register, or else the last resort.
        options, also = list(options), list(also)
        return pick(self, knob, [also[0] if also else options[-1], *options], label, also)

    with (
        mock.patch.object(Choices, "pick", pick_badly),
        mock.patch.dict(os.environ, NNKILN_CACHE_DIR=str(setting.scratch / "bad")),
    ):
        wall, trials = _tune(layer, setting)
        libraries = _libraries(layer.model(), setting)
    libraries["default"] = nnkiln.compile(layer.model(), setting.scratch / "default.so")
    result = _compare_layer(layer, libraries, setting)
    return {
        "Layer": layer,
        "Wall time (s)": f"{wall:.0f}",
        "Trials": trials,
        "Default (ms)": result.time("default"),
        "Bad start (ms)": result.time("untuned"),
        "Tuned from it (ms)": result.time("tuned"),
        "Speed over the default": result.speed("tuned", "default"),
    }


def metaschedule(name: str, setting: Setting) -> Row:
    import tvm

    layer, folder = LAYERS[name], setting.folder
    os.environ["TVM_NUM_THREADS"] = str(setting.threads)
    command = [sys.executable, "-m", "benchmarks.tuning.stock", name]
    command += map(str, [setting.seconds, setting.threads, folder])
    with (folder / "stock.log").open("w") as log:
        if subprocess.run(command, cwd=HERE.parent, stdout=log, stderr=log).returncode:
            raise nnkiln.Error(f"MetaSchedule failed; see {log.name}")
    stock = json.loads((folder / "stock.json").read_text())
    wall, trials = _tune(layer, setting)

    (x, weight), expected = layer.operands(), layer.expected()
    packed = np.resize(weight, stock["packed_shape"])  # only its size bears on the time
    x, weight, packed, y = map(tvm.runtime.tensor, (x, weight, packed, np.zeros_like(expected)))
    whole, timed = (tvm.runtime.load_module(str(folder / f"{n}.so")) for n in ("whole", "timed"))
    cores = os.sched_getaffinity(0)
    whole["main"](x, weight, y)
    os.sched_setaffinity(
        0, cores
    )  # TVM's pool pins its caller, and later tuning would inherit that
    check("MetaSchedule", [y.numpy()], [expected])
    libraries = _libraries(layer.model(), setting)
    result = _compare_layer(layer, libraries, setting, stock=partial(timed["main"], x, packed, y))
    return {
        "Layer": layer,
        "MetaSchedule's effort": f"{stock['trials']} trials in {stock['seconds']:.0f} s",
        "Ours": f"{trials} trials in {wall:.0f} s",
        "MetaSchedule (ms)": result.time("stock"),
        "Untuned (ms)": result.time("untuned"),
        "Tuned (ms)": result.time("tuned"),
        "Speed over MetaSchedule": result.speed("tuned", "stock"),
    }


def _tune(layer: Layer, setting: Setting) -> tuple[float, int]:
    model, tune, start = layer.model(), nnkiln.tune, time.perf_counter()
    report = tune(model, setting.records, seconds=setting.seconds, threads=setting.threads)
    return time.perf_counter() - start, report.trials


def _libraries(model: Path | nnkiln.Builder, setting: Setting) -> dict[str, Path]:
    return {
        name: nnkiln.compile(
            model, setting.scratch / f"{name}.so", records=records, threads=setting.threads
        )
        for name, records in (("untuned", None), ("tuned", setting.records))
    }


def _compare_layer(
    layer: Layer, libraries: dict[str, Path], setting: Setting, **others: Callable[[], object]
) -> Comparison:
    feed = {"x": layer.operands()[0]}
    return time_libraries(
        libraries, feed, [layer.expected()], setting.threads, setting.ab_seconds, **others
    )
