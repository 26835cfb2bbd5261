"""int8 and tuned mixes of precisions, with their errors on real inputs that calibration never saw.

python -m benchmarks.precision [int8] [tune] [files] [--models minilm] [--threads 1 2]
"""

from __future__ import annotations

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import nnkiln
from nnkiln.runtime.arrays import Array
from nnkiln.runtime.feeds import Feed, read_arrays
from nnkiln.toolchain.sources import SOURCE_DIGEST
from nnkiln.tools.peers import import_peer, onnxruntime_session, peer_call
from nnkiln.tools.timing import cpu_model, time_interleaved
from nnkiln.tuning.layer_errors import worst_error

from ..report import markdown_table
from ..suite import BUILD, Model, build_missing, run_exporter

Run = Callable[[Feed], list[Array]]

INT8 = ("minilm", "resnet50", "vit_base")
TUNED = ("minilm", "resnet50", "ocr4_rec", "whisper_enc")
# Quantised by ONNX Runtime's defaults, and the float model of each.
FILES = {"minilm_int8": "minilm", "ocr6_det_qdq": "ocr6_det"}
_CONFIDENT = 0.5
_TOLERANCE = 0.05
_TUNED_FEEDS = 48


def library(args: argparse.Namespace, model: Path, label: str, **options: Any) -> Path:
    """Compile a model, unless this very source of nnkiln has done so."""
    name = f"{model.resolve().stem}.{label}.{args.target}.{SOURCE_DIGEST.hex()[:8]}.so"
    path: Path = args.models_dir / name
    if not path.exists() or "records" in options:
        print(f"compiling {name}", file=sys.stderr)
        nnkiln.compile(model, path, target=args.target, **options)
    return path


def prepared(args: argparse.Namespace, name: str, *flags: str) -> tuple[Path, list[Feed]]:
    folder: Path = args.models_dir / name
    if not (folder / ("openvino.xml" if flags else "model.onnx")).exists():
        module = ("-m", "benchmarks.precision.export", args.models_dir, name, *flags)
        if not run_exporter(args.exporter_python, *module):
            raise SystemExit(f"error: cannot build {name}; the exporter's messages are above")
    return folder, [read_arrays(path) for path in sorted((folder / "evaluation").iterdir())]


def openvino_run(path: Path) -> Run:
    settings = {"INFERENCE_PRECISION_HINT": "f32"}
    compiled = import_peer("openvino").Core().compile_model(path, "CPU", settings)
    return lambda feed: [np.array(compiled(feed)[0])]


def agreement(name: str, found: Sequence[list[Array]], expected: Sequence[list[Array]]) -> str:
    """Return the least cosine of pooled embeddings, or the share of crops with the same class."""
    pairs = [(ours[0], theirs[0]) for ours, theirs in zip(found, expected, strict=True)]
    if name != "minilm":
        return f"{statistics.mean(float(a.argmax() == b.argmax()) for a, b in pairs):.1%}"
    pooled = [(a.mean((0, 1)), b.mean((0, 1))) for a, b in pairs]
    return f"{min(a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in pooled):.4f}"


def is_confident(logits: Array) -> bool:
    return bool(1 / np.exp(logits - logits.max()).sum() >= _CONFIDENT)


def medians(calls: dict[str, Any], seconds: float) -> dict[str, float]:
    return {key: timing.median_ms for key, timing in time_interleaved(calls, seconds).items()}


def int8_rows(args: argparse.Namespace, name: str) -> Iterator[list[object]]:
    folder, feeds = prepared(args, name, "--peers")
    wide = library(args, folder / "model.onnx", "float32")
    options = {"precision": "int8", "calibration": folder / "calibration"}
    ours = {"float32": wide, "int8": library(args, folder / "model.onnx", "int8", **options)}
    if name != "resnet50":
        bare = library(args, folder / "model.onnx", "uncalibrated", precision="int8")
        ours["int8, no calibration"] = bare
    peers = {"onnxruntime": folder / "onnxruntime.onnx", "openvino": folder / "openvino.xml"}
    times = []
    for threads in args.threads:
        calls = {key: partial(nnkiln.load(x, threads).run, feeds[0]) for key, x in ours.items()}
        others = {key: peer_call(key, path, feeds[0], threads) for key, path in peers.items()}
        times.append(medians(calls | others, args.seconds))

    runs: dict[str, Run] = {key: nnkiln.load(path).run for key, path in ours.items()}
    runs["onnxruntime"] = partial(onnxruntime_session(peers["onnxruntime"], 0).run, None)
    runs["openvino"] = openvino_run(peers["openvino"])
    cases = [(feed, runs["float32"](feed)) for feed in feeds[: args.feeds]]
    cases = [case for case in cases if name == "minilm" or is_confident(case[1][0])]
    expected = [answer for _, answer in cases]
    for key, run in runs.items():
        found = expected if key == "float32" else [run(feed) for feed, _ in cases]
        cells = [f"{ms[key]:.3g} ({ms['float32'] / ms[key]:.2f})" for ms in times]
        quality = f"{worst_error(found, expected):.3f}", agreement(name, found, expected)
        yield [name, key, *cells, *quality, len(cases)]


def report_int8(args: argparse.Namespace) -> Iterator[str]:
    timed = [f"{threads} threads, ms (speed-up)" for threads in args.threads]
    rows = [row for name in args.models or INT8 for row in int8_rows(args, name)]
    yield markdown_table(
        ["Model", "Engine", *timed, "Error", "Cosine or same class", "Feeds"], rows
    )


def report_tuning(args: argparse.Namespace) -> Iterator[str]:
    rows = []
    gains: list[list[float]] = []
    for name in args.models or TUNED:
        (folder, feeds), records = prepared(args, name), args.models_dir / f"{name}.tuning.jsonl"
        records.unlink(missing_ok=True)
        model, feeds = folder / "model.onnx", feeds[:_TUNED_FEEDS]
        options: dict[str, Any] = {"calibration": folder / "calibration", "tolerance": _TOLERANCE}
        report = nnkiln.tune(model, records, args.budget, target=args.target, **options)
        print(f"{name}: {report.verdict}", file=sys.stderr)
        mixed = library(args, model, "mixed", precision="mixed", records=records)
        paths = {"float32": library(args, model, "float32"), "mixed": mixed}
        expected, found = ([*map(nnkiln.load(x).run, feeds)] for x in paths.values())
        gains.append([])
        for threads in args.threads:
            calls = {
                key: partial(nnkiln.load(x, threads).run, feeds[0]) for key, x in paths.items()
            }
            times = medians(calls, args.seconds)
            gains[-1].append(times["float32"] / times["mixed"])
        assert report.mix is not None
        kept = sum(layer.precision == "float32" for layer in report.mix.layers)
        layers, error = f"{kept} of {len(report.mix.layers)}", worst_error(found, expected)
        cells = [f"{gain:.2f}" for gain in gains[-1]]
        rows.append([name, *cells, f"{error:.3f}", layers, f"{report.seconds:.0f}"])
    means = [f"{statistics.geometric_mean(column):.2f}" for column in zip(*gains, strict=True)]
    timed = [f"Speed-up, {threads} threads" for threads in args.threads]
    titles = ["Model", *timed, "Error", "Layers in float32", "Tuning (s)"]
    yield markdown_table(titles, [*rows, ["Geometric mean", *means, "", "", ""]])


def report_files(args: argparse.Namespace) -> Iterator[str]:
    folder, rows = args.models_dir, []
    for name, wide in FILES.items():
        models = [Model(name), Model(wide)]
        build_missing(models, folder, args.exporter_python, "benchmarks.real_models")
        feed = read_arrays(models[0].sample(folder))
        paths = [library(args, model.file(folder), "float32") for model in models]
        for threads in args.threads:
            calls = {path.name: partial(nnkiln.load(path, threads).run, feed) for path in paths}
            peer = peer_call("onnxruntime", models[0].file(folder), feed, threads)
            ours, floats, theirs = medians({**calls, "peer": peer}, args.seconds).values()
            size = paths[0].stat().st_size / models[0].file(folder).stat().st_size
            ratios = (f"{x:.2f}" for x in (floats / ours, theirs / ours, size))
            rows.append([name, threads, f"{ours:.3g}", *ratios])
    titles = ["File", "Threads", "ms", "Over its float form", "Over ONNX Runtime", "Library / file"]
    yield markdown_table(titles, rows)


REPORTS = {"int8": report_int8, "tune": report_tuning, "files": report_files}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.precision", description=__doc__)
    add = parser.add_argument
    add("reports", nargs="*", choices=[*REPORTS, []], help="default: all")
    add("--models", nargs="+", choices=sorted({*INT8, *TUNED}))
    add("--models-dir", type=Path, default=BUILD / "precision")
    add("--exporter-python", type=Path, help="one that has benchmarks/requirements.txt")
    add("--target", default="host")
    add("--threads", type=int, nargs="+", default=[1, 2])
    add("--seconds", type=float, default=2.0, help="of each timing")
    add("--feeds", type=int, help="int8: measure errors on only this many")
    add("--budget", type=float, default=300, help="tune: seconds for each model")
    args = parser.parse_args()
    args.models_dir = args.models_dir.absolute()
    print(f"{cpu_model()}, target {args.target}\n")
    for name in args.reports or REPORTS:
        for paragraph in REPORTS[name](args):
            print(paragraph, end="\n\n", flush=True)


if __name__ == "__main__":
    main()
