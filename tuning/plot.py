"""Draws a tuning run: the model's latency against the time spent, or against its error."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING

from ..runtime.errors import Error, ReturnCode
from .report import MixReport, Report

if TYPE_CHECKING:
    from matplotlib.axes import Axes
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
    if report.mix:
        _draw_mixes(axes, report.mix, Path(report.records).name)
        return figure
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


def _draw_mixes(axes: Axes, mix: MixReport, title: str) -> None:
    for point in mix.points:
        if math.isfinite(error := max(point.error, point.held_out_error)):
            is_best, place = point == mix.best, (error, point.latency_ms)
            axes.plot(*place, "o", color=_MEASURED if is_best else _ESTIMATE)
            label = f"{point.label} (chosen)" if is_best else point.label
            axes.annotate(label, place, (5, 5), textcoords="offset points", fontsize="small")
    axes.axvline(mix.tolerance, color="grey", linewidth=1, linestyle="--", label="Tolerance")
    axes.margins(x=0.15)
    axes.set_ylim(bottom=0, top=axes.get_ylim()[1] * 1.05)
    axes.set_xlabel("Relative error of the worst output")
    axes.set_ylabel("Latency (ms)")
    axes.set_title(f"{title}: mixes of precisions", loc="left", parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
