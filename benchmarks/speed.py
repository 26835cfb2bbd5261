"""Compiles one model, checks its answers, and times it beside the peers."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import nnkiln
from nnkiln.runtime.arrays import Array
from nnkiln.runtime.feeds import Feed
from nnkiln.tools.benchmarking import bench
from nnkiln.tools.comparison import TOLERANCE, Comparison, compare
from nnkiln.tools.peers import failures_of, onnxruntime_session, peer_call
from nnkiln.tools.timing import Timing

from .suite import Model

TIMED, REFUSED, WRONG, FAILED = "timed", "refused", "wrong", "failed"


@dataclass(frozen=True)
class Row:
    case: str
    model: str
    quantised: bool
    status: str
    reason: str | None = None
    threads: int | None = None
    difference: float | None = None
    tolerance: float | None = None
    timings: dict[str, Timing] = field(default_factory=dict)
    speedup: float | None = None


def untimed(model: Model, error: nnkiln.Error, *, refused: bool = False) -> Row:
    return Row(model.name, model.name, model.quantised, REFUSED if refused else FAILED, str(error))


def measure_speed(
    model: Model,
    folder: Path,
    library: Path,
    thread_counts: Sequence[int],
    peers: Sequence[str],
    seconds: float,
) -> Iterator[Row]:
    """Yield a row for each input and thread count. A wrong answer is not timed."""
    file = model.file(folder)
    for case, feed in model.feeds(folder).items():
        if model.real:
            worst, tolerance = _verified(file, library, feed)
            peers = [peer for peer in peers if _can_run(peer, file, feed)]
        else:
            expected, tolerance = _reference(model, file, feed)
        for threads in thread_counts:
            if not model.real:
                worst = _check(library, feed, threads, expected, tolerance)
            timings: dict[str, Timing] = {}
            speedup = None
            if not worst.problem:
                result = bench(
                    file, library, against=peers, threads=threads, seconds=seconds, inputs=feed
                )
                timings, speedup = result.timings, result.speedup
            yield Row(
                case=case,
                model=model.name,
                quantised=model.quantised,
                status=WRONG if worst.problem else TIMED,
                reason=worst.problem and f'output "{worst.name}" {worst.problem}',
                threads=threads,
                difference=worst.difference,
                tolerance=tolerance,
                timings=timings,
                speedup=speedup,
            )


def _verified(file: Path, library: Path, feed: Feed) -> tuple[Comparison, float]:
    """`verify` allows for what makes a real model's own answers differ, such as its noise."""
    outputs = nnkiln.verify(file, library, inputs=feed).outputs
    return max(outputs, key=lambda one: (one.problem is not None, one.difference)), TOLERANCE


def _can_run(peer: str, file: Path, feed: Feed) -> bool:
    try:
        peer_call(peer, file, feed, 1)
    except nnkiln.Error as error:
        print(f"left out: {str(error)[:300]}", file=sys.stderr)
        return False
    return True


def _reference(model: Model, file: Path, feed: Feed) -> tuple[list[Array], float]:
    """Return ONNX Runtime's answer, and how far from it ours may be."""
    with failures_of("onnxruntime", file):
        plain = onnxruntime_session(file, 1, optimise=False).run(None, feed)
        if not model.quantised:
            return plain, TOLERANCE
        optimised = onnxruntime_session(file, 1).run(None, feed)
    # One rounding that falls the other way spreads, so even its own two answers are far apart.
    own = max(compare("", *pair).difference for pair in zip(optimised, plain, strict=True))
    return plain, max(2 * own, TOLERANCE)


def _check(
    library: Path, feed: Feed, threads: int, expected: Sequence[Array], tolerance: float
) -> Comparison:
    with nnkiln.load(library, threads) as net:
        outputs = zip(net.outputs, net.run(feed), expected, strict=True)
        found = [compare(tensor.name, ours, theirs, tolerance) for tensor, ours, theirs in outputs]
    return max(found, key=lambda one: (one.problem is not None, one.difference))
