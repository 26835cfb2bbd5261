"""How time grows with the batch: one library with a dynamic batch, at 1 and at 10."""

from __future__ import annotations

import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import nnkiln
from nnkiln.runtime.feeds import read_arrays

from .suite import Model

FACTOR = 10


@dataclass(frozen=True)
class Scaling:
    model: str
    threads: int
    factor: int
    time_ratio: float


def measure_scaling(
    model: Model, folder: Path, scratch: Path, threads: int, seconds: float
) -> Scaling:
    """Alternate `FACTOR` single runs with one batched run, and take the median ratio of times."""
    sample = read_arrays(model.sample(folder))
    batched = {name: np.concatenate([x] * FACTOR) for name, x in sample.items()}
    library = nnkiln.compile(_with_dynamic_batch(model.file(folder)), scratch / "batched.so")
    ratios: list[float] = []
    # A network each, so that neither pays for a change of shape.
    with nnkiln.load(library, threads) as small, nnkiln.load(library, threads) as large:
        small.run(sample), large.run(batched)
        deadline = time.perf_counter() + seconds
        while len(ratios) < 5 or time.perf_counter() < deadline:
            start = time.perf_counter()
            for _ in range(FACTOR):
                small.run(sample)
            middle = time.perf_counter()
            large.run(batched)
            ratios.append(FACTOR * (time.perf_counter() - middle) / (middle - start))
    return Scaling(model.name, threads, FACTOR, statistics.median(ratios))


def _with_dynamic_batch(file: Path) -> onnx.ModelProto:
    """Free the first axis of the inputs, and of the flattening before a classifier."""
    model = onnx.load(file)
    graph = model.graph
    for value in (*graph.input, *graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    del graph.value_info[:]
    shapes = {node.input[1] for node in graph.node if node.op_type == "Reshape"}
    for tensor in graph.initializer:
        if tensor.name in shapes and list(tensor.dims) == [2]:
            flattened = np.array([-1, numpy_helper.to_array(tensor)[1]], np.int64)
            tensor.CopyFrom(numpy_helper.from_array(flattened, tensor.name))
    return model
