"""What a model costs besides its runs: compiling, starting and memory."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import nnkiln

from .suite import HERE, Model

_STARTS = 3


@dataclass(frozen=True)
class CompileTime:
    model: str
    empty_cache_s: float
    full_cache_s: float
    model_mb: float
    library_mb: float
    peak_mb: float  # of the compiler's own process, with an empty cache


@dataclass(frozen=True)
class Startup:
    """By engine, the medians over fresh processes, with the files in the page cache."""

    model: str
    threads: int
    first_result_ms: dict[str, float]
    peak_mb: dict[str, float]


def measure_compiling(model: Model, folder: Path) -> CompileTime:
    with tempfile.TemporaryDirectory(prefix="nnkiln-") as scratch:
        arguments = ("compile", model.file(folder), Path(scratch, "model.so"))
        empty, full = (_probe(*arguments, NNKILN_CACHE_DIR=f"{scratch}/cache") for _ in range(2))
        sizes = [file.stat().st_size / 1e6 for file in arguments[1:]]
    return CompileTime(
        model.name, empty["seconds"], full["seconds"], sizes[0], sizes[1], empty["peak_mb"]
    )


def measure_startup(model: Model, folder: Path, library: Path, threads: int) -> Startup:
    files = {"nnkiln": library, "onnxruntime": model.file(folder)}
    rounds = [
        {name: _probe(name, file, model.sample(folder), threads) for name, file in files.items()}
        for _ in range(_STARTS)
    ]

    def medians(key: str) -> dict[str, float]:
        return {name: statistics.median(each[name][key] for each in rounds) for name in files}

    return Startup(model.name, threads, medians("first_result_ms"), medians("peak_mb"))


def _probe(*arguments: object, **environment: str) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.probe", *map(str, arguments)]
    done = subprocess.run(
        command, cwd=HERE.parent, env=os.environ | environment, capture_output=True, text=True
    )
    if done.returncode:
        raise nnkiln.Error(f"{' '.join(command)} failed: {done.stderr.strip()}")
    result: dict[str, float] = json.loads(done.stdout)
    return result
