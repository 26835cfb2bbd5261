"""Times several engines fairly on a machine whose speed drifts."""

from __future__ import annotations

import gc
import math
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np

from ..runtime.errors import Error

Call: TypeAlias = Callable[[], object]
# A stage's name, how much of it is done, and out of how much.
Progress: TypeAlias = Callable[[str, int, int], None]

BLOCKS = 5
# An idle pool spins for tens of milliseconds, on the cores that the next engine needs.
_REST_SECONDS = 0.1
_WARM_UP_SHARE = 0.25
_MIN_CALLS = 2


def silent(stage: str, done: int, total: int) -> None:
    """The `Progress` that reports nothing."""


@dataclass(frozen=True)
class Timing:
    """The time of one call. A tenth of the calls were under `p10_ms`, and a tenth over `p90_ms`."""

    median_ms: float
    p10_ms: float
    p90_ms: float
    calls: int

    @classmethod
    def of(cls, nanoseconds: Sequence[int]) -> Timing:
        median, low, high = (float(n) / 1e6 for n in np.percentile(nanoseconds, [50, 10, 90]))
        return cls(median, low, high, len(nanoseconds))


def check_seconds(seconds: float) -> None:
    if not 0 < seconds < math.inf:
        raise Error(f"seconds is {seconds}; give a finite number above 0")


def time_interleaved(
    calls: Mapping[str, Call],
    seconds: float,
    blocks: int = BLOCKS,
    progress: Progress = silent,
    rests: bool = True,
) -> dict[str, Timing]:
    """Time each call for `seconds` in all, in short interleaved blocks, so all share the noise.

    Each block starts with a rest and a warm-up, and each round with a different engine.
    Engines with no pool need no `rests`.
    """
    check_seconds(seconds)
    names = list(calls)
    samples: dict[str, list[int]] = {name: [] for name in names}
    for round_ in range(blocks):
        for position in range(len(names)):
            progress("timing", round_ * len(names) + position, blocks * len(names))
            name = names[(round_ + position) % len(names)]
            if rests and len(names) > 1:
                time.sleep(_REST_SECONDS)
            _block(calls[name], seconds / blocks * _WARM_UP_SHARE, min_calls=1)
            samples[name] += _block(calls[name], seconds / blocks, _MIN_CALLS)
    return {name: Timing.of(found) for name, found in samples.items()}


def _block(call: Call, seconds: float, min_calls: int) -> list[int]:
    clock, collecting = time.perf_counter_ns, gc.isenabled()
    samples: list[int] = []
    gc.disable()
    try:
        end = clock()
        deadline = end + seconds * 1e9
        while end < deadline or len(samples) < min_calls:
            start = clock()
            call()
            end = clock()
            samples.append(end - start)
    finally:
        if collecting:
            gc.enable()
    return samples


def cpu_model() -> str:
    try:
        text = Path("/proc/cpuinfo").read_text()
    except OSError:
        text = ""
    fields = dict(re.findall(r"^(.+?)\s*: (.+)$", text, re.MULTILINE))
    name: str = fields.get("model name", os.uname().machine)
    # A virtual machine often gives only the brand, which spans many generations.
    numbers = [
        f"{key} {fields[key]}" for key in ("cpu family", "model", "CPU part") if key in fields
    ]
    return f"{name} ({', '.join(numbers).replace('cpu ', '')})" if numbers else name
