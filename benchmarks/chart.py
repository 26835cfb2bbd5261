"""Draws a run's speed-ups: `python -m benchmarks.chart results.json chart.svg` (or .png)."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from .report import ENGINES, Record

_COLOURS = ("#c2571a", "#2f6690", "#5b8c5a", "#7d5ba6")


def draw(results: Record, path: Path) -> None:
    rows = results["speed"]
    cases = list(dict.fromkeys(row["case"] for row in rows))
    counts = sorted({row["threads"] for row in rows if row["speedup"]})
    if not counts:
        raise SystemExit("error: no model was timed beside a peer, so there is nothing to draw")
    figure = Figure((8, 1.5 + 0.45 * len(cases)), layout="constrained", facecolor="white")
    axes = figure.subplots()
    height = 0.8 / len(counts)
    for index, threads in enumerate(counts):
        timed = [row for row in rows if row["speedup"] and row["threads"] == threads]
        bars = axes.barh(
            [cases.index(row["case"]) - 0.4 + (index + 0.5) * height for row in timed],
            [row["speedup"] for row in timed],
            height * 0.92,
            color=_COLOURS[index % len(_COLOURS)],
            label="1 thread" if threads == 1 else f"{threads} threads",
        )
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8, backgroundcolor="none")
    for place, case in enumerate(cases):
        if problems := {row["status"] for row in rows if row["case"] == case and row["reason"]}:
            axes.text(0, place, f" {', '.join(sorted(problems))}", va="center", color="grey")
    axes.axvline(1, color="grey", linewidth=1, linestyle="--", zorder=0)
    axes.set_yticks(range(len(cases)), cases)
    axes.set_ylim(len(cases) - 0.5, -0.5)
    axes.set_xlim(0, 1.1 * max(1, *(row["speedup"] or 0 for row in rows)))
    peers = " and ".join(ENGINES[name] for name in results["versions"] if name != "nnkiln")
    faster = "the faster of " if len(results["versions"]) > 2 else ""
    axes.set_title(f"nnkiln's speed over {faster}{peers}", loc="left")
    axes.set_xlabel(f"Ratio of median times; above 1 is faster. {results['cpu']}", fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(counts), frameon=False)
    figure.savefig(path, dpi=150)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    arguments = parser.parse_args()
    draw(json.loads(arguments.results.read_text()), arguments.chart)
