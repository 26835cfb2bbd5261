"""Converts networks with MindSpore Lite 2.0, checks our answers, and times both in turn.

Its wheel needs Python 3.7, so it runs in a process of its own:

    python3.7 -m pip install mindspore-lite==2.0.0 numpy
    python -m benchmarks.mindspore --python python3.7
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import onnx

import nnkiln
from nnkiln.runtime.feeds import Feed, read_arrays, write_arrays
from nnkiln.tools.timing import BLOCKS, Timing, cpu_model
from nnkiln.tools.verification import verify

from . import mindspore_peer
from .suite import BUILD, MODELS, build_missing

NETWORKS = ("mobilenetv2", "resnet18", "minilm")
TARGET = 1.3
_REST_SECONDS = 0.1  # an idle pool spins, on the cores that the other engine needs

Block = Callable[[float], list[int]]


def converted(source: Path, python: str) -> Path:
    result = source.with_suffix(".ms")
    if not result.exists():
        model = onnx.load(source)
        # The converter refuses a pool's dilations, even if they are all 1.
        for node in (node for node in model.graph.node if node.op_type == "MaxPool"):
            for attribute in [x for x in node.attribute if x.name == "dilations"]:
                if set(attribute.ints) == {1}:
                    node.attribute.remove(attribute)
        with tempfile.TemporaryDirectory(prefix="nnkiln-") as folder:
            onnx.save(model, plain := Path(folder, source.name))
            command = [python, mindspore_peer.__file__, "convert", plain, source.with_suffix("")]
            subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
    return result


def feed_for(library: Path, sample: Feed) -> Feed:
    """The converter makes images channels last, and int64 into int32."""
    feed = {}
    for port in nnkiln.inspect(library).inputs:
        array = sample[port.name]
        array = array.transpose(0, 2, 3, 1) if array.ndim == 4 else array
        feed[port.name] = array.astype(port.dtype, order="C")
    return feed


@contextmanager
def peer(python: str, model: Path, feed: Feed, threads: int) -> Iterator[tuple[Path, Block]]:
    """Yield the file of MindSpore Lite's answers, and what has it time a block."""
    with tempfile.TemporaryDirectory(prefix="nnkiln-") as folder:
        inputs, answers = Path(folder, "inputs.npz"), Path(folder, "answers.npz")
        write_arrays(inputs, {f"in{i}": array for i, array in enumerate(feed.values())})
        command = map(
            str, [python, mindspore_peer.__file__, "run", model, inputs, threads, answers]
        )
        pipe = subprocess.PIPE
        with subprocess.Popen(list(command), stdin=pipe, stdout=pipe, text=True) as child:

            def reply() -> list[int]:
                assert child.stdout is not None
                if not (line := child.stdout.readline()):
                    raise SystemExit(f"error: MindSpore Lite cannot run {model}")
                return list(json.loads(line))

            def block(seconds: float) -> list[int]:
                print(seconds, file=child.stdin, flush=True)
                return reply()

            reply()
            yield answers, block


def medians(blocks: list[Block], seconds: float) -> list[float]:
    """Time interleaved blocks, and start each round with another engine."""
    samples: list[list[int]] = [[] for _ in blocks]
    for round_ in range(BLOCKS):
        for turn in range(len(blocks)):
            engine = (round_ + turn) % len(blocks)
            time.sleep(_REST_SECONDS)
            samples[engine] += blocks[engine](seconds / BLOCKS)
    return [Timing.of(found).median_ms for found in samples]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NETWORKS, help="models of the suite")
    parser.add_argument("--python", required=True, help="a Python 3.7 with mindspore-lite")
    parser.add_argument("--models-dir", type=Path, default=BUILD / "models")
    parser.add_argument("--exporter-python", type=Path, help="one with requirements.txt")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=2.0, help="for each engine and row")
    options = parser.parse_args()
    models, folder = [MODELS[name] for name in options.names], options.models_dir
    build_missing(models, folder, options.exporter_python)
    speedups: dict[int, list[float]] = {threads: [] for threads in options.threads}
    titles = [f"{x}, {n}" for n in speedups for x in ("nnkiln ms", "MindSpore Lite ms", "Speed")]
    print(f"{cpu_model()}; the titles end in the number of threads\n")
    print(f"| Model | Difference | {' | '.join(titles)} |\n|---|{'--:|' * (len(titles) + 1)}")
    for model in models:
        file = converted(model.file(folder), options.python)
        library = nnkiln.compile(file, folder / f"{model.name}.ms.so")
        feed = feed_for(library, read_arrays(model.sample(folder)))
        cells, difference = [], 0.0
        for threads, found in speedups.items():
            with peer(options.python, file, feed, threads) as (answers, theirs):
                checked = verify(library, expected=answers, threads=threads)
                if not checked.passed:
                    raise SystemExit(f"error: {model.name} is wrong: {checked.explanation}")
                difference = max(difference, *(y.difference for y in checked.outputs))
                with nnkiln.load(library, threads=threads) as net:
                    ours = partial(mindspore_peer.time_block, partial(net.run, feed))
                    our_ms, their_ms = medians([ours, theirs], options.seconds)
            found.append(their_ms / our_ms)
            cells += [f"{our_ms:.2f}", f"{their_ms:.2f}", f"{found[-1]:.2f}"]
        print(f"| {model.name} | {difference:.0e} | {' | '.join(cells)} |", flush=True)
    means = [statistics.geometric_mean(found) for found in speedups.values()]
    print(f"| Geometric mean | |{''.join(f' | | {mean:.2f} |' for mean in means)}")
    return int(min(means) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
