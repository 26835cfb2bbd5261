"""A run's results as Markdown. `python -m benchmarks.report results.json` prints them again."""

from __future__ import annotations

import json
import statistics
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from .suite import MODELS

Record: TypeAlias = Mapping[str, Any]

ENGINES = {"nnkiln": "nnkiln", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}


def geometric_means(rows: Sequence[Record]) -> list[dict[str, Any]]:
    """Return the mean speed-up for each group of rows and thread count, and the rows it is over."""
    timed = [row for row in rows if row["speedup"]]
    extra = [row for row in timed if row["model"] in MODELS and MODELS[row["model"]].extra]
    real = [row for row in timed if row["model"] in MODELS and MODELS[row["model"]].real]
    floats = [row for row in timed if not row["quantised"] and row not in extra + real]
    groups = {
        # mlp measures the cost of a call, not of kernels, and would flatter the mean.
        "standard float32 without mlp": [row for row in floats if row["model"] != "mlp"],
        "extra networks": extra,
        "real models": real,
        "all": timed,
    }
    means = []
    for group, members in groups.items():
        for threads in sorted({row["threads"] for row in members}):
            ratios = {row["case"]: row["speedup"] for row in members if row["threads"] == threads}
            mean = statistics.geometric_mean(ratios.values())
            means.append({"group": group, "threads": threads, "speedup": mean, "cases": [*ratios]})
    return means


def markdown(results: Record) -> str:
    versions = ", ".join(f"{ENGINES[name]} {v}" for name, v in results["versions"].items())
    parts = [f"{results['cpu']}, {results['cores']} cores. {versions}."]
    if results["speed"]:
        parts.append(_speed(results["speed"], list(results["versions"])))
    if means := results["geometric_means"]:
        cells = [[m["group"], m["threads"], len(m["cases"]), f"{m['speedup']:.2f}"] for m in means]
        parts.append(markdown_table(["Geometric mean of", "Threads", "Rows", "Speed-up"], cells))
    if compiling := results["compile"]:
        digits = {
            "empty_cache_s": 1,
            "full_cache_s": 1,
            "model_mb": 0,
            "library_mb": 0,
            "peak_mb": 0,
        }
        cells = [
            [row["model"], *(f"{row[k]:.{n}f}" for k, n in digits.items())] for row in compiling
        ]
        titles = [
            "Compile, empty cache (s)",
            "Full cache (s)",
            "File (MB)",
            "Library",
            "Peak memory",
        ]
        parts.append(markdown_table(["Model", *titles], cells))
    if results["startup"]:
        parts.append(_startup(results["startup"]))
    if scaling := results.get("scaling"):
        cells = [[r["model"], r["threads"], r["factor"], f"{r['time_ratio']:.1f}"] for r in scaling]
        titles = ["Model", "Threads", "Batch multiple", "Latency multiple"]
        parts.append(markdown_table(titles, cells))
    if untimed := [row for row in results["speed"] if row["reason"]]:
        parts.append("\n".join(f"- {summary(row)}" for row in untimed))
    return "\n\n".join(parts) + "\n"


def summary(row: Record) -> str:
    """Return a row as one line."""
    title = row["case"] + (f", threads {row['threads']}" if row["threads"] else "")
    if row["reason"]:
        return f"{title}: {row['status']}: {' '.join(row['reason'].split())[:300]}"
    times = ", ".join(f"{name} {_ms(t['median_ms'])} ms" for name, t in row["timings"].items())
    return f"{title}: {times}" + (f"; {row['speedup']:.2f}x" if row["speedup"] else "")


def _speed(rows: Sequence[Record], engines: Sequence[str]) -> str:
    cells = [
        [
            row["case"],
            row["threads"] or "",
            *(_ms(row["timings"][e]["median_ms"]) if e in row["timings"] else "" for e in engines),
            f"{row['speedup']:.2f}" if row["speedup"] else row["status"],
            "" if row["difference"] is None else f"{row['difference']:.1e}",
        ]
        for row in rows
    ]
    times = [f"{ENGINES[engine]} (ms)" for engine in engines]
    return markdown_table(["Model", "Threads", *times, "Speed-up", "Difference"], cells)


def _startup(rows: Sequence[Record]) -> str:
    cells = [
        [
            row["model"],
            row["threads"],
            *map(_ms, row["first_result_ms"].values()),
            *(f"{size:.0f}" for size in row["peak_mb"].values()),
        ]
        for row in rows
    ]
    titles = ["First result (ms)", "ONNX Runtime's", "Peak memory (MB)", "ONNX Runtime's"]
    return markdown_table(["Model", "Threads", *titles], cells)


def _ms(milliseconds: float) -> str:
    return f"{milliseconds:.0f}" if milliseconds >= 99.95 else f"{milliseconds:#.3g}"


def markdown_table(titles: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    rule = ["---", *["---:"] * (len(titles) - 1)]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (titles, rule, *rows))


if __name__ == "__main__":
    print(markdown(json.loads(Path(sys.argv[1]).read_text())), end="")
