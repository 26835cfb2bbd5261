"""The models of the suite, their inputs, and how they come to be on disk."""

from __future__ import annotations

import os
import subprocess
import sys
import venv
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnkiln.runtime.feeds import Feed, read_arrays

from .real_names import FLOAT32

HERE = Path(__file__).parent
BUILD = HERE.parent / "build" / "benchmarks"
REAL = "real_"  # starts the suite's name for such a model, since MiniLM is among both kinds


@dataclass(frozen=True)
class Model:
    name: str
    quantised: bool = False
    extra: bool = False  # unlike the standard models, and so reported apart from them
    real: bool = False  # from real_models.py, with its own inputs, in a folder of its own
    # Sequence lengths at which to time the one library. None takes the sample input as it is.
    lengths: tuple[int | None, ...] = (None,)

    def file(self, folder: Path) -> Path:
        return self._path(folder, "onnx")

    def sample(self, folder: Path) -> Path:
        return self._path(folder, "inputs.npz")

    def _path(self, folder: Path, suffix: str) -> Path:
        name = f"{self.name.removeprefix(REAL)}.{suffix}"
        return folder / "real" / name if self.real else folder / name

    def feeds(self, folder: Path) -> dict[str, Feed]:
        """Return the inputs of each of this model's rows in the table."""
        sample = read_arrays(self.sample(folder))
        return {
            self.name if length is None else f"{self.name}, {length} tokens": (
                sample
                if length is None
                else {k: np.resize(v, (1, length)) for k, v in sample.items()}
            )
            for length in self.lengths
        }


MODELS = {
    model.name: model
    for model in (
        Model("resnet18"),
        Model("resnet50"),
        Model("mobilenetv2"),
        Model("minilm", lengths=(16, 128, 512)),
        Model("distilgpt2", lengths=(64,)),
        Model("vit_base"),
        Model("lstm"),
        Model("mlp"),
        Model("resnet18_qdq", quantised=True),
        Model("minilm_int8", quantised=True, lengths=(128,)),
        *(Model(name, extra=True) for name in ("unet", "senet", "convnext", "resnext", "conv1d")),
        *(Model(REAL + name, real=True) for name in FLOAT32),
    )
}


def build_missing(
    models: Sequence[Model],
    folder: Path,
    python: Path | None,
    module: str = "benchmarks.make_models",
) -> None:
    """Export what `folder` lacks. A model that cannot be built is left to be reported as absent."""
    missing = [m for m in models if not (m.file(folder).exists() and m.sample(folder).exists())]
    if names := [model.name for model in missing if not model.real]:
        run_exporter(python, "-m", module, folder, *names)
    if names := [model.name.removeprefix(REAL) for model in missing if model.real]:
        run_exporter(python, "-m", "benchmarks.real_models", folder / "real", *names)


def run_exporter(python: Path | None, *arguments: object) -> bool:
    """Run the Python of the exporter's environment, and say whether it succeeded."""
    command = [str(part) for part in ((python or exporter_python()).absolute(), *arguments)]
    quiet = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    done = subprocess.run(command, cwd=HERE.parent, env=os.environ | quiet, stdout=sys.stderr)
    return done.returncode == 0


def exporter_python() -> Path:
    environment, requirements = BUILD / "exporter", HERE / "requirements.txt"
    python, installed = environment / "bin" / "python", environment / requirements.name
    if not installed.exists() or installed.read_text() != requirements.read_text():
        print(f"installing PyTorch and transformers in {environment}", file=sys.stderr)
        venv.create(environment, with_pip=True)
        install = [str(python), "-m", "pip", "install", "--quiet", "-r", str(requirements)]
        if subprocess.run(install, stdout=sys.stderr).returncode:
            raise SystemExit(f"error: cannot install {requirements}; try --exporter-python")
        subprocess.run([*install[:3], "uninstall", "-qy", "openvino-telemetry"], stdout=sys.stderr)
        installed.write_text(requirements.read_text())
    return python
