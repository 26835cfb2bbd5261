"""MindSpore Lite's converter and runtime, for `benchmarks.mindspore`. This runs in Python 3.7.

python mindspore_peer.py convert MODEL.onnx OUTPUT
python mindspore_peer.py run MODEL.ms INPUTS.npz THREADS ANSWERS.npz
"""

from __future__ import annotations

import gc
import json
import sys
import time
from importlib import import_module
from typing import Any, Callable  # noqa: UP035

import numpy as np

_WARM_UP_SHARE = 0.25


def time_block(call: Callable[[], object], seconds: float) -> list[int]:
    """Warm up, and return the nanoseconds of each call."""
    gc.disable()
    for length in _WARM_UP_SHARE * seconds, seconds:
        samples: list[int] = []
        while sum(samples) < length * 1e9:
            start = time.perf_counter_ns()
            call()
            samples.append(time.perf_counter_ns() - start)
    gc.enable()
    return samples


def convert(source: str, output: str) -> None:
    lite = import_module("mindspore_lite")
    converter = lite.Converter()
    converter.save_type = lite.ModelType.MINDIR_LITE
    converter.convert(lite.FmkType.ONNX, source, output)


def load(path: str, feed: list[Any], threads: int) -> Callable[[], list[Any]]:
    """Return a call from NumPy arrays to NumPy arrays, with the model resized to them."""
    lite = import_module("mindspore_lite")
    context, model = lite.Context(), lite.Model()
    context.target = ["cpu"]
    context.cpu.thread_num = threads
    model.build_from_file(path, lite.ModelType.MINDIR_LITE, context)
    shapes = [list(array.shape) for array in feed]
    if [tensor.shape for tensor in model.get_inputs()] != shapes:
        model.resize(model.get_inputs(), shapes)
    inputs = model.get_inputs()

    def call() -> list[Any]:
        for position, array in enumerate(feed):
            inputs[position].set_data_from_numpy(array)
        return [tensor.get_data_to_numpy() for tensor in model.predict(inputs)]

    return call


def run(path: str, inputs: str, threads: str, answers: str) -> None:
    """Save the answers, and then time a block for each line of seconds that is sent."""
    stored = dict(np.load(inputs))
    call = load(path, [stored[f"in{i}"] for i in range(len(stored))], int(threads))
    np.savez(answers, **stored, **{f"out{i}": y for i, y in enumerate(call())})
    print("[]", flush=True)
    for line in sys.stdin:
        print(json.dumps(time_block(call, float(line))), flush=True)


if __name__ == "__main__":
    commands: dict[str, Callable[..., None]] = {"convert": convert, "run": run}
    commands[sys.argv[1]](*sys.argv[2:])
