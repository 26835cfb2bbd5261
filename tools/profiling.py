"""`nnkiln.profile`: where a run's time goes."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeAlias

import numpy as np

from ..runtime.description import Place, evaluate
from ..runtime.errors import Error, ReturnCode
from ..runtime.feeds import AnyShapes, Feed, Inputs, make_feed, shapes_of
from ..runtime.loader import Network, load
from .libraries import File, check_not_among, library_of, target_for
from .timing import Progress, check_seconds, cpu_model, silent, time_interleaved

_MIN_RUNS = 3
_MAX_RUNS = 1000

Span: TypeAlias = tuple[int, int]  # start and end, in nanoseconds


@dataclass(frozen=True)
class KernelTime:
    step: int  # its place in the run
    kernel: str
    sources: tuple[str, ...]
    shape: tuple[int, ...]
    schedule: str
    median_ms: float
    share: float  # of all the kernels' time
    flops: int
    gflops: float | None  # None if the kernel counts no arithmetic
    share_of_peak: float | None
    place: Place = "host"


@dataclass(frozen=True)
class Profile:
    cpu: str
    threads: int
    input_shapes: dict[str, tuple[int, ...]]
    latency_ms: float  # of a whole call that is not profiled
    peak_gflops: float | None  # measured, with as many threads; None on an accelerator
    runs: int
    kernels: list[KernelTime]  # slowest first
    device: str | None = None  # the accelerator


def profile(
    model: File,
    *,
    target: str | None = None,
    threads: int | None = None,
    seconds: float = 1.0,
    inputs: Inputs | None = None,
    shapes: AnyShapes | None = None,
    output_names: Sequence[str] | None = None,
    signature: str | None = None,
    records: File | None = None,
    seed: int = 0,
    trace: File | None = None,
    progress: Progress = silent,
) -> Profile:
    """Time each kernel of a model or library. `trace` gets the median run, for Perfetto."""
    check_seconds(seconds)
    check_not_among(trace, model, inputs, records)
    options = {
        "shapes": shapes,
        "output_names": output_names,
        "signature": signature,
        "records": records,
    }
    compiled = library_of(
        model, progress, target=target_for(model, target), threads=threads, **options
    )
    with compiled as path, load(path, threads) as net:
        feed = make_feed(net.description, inputs, shapes, seed)
        calls = {"run": partial(net.run, feed)}
        latency = time_interleaved(calls, seconds, progress=progress)["run"]
        progress("profiling", 0, 1)
        runs, symbols = _profiled_runs(net, feed, seconds), net.extents(feed)
    peak = None if net.description.device else _peak(net.threads, progress)
    kernels = _kernel_times(net, symbols, runs, peak)
    if trace:
        runs.sort(key=lambda spans: max((end for _, end in spans), default=0))
        write_trace(Path(trace), kernels, runs[len(runs) // 2])
    kernels.sort(key=lambda kernel: -kernel.median_ms)
    cpu, sizes, device = cpu_model(), shapes_of(feed), net.device_name
    return Profile(cpu, net.threads, sizes, latency.median_ms, peak, len(runs), kernels, device)


def _peak(threads: int, progress: Progress) -> float:
    progress("measuring the peak", 0, 1)
    from .peak import measure_peak

    return measure_peak(threads)


def _profiled_runs(net: Network, feed: Feed, seconds: float) -> list[list[Span]]:
    runs: list[list[Span]] = []
    deadline = time.perf_counter() + seconds
    while len(runs) < _MIN_RUNS or (len(runs) < _MAX_RUNS and time.perf_counter() < deadline):
        runs.append(net.profile(feed))
    return runs


def _kernel_times(
    net: Network, symbols: Mapping[str, int], runs: Sequence[Sequence[Span]], peak: float | None
) -> list[KernelTime]:
    medians = np.median([[end - start for start, end in run] for run in runs], axis=0).tolist()
    total = sum(medians) or 1
    kernels = []
    for index, (step, nanoseconds) in enumerate(zip(net.description.steps, medians, strict=True)):
        if not any(run[index][1] for run in runs) and net.description.symbols:
            continue  # it is in a branch that these inputs do not take
        flops = 0 if step.repeats else evaluate(step.flops, symbols)
        gflops = flops / nanoseconds if flops and nanoseconds else None
        kernel = KernelTime(
            step=index,
            kernel=step.kernel,
            sources=step.sources,
            shape=tuple(evaluate(extent, symbols) for extent in step.shape),
            schedule=step.schedule,
            median_ms=nanoseconds / 1e6,
            share=nanoseconds / total,
            flops=flops,
            gflops=gflops,
            share_of_peak=gflops / peak if gflops and peak else None,
            place=step.place,
        )
        kernels.append(kernel)
    return kernels


def write_trace(path: Path, kernels: Sequence[KernelTime], spans: Sequence[Span]) -> None:
    kernel_spans = [spans[kernel.step] for kernel in kernels]
    events = [
        {
            "name": kernel.schedule,
            "cat": "kernel",
            "ph": "X",
            "pid": 1,
            "tid": 1,
            "ts": start / 1e3,
            "dur": (end - start) / 1e3,
            "args": {
                "kernel": kernel.kernel,
                "sources": kernel.sources,
                "shape": kernel.shape,
                "flops": kernel.flops,
            },
        }
        for kernel, (start, end) in zip(kernels, kernel_spans, strict=True)
    ]
    try:
        path.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}))
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}", ReturnCode.INVALID_PATH) from None
