"""Programs from PyPI, unedited, on ONNX Runtime and with `nnkiln.onnxruntime` in its place.

    make bench-applications

Both copies of a program run in one process, in turns. The start-up times are from new processes.
"""

from __future__ import annotations

import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

import nnkiln
from nnkiln.tools.peers import import_peer
from nnkiln.tools.timing import cpu_model, time_interleaved

from .report import markdown_table
from .suite import HERE

_ENGINES = ("nnkiln.onnxruntime", "onnxruntime")
_STARTS = 7
_START = """
import sys, time, numpy
start = time.perf_counter()
import {} as ort
ort.InferenceSession(sys.argv[1])
print(time.perf_counter() - start)
"""


def imported_with(engine: str, program: str) -> Any:
    """Import a fresh copy of a program, in which `onnxruntime` is the engine."""
    real = import_peer("onnxruntime")
    for name in [name for name in sys.modules if name.partition(".")[0] == program]:
        del sys.modules[name]
    sys.modules["onnxruntime"] = import_module(engine)
    try:
        return import_module(program)
    finally:
        sys.modules["onnxruntime"] = real


def page(width: int, lines: int) -> Any:
    """Return an image of some lines of Python's manual."""
    from PIL import Image, ImageDraw, ImageFont

    words, image = topics["objects"].split(), Image.new("RGB", (width, 45 * lines + 30), "white")
    draw, font, count = ImageDraw.Draw(image), ImageFont.load_default(24), width // 110
    for line in range(lines):
        draw.text((20, 20 + 45 * line), " ".join(words[line * count :][:count]), "black", font)
    return np.asarray(image)


def ocr(package: Any, image: Any) -> Callable[[], list[tuple[Any, float]]]:
    engine = package.RapidOCR()
    return lambda: [((box, text), score) for box, text, score in engine(image)[0]]


def file_types(package: Any, count: int) -> Callable[[], list[tuple[Any, float]]]:
    engine = package.Magika()
    paths = sorted(x for x in HERE.parent.glob("[a-z]*/*.*") if x.parts[-2] != "build")
    chosen = paths[:: len(paths) // count][:count]
    return lambda: [(str(x.output.label), x.score) for x in engine.identify_paths(chosen)]


def compare(title: str, program: str, make: Callable[[Any], Callable[[], Any]]) -> list[object]:
    calls = {engine: make(imported_with(engine, program)) for engine in _ENGINES}
    ours, theirs = (call() for call in calls.values())
    pairs = list(zip(ours, theirs, strict=True))
    same = f"{sum(a[0] == b[0] for a, b in pairs)} of {len(pairs)}"
    gap = max(abs(a[1] - b[1]) for a, b in pairs)
    fast, slow = (timing.median_ms for timing in time_interleaved(calls, 3).values())
    return [title, f"{fast:.1f}", f"{slow:.1f}", f"{slow / fast:.2f}", same, f"{gap:.0e}"]


def start_up(model: Path) -> list[object]:
    def seconds(engine: str) -> float:
        return float(subprocess.check_output([sys.executable, "-c", _START.format(engine), model]))

    rounds = [[seconds(engine) for engine in _ENGINES] for _ in range(_STARTS)]
    return [model.name, *(f"{1e3 * statistics.median(x):.0f}" for x in zip(*rounds, strict=True))]


def overhead_microseconds() -> float:
    from onnx.parser import parse_model

    text = '<ir_version: 10, opset_import: ["": 21]> g (float[4] x) => (float[4] y) { y = Neg(x) }'
    session = nnkiln.InferenceSession(parse_model(text).SerializeToString())
    assert session._network is not None
    feed = {"x": np.ones(4, np.float32)}
    calls = {
        "session": partial(session.run, ["y"], feed),
        "net": partial(session._network.run, feed),
    }
    timings = time_interleaved(calls, 0.5)
    return 1e3 * (timings["session"].median_ms - timings["net"].median_ms)


def main() -> None:
    print(f"{cpu_model()}\n")
    rows = [
        compare("RapidOCR, 3 lines", "rapidocr_onnxruntime", partial(ocr, image=page(600, 3))),
        compare("RapidOCR, 16 lines", "rapidocr_onnxruntime", partial(ocr, image=page(1000, 16))),
        compare("Magika, 1 file", "magika", partial(file_types, count=1)),
        compare("Magika, 100 files", "magika", partial(file_types, count=100)),
    ]
    titles = ("nnkiln (ms)", "ONNX Runtime (ms)")
    more = ("Speed-up", "Same results", "Difference in scores")
    print(markdown_table(("Program", *titles, *more), rows), end="\n\n", flush=True)
    folders = (Path(import_module(name).__path__[0]) for name in ("rapidocr_onnxruntime", "magika"))
    models = sorted(path for folder in folders for path in folder.rglob("*.onnx"))
    print(markdown_table(("Import and open", *titles), list(map(start_up, models))))
    print(f"\nInferenceSession.run adds {overhead_microseconds():.1f} us to Network.run.")


if __name__ == "__main__":
    main()
