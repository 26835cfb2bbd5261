"""Tunes from an empty cache and no records, then times the result, and prints a Markdown table.

A speed is the median ratio of paired samples, with its quartiles. Every output is checked first.
"""

from __future__ import annotations

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

import nnkiln
from nnkiln.runtime.resource_limits import usable_cores
from nnkiln.tools.timing import cpu_model

from ..report import markdown_table
from ..suite import BUILD, MODELS, build_missing
from .experiments import Setting, metaschedule, rate, recovery, whole_model
from .layers import LAYERS

# Each with its usual subjects and seconds.
EXPERIMENTS = {
    "models": (whole_model, ["resnet50", "mobilenetv2", "minilm"], 300),
    "rate": (rate, ["small-convolution", "small-matmul"], 20),
    "recovery": (recovery, ["convolution", "matmul"], 60),
    "metaschedule": (metaschedule, ["convolution", "matmul"], 300),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.tuning", description=__doc__)
    add = parser.add_argument
    add("experiment", choices=EXPERIMENTS)
    add("subjects", nargs="*", help=f"names in --models-dir, or else of {', '.join(LAYERS)}")
    add("--seconds", type=float, help="of tuning for each; default: 300, 20, 60 and 300")
    add(
        "--ab-seconds",
        type=float,
        default=5,
        help="for each library; default: %(default)s",
    )
    add("--threads", type=int, default=usable_cores(), help="default: %(default)s")
    add("--models-dir", type=Path, default=BUILD / "models", help="missing models are built here")
    add("--exporter-python", type=Path, help="builds them; default: a new environment's")
    add("--output", type=Path, default=BUILD / "tuning", help="for tables, records and plots")
    options = parser.parse_args()
    experiment, usual, seconds = EXPERIMENTS[options.experiment]
    subjects, models = options.subjects or usual, options.models_dir.absolute()
    seconds = seconds if options.seconds is None else options.seconds
    if experiment is whole_model:
        build_missing([MODELS[s] for s in subjects if s in MODELS], models, options.exporter_python)
    known = [file.name.removesuffix(".inputs.npz") for file in models.glob("*.inputs.npz")]
    if unknown := set(subjects) - set(known if experiment is whole_model else LAYERS):
        parser.error(f"there is no {', '.join(sorted(unknown))} for this experiment")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    rows = []
    for subject in subjects:
        folder = options.output.absolute() / f"{options.experiment}-{subject}"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        with tempfile.TemporaryDirectory(prefix="nnkiln-") as scratch:
            os.environ["NNKILN_CACHE_DIR"] = f"{scratch}/cache"
            effort = seconds, options.ab_seconds, options.threads
            try:
                rows.append(experiment(subject, Setting(*effort, models, folder, Path(scratch))))
            except nnkiln.Error as error:
                raise SystemExit(f"error: {subject}: {error}") from None
        print(*(f"{title}: {cell}" for title, cell in rows[-1].items()), sep="; ", file=sys.stderr)
    table = markdown_table(list(rows[0]), [list(row.values()) for row in rows])
    text = f"{cpu_model()}, threads: {options.threads}, budget: {seconds:g} s.\n\n{table}\n"
    (options.output / f"{options.experiment}.md").write_text(text)
    print(text, end="")


if __name__ == "__main__":
    main()
