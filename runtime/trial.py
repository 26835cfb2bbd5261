"""Checks a candidate library and times it against others. This is all that a device runs.

A trial runs the code in it, so take trials only from those you trust.
"""

from __future__ import annotations

import math
import mmap
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate, cycle
from pathlib import Path

import numpy as np

from .description import read_description
from .dtypes import from_bfloat16_bits, is_float, picklable
from .errors import Error
from .loader import Network, load
from .memory import Array, aligned_empty

FORMAT_VERSION = 1

# The same code, loaded twice, can differ by this much through where its memory happens to lie.
MIN_GAIN = 0.01
_MIN_SAMPLES = 4
# A sample is long enough to outlast the clock's jitter, and short enough to share the machine's.
_SAMPLE_SECONDS = 0.001
_MAX_RUNS_IN_SAMPLE = 8
# A run this long gains next to nothing from what the one before left in the caches.
_WARM_NANOSECONDS = 15_000_000
# A candidate that seems to win is timed afresh for this many times as long.
_CONFIRMATION = 3
# Each copy of the weights costs a few Python objects. Past this many they are spread out instead.
_MAX_COPIES = 256
# Of the largest element. Another algorithm rounds differently, but a fault is far beyond these.
_TOLERANCES = {"bfloat16": 5e-2, "float16": 1e-2, "float32": 2e-4, "float64": 1e-10}
_PAGE = 4096


@dataclass(frozen=True)
class Executable:
    """A library to time. `weights` are inputs of its own, and only the steps in `timed` count."""

    library: bytes = field(repr=False)
    weights: Mapping[str, Array] = field(default_factory=dict, repr=False)
    timed: tuple[int, int | None] = (0, None)  # as a slice

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"weights": picklable(self.weights)}


@dataclass(frozen=True)
class Trial:
    """Is `candidate` right, as `default` is, and quicker than `incumbent`?

    Between two uses of a weight the real model reads `cold_bytes` of other memory. With `screens`,
    a short timing comes first and ends the trial unless the candidate is ahead. A trial that is not
    over after `limit_seconds` has hung.
    """

    default: Executable
    incumbent: Executable
    candidate: Executable
    inputs: Mapping[str, Array] = field(repr=False)
    threads: int
    seconds: float
    limit_seconds: float
    cold_bytes: int = 0
    screens: bool = True
    tolerance: float | None = None  # for floats, in place of one kernel's
    version: int = FORMAT_VERSION

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"inputs": picklable(self.inputs)}


@dataclass(frozen=True)
class Outcome:
    """For each library, the milliseconds of each step in each sample. Samples pair up by position.

    A `failure` is the candidate's fault, unless `is_lost`: then the device went away.
    """

    default: Sequence[Sequence[float]] = ()  # empty if the candidate lost the screening
    incumbent: Sequence[Sequence[float]] = ()
    candidate: Sequence[Sequence[float]] = ()
    failure: str | None = None
    is_lost: bool = False
    extents: Mapping[str, int] | None = None  # of a model timed against itself, if data decides any


@dataclass(frozen=True)
class Comparison:
    """`speedup` is above 1 if the second is quicker. `noise` is twice its standard error."""

    first_ms: float
    second_ms: float
    speedup: float
    noise: float

    @classmethod
    def of(cls, first: Sequence[Sequence[float]], second: Sequence[Sequence[float]]) -> Comparison:
        # A step with no tasks may take no time that the clock can see.
        a, b = (
            np.maximum([sum(sample) for sample in samples], 1e-6) for samples in (first, second)
        )
        low, middle, high = np.percentile(np.log(a / b), [25, 50, 75])
        # The median's standard error is 0.93 of the interquartile range over the root of the count.
        noise = 2 * 0.93 * float(high - low) / math.sqrt(len(a))
        return cls(float(np.median(a)), float(np.median(b)), math.exp(middle), noise)

    @property
    def is_gain(self) -> bool:
        return self.speedup > 1 + max(self.noise, MIN_GAIN)

    @property
    def is_loss(self) -> bool:
        return 1 / self.speedup > 1 + max(self.noise, MIN_GAIN)


def run_trial(trial: Trial) -> Outcome:
    """Run a trial in this process, which a faulty candidate may crash or hang."""
    if trial.version != FORMAT_VERSION:
        message = f"the trial has version {trial.version}, but this device runs {FORMAT_VERSION}"
        return Outcome(failure=f"{message}; install the same nnkiln on both", is_lost=True)
    try:
        with tempfile.TemporaryDirectory(prefix="nnkiln-") as folder:
            return _run(trial, Path(folder))
    except Error as error:
        return Outcome(failure=str(error))
    except (OSError, MemoryError) as error:
        return Outcome(failure=f"the device cannot hold the trial: {error!r}", is_lost=True)


def _run(trial: Trial, folder: Path) -> Outcome:
    executables = (trial.default, trial.incumbent, trial.candidate)
    paths = {id(executable): folder / f"{i}.so" for i, executable in enumerate(executables)}
    for executable in {id(executable): executable for executable in executables}.values():
        paths[id(executable)].write_bytes(executable.library)
    inputs = {name: _aligned(array) for name, array in trial.inputs.items()}

    def timed(chosen: Sequence[Executable], seconds: float) -> list[list[list[float]]]:
        """Load the libraries anew, so that a second timing does not inherit the first's luck."""
        distinct = {id(executable): executable for executable in chosen}
        with ExitStack() as stack:
            nets = [stack.enter_context(load(paths[key], trial.threads)) for key in distinct]
            found = _interleaved(nets, list(distinct.values()), inputs, trial.cold_bytes, seconds)
        return [found[list(distinct).index(id(executable))] for executable in chosen]

    if trial.candidate is not trial.default:
        expected, found = (
            _results(paths[id(executable)], {**inputs, **executable.weights}, trial.threads)
            for executable in (trial.default, trial.candidate)
        )
        outputs = read_description(paths[id(trial.default)]).document["outputs"]
        for wanted, got, output in zip(expected, found, outputs, strict=True):
            if not _agrees(wanted, got, output["dtype"], trial.tolerance):
                return Outcome(failure="its output differs from the default's")
    if trial.screens:
        incumbent, candidate = timed(executables[1:], trial.seconds)
        if Comparison.of(incumbent, candidate).speedup < 1 + MIN_GAIN:
            return Outcome((), incumbent, candidate)
    seconds = trial.seconds * (_CONFIRMATION if trial.screens else 1)
    default, incumbent, candidate = timed(executables, seconds)
    is_profile = trial.candidate is trial.default
    extents = _extents(paths[id(trial.default)], inputs) if is_profile else None
    return Outcome(default, incumbent, candidate, extents=extents)


def _extents(path: Path, inputs: Mapping[str, Array]) -> dict[str, int] | None:
    if not read_description(path).symbols:
        return None
    with load(path) as net:
        return net.extents(inputs)


def _aligned(array: Array) -> Array:
    copy = aligned_empty(array.shape, array.dtype, array.nbytes)
    copy[...] = array
    return copy


def _results(path: Path, inputs: Mapping[str, Array], threads: int) -> list[Array]:
    with load(path, threads) as net:
        return net.run(inputs)


def _agrees(expected: Array, found: Array, dtype: str, tolerance: float | None) -> bool:
    if expected.shape != found.shape:
        return False
    if dtype == "bfloat16":  # which a device without ml_dtypes has as bits
        expected, found = map(from_bfloat16_bits, (expected, found))
    if not is_float(expected.dtype):
        return bool(np.array_equal(expected, found))
    finite = np.isfinite(expected)
    if not finite.all():
        if not np.array_equal(expected[~finite], found[~finite], equal_nan=True):
            return False
        expected, found = expected[finite], found[finite]
    allowed = max(tolerance or 0, _TOLERANCES[dtype])
    with np.errstate(all="ignore"):
        error = float(np.abs(expected - found).max(initial=0))
    return error <= allowed * float(np.abs(expected).max(initial=0))


def _interleaved(
    nets: Sequence[Network],
    executables: Sequence[Executable],
    inputs: Mapping[str, Array],
    cold_bytes: int,
    seconds: float,
) -> list[list[list[float]]]:
    feeds = _cold_feeds(executables, inputs, cold_bytes)
    samples: list[list[list[float]]] = [[] for _ in nets]
    order = list(range(len(nets)))
    for net, feed in zip(nets, feeds, strict=True):
        net.profile(next(feed))  # touches the pages
    deadline = time.perf_counter() + seconds
    while len(samples[0]) < _MIN_SAMPLES or time.perf_counter() < deadline:
        for i in order:
            samples[i].append(_sample(nets[i], feeds[i], slice(*executables[i].timed)))
        order = [*order[1:], order[0]]
    return samples


def _sample(net: Network, feeds: Iterator[Mapping[str, Array]], timed: slice) -> list[float]:
    """Return each step's median. A short first run only takes the caches from the last library."""

    def run() -> list[int]:
        spans = net.profile(next(feeds))
        if net.description.symbols:  # steps may repeat or be left out
            return [0, *accumulate(end - start for start, end in spans)]
        return [0, *(end for _, end in spans)]

    ends = [run()]
    if ends[0][-1] < _WARM_NANOSECONDS:
        deadline = time.perf_counter() + _SAMPLE_SECONDS
        ends = [run()]
        while len(ends) < _MAX_RUNS_IN_SAMPLE and time.perf_counter() < deadline:
            ends.append(run())
    steps: list[float] = (np.median(np.diff(ends)[:, timed], axis=0) / 1e6).tolist()
    return steps


def _cold_feeds(
    executables: Sequence[Executable], inputs: Mapping[str, Array], cold_bytes: int
) -> list[Iterator[Mapping[str, Array]]]:
    """Give each run the oldest of many copies of the weights. A flush would evict the rest too."""
    sizes = [
        _padded(array.nbytes) for executable in executables for array in executable.weights.values()
    ]
    if not sum(sizes):
        return [cycle([{**inputs, **executable.weights}]) for executable in executables]
    copies = min(max(-(-cold_bytes // sum(sizes)), 1), _MAX_COPIES)
    memory = _memory(1 << (max(copies * sum(sizes), cold_bytes) - 1).bit_length())
    feeds: list[list[Mapping[str, Array]]] = [[] for _ in executables]
    offset = 0
    for _ in range(copies):
        for executable, own in zip(executables, feeds, strict=True):
            feed = dict(inputs)
            for name, array in executable.weights.items():
                feed[name] = np.ndarray(array.shape, array.dtype, memory, offset)
                feed[name][...] = array
                offset += _padded(array.nbytes)
            own.append(feed)
    memory[offset:cold_bytes] = 0  # the rest of the model's traffic
    return [cycle(own) for own in feeds]


def _padded(size: int) -> int:
    return -(-size // _PAGE) * _PAGE


@lru_cache(maxsize=1)
def _memory(size: int) -> Array:
    """Kept from trial to trial, since touching new pages takes longer than most timings."""
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)
