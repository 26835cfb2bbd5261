"""Checks nnkiln's answers, then times it, ONNX Runtime and OpenVINO, interleaved.

The speed-up is the faster peer's median time over nnkiln's. The exit status is 1 if an answer is
wrong or a measurement fails. A model that nnkiln refuses is only reported.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import nnkiln
from nnkiln.cli.json_output import plain, to_json
from nnkiln.runtime.errors import InternalError
from nnkiln.runtime.resource_limits import usable_cores
from nnkiln.tools.peers import import_peer
from nnkiln.tools.timing import check_seconds, cpu_model

from .costs import measure_compiling, measure_startup
from .report import geometric_means, markdown, summary
from .scaling import measure_scaling
from .speed import FAILED, WRONG, measure_speed, untimed
from .suite import BUILD, MODELS, Model, build_missing

MEASURES = ("speed", "compile", "startup", "scaling")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", help=f"default: {' '.join(MODELS)}; or any NAME in --models-dir")
    add("--models-dir", type=Path, default=BUILD / "models", help="missing models are built here")
    add("--exporter-python", type=Path, help="builds them; default: a new environment's")
    add("--threads", type=counts, default="1,2", help="default: %(default)s")
    add("--against", type=_words, default="onnxruntime,openvino", help="default: %(default)s")
    add("--seconds", type=float, default=2.0, help="for each engine in each row; default: 2")
    add("--measure", type=_words, default="speed", help=f"any of {','.join(MEASURES)}")
    add("--output", type=Path, default=BUILD, help="the folder for results.json and results.md")
    add("--chart", type=Path, help="also draw the speed-ups in this .png or .svg")
    options = parser.parse_args()
    options.models_dir = folder = options.models_dir.absolute()
    options.models = [MODELS.get(name, Model(name)) for name in options.models or MODELS]
    for model in options.models:
        files = model.file(folder), model.sample(folder)
        if model.name not in MODELS and not all(file.exists() for file in files):
            parser.error(f"choose from {', '.join(MODELS)}, or provide {files[0]} and {files[1]}")
    if unknown := set(options.measure) - set(MEASURES):
        parser.error(f"cannot measure {', '.join(unknown)}; choose from {', '.join(MEASURES)}")
    try:
        check_seconds(options.seconds)
        for peer in ("onnxruntime", *options.against):
            import_peer(peer)
    except nnkiln.Error as error:
        parser.error(str(error))
    return options


def _words(text: str) -> list[str]:
    return [word for word in text.split(",") if word]


def counts(text: str) -> list[int]:
    numbers = [int(word) for word in _words(text)]
    if min(numbers) < 1:
        raise ValueError(text)
    return numbers


def measure(model: Model, options: argparse.Namespace, scratch: Path) -> Iterator[tuple[str, Any]]:
    """Yield each result for one model, with the name of its table."""
    folder = options.models_dir
    try:
        library = nnkiln.compile(model.file(folder), scratch / f"{model.name}.so")
    except nnkiln.Error as error:
        refused = model.file(folder).exists() and not isinstance(error, InternalError)
        yield "speed", untimed(model, error, refused=refused)
        return
    try:
        if "speed" in options.measure:
            settings = options.threads, options.against, options.seconds
            yield from (("speed", row) for row in measure_speed(model, folder, library, *settings))
        if "compile" in options.measure:
            yield "compile", measure_compiling(model, folder)
        if "startup" in options.measure:
            yield "startup", measure_startup(model, folder, library, max(options.threads))
        if "scaling" in options.measure:
            for threads in options.threads:
                yield "scaling", measure_scaling(model, folder, scratch, threads, options.seconds)
    except nnkiln.Error as error:
        yield "speed", untimed(model, error)


def main() -> int:
    options = parse_options()
    options.output.mkdir(parents=True, exist_ok=True)
    build_missing(options.models, options.models_dir, options.exporter_python)
    results: dict[str, Any] = {
        "cpu": cpu_model(),
        "cores": usable_cores(),
        "versions": {name: version(name) for name in ("nnkiln", *options.against)},
        "seconds": options.seconds,
        **{table: [] for table in MEASURES},
    }
    for model in options.models:
        with tempfile.TemporaryDirectory(prefix="nnkiln-") as scratch:
            for table, result in measure(model, options, Path(scratch)):
                results[table].append(row := plain(result))
                print(summary(row) if table == "speed" else row, file=sys.stderr, flush=True)
    results["geometric_means"] = geometric_means(results["speed"])
    (options.output / "results.json").write_text(to_json(results) + "\n")
    (options.output / "results.md").write_text(markdown(results))
    print(markdown(results), end="")
    if options.chart:
        from .chart import draw

        draw(results, options.chart)
    return int(any(row["status"] in (WRONG, FAILED) for row in results["speed"]))


if __name__ == "__main__":
    sys.exit(main())
