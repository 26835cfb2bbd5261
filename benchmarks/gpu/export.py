"""Writes the seeded networks as ONNX files. It runs in the environment that has PyTorch."""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np

from ..make_models import export, run
from .models import MODELS, make


def main(folder: Path, names: list[str]) -> None:
    """Beside each file go its inputs, and ONNX Runtime's answers to them."""
    for name in names:
        path, inputs = folder / f"{name}.onnx", MODELS[name][1]()
        dynamic = {1: "sequence"} if len(inputs) > 1 else None
        export(make(name), path, {"input": inputs[0]}, "output", dynamic)
        arrays = [array for x in inputs for array in (x, run(path, {"input": x})[0])]
        np.savez(path.with_suffix(".npz"), *arrays)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
