"""Draws a tuning run: the model's latency against the time spent."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from ..runtime.errors import Error, ReturnCode
from .report import Report

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = (".png", ".svg", ".pdf")
_ESTIMATE, _MEASURED = "#2f6690", "#c2571a"
# The axis spans at least this share of the latency, so that noise does not look like a gain.
_MIN_SPAN = 0.1


def check_plot(path: str | os.PathLike[str]) -> None:
    """Refuse now what `save_plot` would refuse after the tuning."""
    file = Path(path)
    if file.suffix.lower() not in FORMATS:
        raise Error(f"cannot tell how to draw {path}; end its name with {', '.join(FORMATS)}")
    if os.path.isdir(file) or not os.access(file.parent, os.W_OK | os.X_OK):  # noqa: PTH112
        message = f"cannot write {path}; name a file in a folder that exists and can be written"
        raise Error(message, ReturnCode.INVALID_PATH)
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        message = 'a plot needs Matplotlib; run: pip install "nnkiln[tune]"'
        raise Error(message, ReturnCode.UNSUPPORTED) from None


def save_plot(report: Report, path: str | os.PathLike[str]) -> None:
    check_plot(path)
    try:
        draw(report).savefig(path, dpi=150)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}", ReturnCode.INVALID_PATH) from None


def draw(report: Report) -> Figure:
    from matplotlib.figure import Figure

    figure = Figure((8, 4.5), layout="constrained", facecolor="white")
    axes = figure.subplots()
    untuned = report.untuned_ms
    times = [*(point.seconds for point in report.history), report.seconds]
    latencies = [*(point.latency_ms for point in report.history), report.estimated_ms]
    axes.axhline(untuned, color="grey", linewidth=1, linestyle="--", label="Untuned")
    axes.step(times, latencies, where="post", color=_ESTIMATE, label="Estimated from the trials")
    if race := report.race:
        # The machine's speed drifts, so only the A/B's ratio is comparable with the rest.
        tuned = untuned / race.speedup
        gain = f"{race.speedup:.3f} times as fast" if race.is_gain else "no gain"
        label, noise = f"Whole model: {gain}", tuned * race.noise
        axes.errorbar(
            report.seconds, tuned, noise, fmt="o", color=_MEASURED, capsize=3, label=label
        )
    low, high = axes.get_ylim()
    axes.set_ylim(min(low, untuned * (1 - _MIN_SPAN)), max(high, untuned * 1.01))
    axes.set_xlim(left=0)
    axes.set_xlabel("Tuning time (s)")
    axes.set_ylabel("Latency (ms)")
    threads = "1 thread" if report.threads == 1 else f"{report.threads} threads"
    title = f"{Path(report.records).name}: {report.target}, {threads}, {report.trials} trials"
    axes.set_title(title, loc="left", parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure
