"""Generate text with distilgpt2 and a key-value cache, beside ONNX Runtime.

    python -m benchmarks.decoding [--threads 1 2] [--past 16 512]

One library reads the prompt, with an empty cache, and then makes each token. It must choose the
same tokens as ONNX Runtime, or nothing is timed.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeAlias

import numpy as np

import nnkiln
from nnkiln.runtime.arrays import Array
from nnkiln.runtime.feeds import Feed, read_arrays
from nnkiln.tools.peers import onnxruntime_session
from nnkiln.tools.timing import time_interleaved

from .suite import BUILD, Model, build_missing

Engine: TypeAlias = Callable[[Feed], Sequence[Array]]

MODEL = Model("distilgpt2_cache")
TOKENS = 20


def greedy_steps(engine: Engine, feed: Feed) -> Iterator[Feed]:
    """Yield the inputs of each step after the prompt. Its ids are the token just chosen."""
    while True:
        logits, *cache = engine(feed)
        ids, mask = logits[:, -1:].argmax(-1), np.pad(feed["attention_mask"], ((0, 0), (0, 1)))
        mask[:, -1] = 1
        feed = dict(zip(feed, [ids, mask, *cache], strict=True))
        yield feed


def generate(engine: Engine, prompt: Feed) -> list[int]:
    return [step["input_ids"].item() for step in islice(greedy_steps(engine, prompt), TOKENS)]


def report(engines: dict[str, Engine], prompt: Feed, pasts: Sequence[int], seconds: float) -> None:
    def line(case: str, calls: dict[str, Callable[[], object]], tokens: int = 1) -> None:
        ours, theirs = (t.median_ms / tokens for t in time_interleaved(calls, seconds).values())
        print(
            f"  {case}: {ours:.2f} ms a token, ONNX Runtime {theirs:.2f} ms, {theirs / ours:.2f}x",
            flush=True,
        )

    whole = {name: partial(generate, engine, prompt) for name, engine in engines.items()}
    line(f"the prompt and {TOKENS} tokens", dict(whole), TOKENS)
    for past in pasts:
        ids = np.resize(prompt["input_ids"], (1, past))
        longer = {**prompt, "input_ids": ids, "attention_mask": np.ones_like(ids)}
        step = next(greedy_steps(engines["onnxruntime"], longer))
        line(f"one step after {past}", {name: partial(run, step) for name, run in engines.items()})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models-dir", type=Path, default=BUILD / "models", help="their folder")
    parser.add_argument("--exporter-python", type=Path, help="one that has requirements.txt")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--past", type=int, nargs="*", default=[16, 512], help="cache lengths")
    parser.add_argument("--seconds", type=float, default=2.0, help="for each timing")
    args = parser.parse_args()

    build_missing([MODEL], args.models_dir, args.exporter_python)
    file, prompt = MODEL.file(args.models_dir), read_arrays(MODEL.sample(args.models_dir))
    with tempfile.TemporaryDirectory(prefix="nnkiln-") as folder:
        library = nnkiln.compile(file, Path(folder, "model.so"))
        for threads in args.threads:
            with nnkiln.load(library, threads) as net:
                peer = partial(onnxruntime_session(file, threads).run, None)
                engines: dict[str, Engine] = {"nnkiln": net.run, "onnxruntime": peer}
                ours, theirs = (generate(engine, prompt) for engine in engines.values())
                if ours != theirs:
                    print(f"error: nnkiln chose {ours}, ONNX Runtime {theirs}", file=sys.stderr)
                    return 1
                print(f"threads {threads}: the same {TOKENS} tokens, {ours}")
                report(engines, prompt, args.past, args.seconds)
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except nnkiln.Error as error:
        sys.exit(f"error: {error}")
