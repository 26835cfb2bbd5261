"""Checks each layer against ONNX Runtime, and then times the two, interleaved.

The exit status is 1 if an answer is wrong or a layer is refused.
"""

from __future__ import annotations

import argparse
import re
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from onnx.reference import ReferenceEvaluator

import nnkiln
from nnkiln.runtime.feeds import Feed
from nnkiln.runtime.resource_limits import usable_cores
from nnkiln.tools.comparison import TOLERANCE, compare
from nnkiln.tools.peers import onnxruntime_session
from nnkiln.tools.timing import cpu_model, time_interleaved

from ..__main__ import counts
from ..report import markdown_table
from . import arithmetic, movement, sampled, windows
from .graphs import Net

LAYERS = dict(layer for family in (windows, arithmetic, movement) for layer in family.layers())
_BLOCKS = 3


def build(name: str) -> tuple[bytes, Feed]:
    net = Net()
    return net.model(LAYERS[name](net)).SerializeToString(), net.feed


def compile_layer(name: str, library: Path) -> str | None:
    """Return why it cannot be compiled, if so."""
    try:
        nnkiln.compile(build(name)[0], library)
    except nnkiln.Error as error:
        return str(error)
    return None


def measure(name: str, library: Path, threads: int, seconds: float) -> tuple[float, float]:
    """Return our median in milliseconds, and ONNX Runtime's."""
    model, feed = build(name)
    theirs = partial(onnxruntime_session(model, threads).run, None, feed)
    with nnkiln.load(library, threads) as net:
        # ONNX Runtime's transforms of awkward lengths are off by up to a thousandth.
        oracle: Any = (
            partial(ReferenceEvaluator(model).run, None, feed) if "DFT" in name else theirs
        )
        for ours, expected in zip(net.run(feed), oracle(), strict=True):
            # Quantising may round the other way.
            tolerance = 1 / 128 if expected.dtype == "uint8" else TOLERANCE
            if problem := compare(name, ours, expected, tolerance).problem:
                raise nnkiln.Error(f"the output {problem}")
        calls = {"ours": partial(net.run, feed), "theirs": theirs}
        timings = time_interleaved(calls, seconds, _BLOCKS, rests=threads > 1)
    return timings["ours"].median_ms, timings["theirs"].median_ms


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.layers", description=__doc__)
    add = parser.add_argument
    add("pattern", nargs="?", default="", type=re.compile, help="of the layers' names")
    add("--threads", type=counts, default="1,2", help="default: %(default)s")
    add("--seconds", type=float, default=0.1, help="for each engine in each row; default: 0.1")
    add("--random", type=int, metavar="N", help="take so many layers of random shapes instead")
    add("--seed", type=int, default=0, help="of those shapes; default: 0")
    options = parser.parse_args()
    if options.random:  # the workers are forked, and find a layer here by its name
        LAYERS.clear()
        LAYERS.update(sampled.layers(options.random, options.seed))
    names = list(filter(options.pattern.search, LAYERS))
    speedups: dict[int, dict[str, float]] = {threads: {} for threads in options.threads}
    failed = False
    with tempfile.TemporaryDirectory(prefix="nnkiln-") as folder:
        libraries = [Path(folder, f"layer{i}.so") for i in range(len(names))]
        with ProcessPoolExecutor(usable_cores(), get_context("fork")) as pool:
            refusals = list(pool.map(compile_layer, names, libraries))
        for name, library, refusal in zip(names, libraries, refusals, strict=True):
            cells = []
            try:
                if refusal:
                    raise nnkiln.Error(refusal)
                for threads in options.threads:
                    ours, theirs = measure(name, library, threads, options.seconds)
                    speedups[threads][name] = theirs / ours
                    cells.append(f"{theirs / ours:6.2f} {ours:8.3f} ms")
            except nnkiln.Error as error:
                failed, cells = True, [f"FAILED: {error}"]
            print(*cells, name, sep="  ", flush=True)
    rows = []
    for threads, found in speedups.items():
        if found:
            worst = min(found, key=found.__getitem__)
            slow = sum(speedup < 1 / 1.5 for speedup in found.values())
            mean = f"{statistics.geometric_mean(found.values()):.2f}"
            rows.append([threads, len(found), mean, slow, f"{found[worst]:.2f}, {worst}"])
    titles = ["Threads", "Layers", "Geometric mean", "Over 1.5 times slower", "Worst"]
    print(f"\n{cpu_model()}\n\n{markdown_table(titles, rows)}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
