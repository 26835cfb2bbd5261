"""What shipping costs: one library for every x86-64, and being able to stop a run.

python -m benchmarks.shipping [MODEL]...
"""

from __future__ import annotations

import os
import shutil
import signal
import sys
import tempfile
import threading
import time
import timeit
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from onnx import parser

import nnkiln

from .suite import BUILD, MODELS, build_missing

_SECONDS, _WAIT, _STOPS = 12.0, 0.1, 10
_ENDLESS = """<ir_version: 10, opset_import: ["": 21]>
endless (int64 trips, float x) => (float y) <bool yes = {1}> {
    y = Loop(trips, yes, x) <body = body (int64 i, bool goes, float a) => (bool on, float b) {
        on = Identity(goes)  b = Neg(a)
    }>
}"""


def _paired(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Return each call's median time as a share of the first's just before, which cancels drift."""
    rounds, deadline = [], time.perf_counter() + _SECONDS
    while time.perf_counter() < deadline:
        rounds.append([min(timeit.repeat(call, number=1, repeat=2)) for call in calls.values()])
    times = np.array(rounds)
    return dict(zip(calls, np.median(times / times[:, :1], 0).tolist(), strict=True))


def levels(name: str, scratch: Path) -> Iterator[str]:
    """Compare each level of `x86-64` with the library for that level alone."""
    model, folder = MODELS[name], BUILD / "models"
    build_missing([model], folder, None)
    every, v3, host = (
        nnkiln.compile(model.file(folder), scratch / f"{target}.so", target=target)
        for target in ("x86-64", "x86-64-v3", "host")
    )
    yield f"{name}: {every.stat().st_size / v3.stat().st_size:.3f} times the size of x86-64-v3"
    for threads in (1, 2):
        nets = {"v3": nnkiln.load(v3, threads), "host": nnkiln.load(host, threads)}
        for most in ("x86-64-v3", ""):
            os.environ["NNKILN_MAX_LEVEL"] = most
            nets[most] = nnkiln.load(shutil.copy(every, scratch / f"{most}{threads}-.so"), threads)
        for case, feed in model.feeds(folder).items():
            wanted = nets["host"].run(feed)[0]
            error = max(np.abs(x.run(feed)[0] - wanted).max() for x in nets.values())
            calls = {key: partial(net.run, feed) for key, net in nets.items()}
            ms = _paired(calls)
            yield (
                f"{case}, {threads} threads: on AVX2 {ms['v3'] / ms['x86-64-v3']:.2f} times the "
                f"speed of x86-64-v3; as {nets[''].description.level} {ms['v3'] / ms['']:.2f}, "
                f"and {ms['host'] / ms['']:.2f} of host's; error {error / np.abs(wanted).max():.0e}"
            )


def stopping(scratch: Path) -> Iterator[str]:
    net = nnkiln.load(nnkiln.compile(parser.parse_model(_ENDLESS), scratch / "endless.so"))
    feed = [np.array(2**62), np.array(0, "f")]

    def interrupted() -> None:
        threading.Timer(_WAIT, os.kill, (os.getpid(), signal.SIGINT)).start()
        net.run(feed)

    def lateness(run: Callable[[], object]) -> float:
        start = time.perf_counter()
        with suppress(nnkiln.Error, KeyboardInterrupt):
            run()
        return time.perf_counter() - start - _WAIT

    signal.signal(signal.SIGINT, signal.default_int_handler)
    for way, run in ("timeout", partial(net.run, feed, timeout=_WAIT)), ("Ctrl-C", interrupted):
        worst = max(lateness(run) for _ in range(_STOPS))
        yield f"an endless Loop ends at most {1000 * worst:.1f} ms after its {way}"


def main() -> None:
    names = sys.argv[1:] or ("resnet50", "minilm")
    for measure in [*(partial(levels, name) for name in names), partial(stopping)]:
        with tempfile.TemporaryDirectory(prefix="nnkiln-") as scratch:
            for line in measure(Path(scratch)):
                print(line, flush=True)


if __name__ == "__main__":
    main()
