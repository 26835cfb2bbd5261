"""`nnkiln tune`: `nnkiln.tune`, and its plot."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..tools.libraries import File, check_not_among
from ..tuning.plot import check_plot, save_plot
from ..tuning.report import Progress, Report

INTERRUPTED = "interrupted"


def tune_file(
    model: File, records: File, *, plot: File | None, progress: Progress, **settings: Any
) -> Report:
    """After Ctrl-C, return the latest report, if there is one, with the stage `INTERRUPTED`."""
    if plot:
        check_not_among(plot, model, records)
        check_plot(plot)
    from ..tuning.tuner import tune

    latest: Report | None = None

    def follow(report: Report) -> None:
        nonlocal latest
        latest = report
        progress(report)

    try:
        result = tune(model, records, progress=follow, **settings)
    except KeyboardInterrupt:
        if latest is None:
            raise
        result = replace(latest, stage=INTERRUPTED)
    if plot and result.untuned_ms:
        save_plot(result, plot)
    return result
