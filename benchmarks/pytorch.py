"""`torch.compile` with our back end, beside Inductor with freezing and eager PyTorch.

    make bench-torch [ARGS="minilm --threads 1"]

Each model is compiled once with dynamic shapes, or with --static for its first input alone.
A first call starts with empty caches.
"""

from __future__ import annotations

import argparse
import copy
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import torch
import transformers

from nnkiln.tools.timing import cpu_model, time_interleaved

from .report import markdown_table

_TITLES = (
    *("Model", "Input", "Threads", "nnkiln (ms)", "Inductor (ms)", "Eager (ms)"),
    *("Over Inductor", "Difference"),
)


class Recurrent(torch.nn.Module):
    """A keyword spotter: a GRU's cell over a window. Dynamo gives `nn.GRU` to no back end."""

    def __init__(self) -> None:
        super().__init__()
        self.cell, self.head = torch.nn.GRUCell(40, 128), torch.nn.Linear(128, 12)

    def forward(self, frames: Any) -> tuple[Any]:
        state = frames.new_zeros(len(frames), 128)
        for frame in frames.unbind(1):
            state = self.cell(frame, state)
        return (self.head(state),)


def _tokens(length: int) -> dict[str, Any]:
    ids = torch.randint(1000, 20000, (1, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


# Each gives a model, and its inputs by their size.
MODELS: dict[str, Callable[[], tuple[Any, dict[str, dict[str, Any]]]]] = {
    "minilm": lambda: (
        transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"),
        {f"{n} tokens": _tokens(n) for n in (16, 128)},
    ),
    "resnet50": lambda: (
        transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"),
        {f"{n}x{n}": {"pixel_values": torch.randn(1, 3, n, n)} for n in (224, 288)},
    ),
    "recurrent": lambda: (
        Recurrent(),
        {f"batch of {n}": {"frames": torch.randn(n, 20, 40)} for n in (2, 16)},
    ),
}


def measure(
    name: str, threads: int, seconds: float, static: bool
) -> tuple[list[list[Any]], list[float]]:
    """Return a row for each input, and the seconds of each back end's first call."""
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    model, feeds = MODELS[name]()
    feeds = dict(list(feeds.items())[:1]) if static else feeds
    engines, first_calls = {"eager": model.eval()}, []
    # Ours goes first, and so pays for the imports that both share.
    for backend, options in ("nnkiln", None), ("inductor", {"freezing": True}):
        start = time.perf_counter()
        own = copy.deepcopy(model)
        engines[backend] = torch.compile(own, backend=backend, dynamic=not static, options=options)
        engines[backend](**next(iter(feeds.values())))
        first_calls.append(time.perf_counter() - start)
    rows = []
    for size, feed in feeds.items():
        calls = {key: partial(engine, **feed) for key, engine in engines.items()}
        answers = {key: call()[0] for key, call in calls.items()}
        gap = (answers["nnkiln"] - answers["eager"]).abs().max() / answers["eager"].abs().max()
        timings = time_interleaved(calls, seconds)
        times = [timings[key].median_ms for key in ("nnkiln", "inductor", "eager")]
        rows.append([name, size, threads, *times, times[1] / times[0], float(gap)])
    return rows, first_calls


def _in_new_process(*arguments: Any) -> Any:
    with tempfile.TemporaryDirectory() as caches:
        os.environ.update(NNKILN_CACHE_DIR=caches, TORCHINDUCTOR_CACHE_DIR=caches, TMPDIR=caches)
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            return process.submit(measure, *arguments).result()


def paragraphs(names: list[str], threads: int, seconds: float, static: bool) -> Iterator[str]:
    results = {name: _in_new_process(name, threads, seconds, static) for name in names}
    rows = [row for found, _ in results.values() for row in found]
    cells = [[*x[:3], *(f"{n:.3g}" for n in x[3:6]), f"{x[6]:.2f}", f"{x[7]:.0e}"] for x in rows]
    yield markdown_table(_TITLES, cells)
    yield f"Geometric mean over Inductor: {statistics.geometric_mean(x[6] for x in rows):.2f}"
    firsts = [[name, *(f"{n:.1f}" for n in first)] for name, (_, first) in results.items()]
    yield markdown_table(("First call", "nnkiln (s)", "Inductor (s)"), firsts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", choices=[*MODELS, []], help="default: all")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=2.0)
    parser.add_argument("--static", action="store_true")
    args = parser.parse_args()
    print(f"{cpu_model()}, PyTorch {torch.__version__}\n")
    for threads in args.threads:
        for paragraph in paragraphs(
            args.models or list(MODELS), threads, args.seconds, args.static
        ):
            print(paragraph, end="\n\n", flush=True)


if __name__ == "__main__":
    main()
