"""Compiles and verifies models as people bring them, each on realistic inputs.

The exit status is 1 if one cannot be built, is refused or differs from ONNX Runtime.
"""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path

import nnkiln

from .real_names import FOUR_BIT, NAMES
from .suite import BUILD, Model, build_missing


def check(model: Model, folder: Path) -> tuple[bool, str]:
    """Return whether the model passes, and why."""
    try:
        result = nnkiln.verify(model.file(folder), inputs=model.sample(folder))
    except nnkiln.Error as error:
        return False, str(error)
    if not result.passed:
        return False, str(result.explanation)
    worst = max(result.outputs, key=lambda output: output.difference)
    allowance = f", where {worst.allowance} allows {worst.allowed:.1e}" if worst.allowance else ""
    return True, f"differs by {worst.difference:.1e}{allowance}"


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.real", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", help="default: all without 4-bit weights")
    add("--models-dir", type=Path, default=BUILD / "models" / "real", help="for missing models too")
    add("--exporter-python", type=Path, help="builds them; default: a new environment's")
    options = parser.parse_args()
    if unknown := sorted(set(options.models) - set(NAMES)):
        parser.error(f"unknown model {', '.join(unknown)}; choose from {', '.join(NAMES)}")
    folder = options.models_dir.absolute()
    names = options.models or [name for name in NAMES if name not in FOUR_BIT]
    models = [Model(name) for name in names]
    build_missing(models, folder, options.exporter_python, "benchmarks.real_models")

    failed = []
    for model in models:
        start = time.perf_counter()
        passed, reason = check(model, folder)
        verdict = "passed" if passed else "FAILED"
        print(
            f"{model.name}: {verdict} in {time.perf_counter() - start:.0f} s: {reason}", flush=True
        )
        if not passed:
            failed.append(model.name)
    print(f"{len(models) - len(failed)} of {len(models)} passed")
    if failed:
        print(f"failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
