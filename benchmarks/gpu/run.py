"""Checks built libraries on this machine's GPU, and times them beside PyTorch.

    python -m benchmarks.gpu.run FOLDER

Run it in the folder that `benchmarks.gpu.build` wrote, which has the loader. It needs NumPy, and
PyTorch for the comparison. Each time is a median from a NumPy input to a NumPy output, so both
sides pay for their copies. The sides take turns.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import nnkiln

# Of the largest output. Float16 has three digits, and the errors of a few dozen layers add up.
_TOLERANCES = {"float32": 2e-5, "float16": 1e-2}
_ROUNDS, _CALLS, _WARM_UP = 10, 20, 5


def _pytorch(name: str, precision: str, x: NDArray[Any]) -> dict[str, Callable[[], object]]:
    """PyTorch keeps its defaults, so that cuDNN may round float32 to TF32, and tunes cuDNN."""
    import torch

    from .models import make

    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    dtype = getattr(torch, precision)
    model, source = make(name).to("cuda", dtype), torch.from_numpy(x)

    def forward(tensor: Any) -> Any:
        return model(tensor.to(dtype) if tensor.is_floating_point() else tensor).float()

    def eager() -> object:
        return forward(source.cuda()).cpu().numpy()

    eager()
    graph, held = torch.cuda.CUDAGraph(), source.cuda()
    with torch.cuda.graph(graph):
        result = forward(held)

    def replay() -> object:
        held.copy_(source)
        graph.replay()
        return result.cpu().numpy()

    return {"eager": eager, "graph": replay}


def _milliseconds(sides: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(_ROUNDS):
        for name, call in sides.items():
            for number in range(_WARM_UP + _CALLS):
                start = time.perf_counter()
                call()
                if number >= _WARM_UP:
                    times[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(found) for name, found in times.items()}


def _measure(library: Path) -> bool:
    name, target, precision, _ = library.name.split(".")
    arrays, is_right = list(np.load(library.with_name(f"{name}.npz")).values()), True
    with nnkiln.load(library) as network:
        for x, expected in zip(arrays[::2], arrays[1::2], strict=True):
            sides: dict[str, Callable[[], object]] = {"nnkiln": partial(network.run, [x])}
            if find_spec("torch"):
                sides |= _pytorch(name, precision, x)
            first, times = network.run([x])[0], _milliseconds(sides)
            error = np.abs(first - expected).max() / np.abs(expected).max()
            is_steady = np.array_equal(first, network.run([x])[0])
            passes = bool(error <= _TOLERANCES[precision]) and is_steady
            is_right &= passes
            ours = times.pop("nnkiln")
            peers = [f"{t:.3f} ({t / ours:.2f}x)" for t in times.values()] or ["", ""]
            label = name if len(arrays) == 2 else f"{name}, {x.shape[1]} tokens"
            verdict = f"{error:.1e}" + " WRONG" * (not passes)
            print("|", " | ".join([label, target, precision, verdict, f"{ours:.3f}", *peers]), "|")
    return is_right


def main() -> int:
    parser = argparse.ArgumentParser(description="Check and time GPU libraries.")
    parser.add_argument("folder", type=Path)
    libraries = sorted(parser.parse_args().folder.glob("*.so"))
    if not libraries:
        parser.error("the folder has no libraries; write them with benchmarks.gpu.build")
    print("| Model | Target | Precision | Error | nnkiln, ms | PyTorch eager | In a CUDA graph |")
    print("|---" * 7 + "|")
    return 0 if all(list(map(_measure, libraries))) else 1


if __name__ == "__main__":
    sys.exit(main())
