"""Compares libraries by the wall clock, apart from the tuner's own timing."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

import nnkiln
from nnkiln.runtime.arrays import Array
from nnkiln.runtime.feeds import Feed
from nnkiln.tools.comparison import compare
from nnkiln.tools.timing import Call, time_interleaved

_SAMPLE_SECONDS = 0.2
_REST_SECONDS = 0.1  # an idle thread pool spins, on the cores that the next library needs


@dataclass(frozen=True)
class Comparison:
    samples: Mapping[str, Sequence[float]]  # by library, the median milliseconds in each sample

    def time(self, name: str) -> str:
        return f"{np.median(self.samples[name]):#.4g}"

    def speed(self, name: str, over: str) -> str:
        """Return the median ratio of paired samples, and its quartiles."""
        ratios = np.divide(self.samples[over], self.samples[name])
        return "{:.3f} ({:.3f} to {:.3f})".format(*np.percentile(ratios, [50, 25, 75]))


def time_libraries(
    libraries: Mapping[str, Path],
    feed: Feed,
    expected: Sequence[Array],
    threads: int,
    seconds: float,
    **others: Call,
) -> Comparison:
    """Time each library and each other call for `seconds`, in rounds whose order rotates."""
    order = [*libraries, *others]
    samples: dict[str, list[float]] = {name: [] for name in order}
    for _ in range(max(round(seconds / _SAMPLE_SECONDS), 1)):
        for name in order:
            with ExitStack() as stack:
                call = others.get(name)
                if call is None:
                    # Loaded anew, so that no one placement in memory decides the result.
                    net = stack.enter_context(nnkiln.load(libraries[name], threads))
                    check(name, net.run(feed), expected)
                    call = partial(net.run, feed)
                time.sleep(_REST_SECONDS)
                timing = time_interleaved({name: call}, _SAMPLE_SECONDS, blocks=1)[name]
            samples[name].append(timing.median_ms)
        order = [*order[1:], order[0]]
    return Comparison(samples)


def check(name: str, found: Sequence[Array], expected: Sequence[Array]) -> None:
    for ours, theirs in zip(found, expected, strict=True):
        if problem := compare(name, ours, theirs).problem:
            raise nnkiln.Error(f"the output of {name} {problem}")
