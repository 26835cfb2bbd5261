"""One measurement that needs a fresh process. Prints JSON.

python -m benchmarks.probe compile MODEL LIBRARY
python -m benchmarks.probe nnkiln|onnxruntime LIBRARY|MODEL INPUTS THREADS
"""

from __future__ import annotations

import json
import re
import sys
import time
from pathlib import Path

import nnkiln
from nnkiln.runtime.feeds import read_arrays
from nnkiln.tools.peers import import_peer, onnxruntime_session


def compile_time(model: str, library: str) -> dict[str, float]:
    """Importing TVM counts, since every compile waits for it."""
    start = time.perf_counter()
    nnkiln.compile(model, library)
    return {"seconds": time.perf_counter() - start, "peak_mb": _peak_mb()}


def first_result(engine: str, file: str, inputs: str, threads: str) -> dict[str, float]:
    """Importing the engine counts towards the memory, but not the time."""
    feed = read_arrays(Path(inputs))
    if engine == "nnkiln":
        load = nnkiln.load
        start = time.perf_counter()
        runner = load(file, int(threads))
        runner.run(feed)
    else:
        import_peer(engine)
        start = time.perf_counter()
        runner = session = onnxruntime_session(Path(file), int(threads))
        session.run(None, feed)
    milliseconds = (time.perf_counter() - start) * 1e3
    return {"first_result_ms": milliseconds, "peak_mb": _peak_mb()}


def _peak_mb() -> float:
    # `ru_maxrss` would include the peak of the process that started this one.
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024 / 1e6


if __name__ == "__main__":
    kind, *rest = sys.argv[1:]
    print(json.dumps(compile_time(*rest) if kind == "compile" else first_result(kind, *rest)))
