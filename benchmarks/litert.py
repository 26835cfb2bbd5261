"""Checks TFLite models against LiteRT, and times them interleaved with it and XNNPACK.

pip download --no-deps mediapipe==0.10.14
python -m benchmarks.litert mediapipe-0.10.14-*.whl [MODEL.tflite ...]
"""

from __future__ import annotations

import argparse
import re
import statistics
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import nnkiln
from nnkiln.nnrt import ReturnCode
from nnkiln.tools.benchmarking import OURS, bench
from nnkiln.tools.timing import cpu_model
from nnkiln.tools.verification import verify

PEER = "litert"


def models(sources: Sequence[Path], pattern: str, folder: Path) -> Iterator[Path]:
    """Yield each model, and those in a wheel whose names match `pattern`."""
    for source in sources:
        if source.suffix != ".whl":
            yield source
            continue
        with zipfile.ZipFile(source) as wheel:
            members = {Path(member).name: member for member in wheel.namelist()}
            for name in sorted(members):
                if name.endswith(".tflite") and re.search(pattern, name):
                    (folder / name).write_bytes(wheel.read(members[name]))
                    yield folder / name


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", type=Path, nargs="+", help="TFLite files, or wheels with some")
    parser.add_argument("--match", default="face|hand|iris|palm", help="which of a wheel's models")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=1.0, help="for each engine and row")
    arguments = parser.parse_args()
    speedups: dict[int, list[float]] = {threads: [] for threads in arguments.threads}
    titles = [f"{title}, {n}" for n in speedups for title in ("nnkiln ms", "LiteRT ms", "Speed")]
    print(f"{cpu_model()}; the titles end in the number of threads\n")
    print(f"| Model | Difference | {' | '.join(titles)} |\n|---|{'--:|' * (len(titles) + 1)}")
    notes, has_failed = [], False
    with tempfile.TemporaryDirectory(prefix="nnkiln-") as folder:
        for model in models(arguments.sources, arguments.match, Path(folder)):
            try:
                library = nnkiln.compile(model, Path(folder, f"{model.stem}.so"))
            except nnkiln.Error as error:
                notes.append(f"{model.stem}: {error}")
                has_failed |= error.code != ReturnCode.UNSUPPORTED
                continue
            checked = verify(model, library)
            if not checked.passed:
                notes.append(f"{model.stem} is wrong, and is not timed: {checked.explanation}")
                has_failed = True
                continue
            cells = [model.stem, f"{max(output.difference for output in checked.outputs):.0e}"]
            for threads, found in speedups.items():
                timings = bench(
                    model, library, against=[PEER], threads=threads, seconds=arguments.seconds
                ).timings
                ours, theirs = timings[OURS].median_ms, timings[PEER].median_ms
                found.append(theirs / ours)
                cells += [f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.2f}"]
            print(f"| {' | '.join(cells)} |", flush=True)
    means = [statistics.geometric_mean(found) for found in speedups.values() if found]
    columns = "".join(f" | | {mean:.2f} |" for mean in means)
    print(f"| Geometric mean | |{columns}", *notes, sep="\n\n")
    return int(has_failed or min(means, default=0) < 1)


if __name__ == "__main__":
    sys.exit(main())
