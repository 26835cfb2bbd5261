"""Builds a folder to take to a machine with a GPU. This machine needs none.

    python -m benchmarks.gpu.build FOLDER [MODEL ...] [--target cuda] [--precision float32]

The folder gets the libraries, inputs with ONNX Runtime's answers, the loader and `run.py`.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
from pathlib import Path

import nnkiln

from ..suite import BUILD, HERE, exporter_python

# Their libraries total under 50 MB. `resnet18` and `minilm` have the full sizes.
_SMALL = ("resnet18-narrow", "mobilenetv2", "minilm-2-layers")
_CARRIED = ("__init__.py", "networks.py", "gpu/__init__.py", "gpu/models.py", "gpu/run.py")


def _copy_code(folder: Path) -> None:
    package, skipped = Path(nnkiln.__file__).parent, shutil.ignore_patterns("csrc", "__pycache__")
    shutil.copytree(
        package / "runtime", folder / "nnkiln/runtime", ignore=skipped, dirs_exist_ok=True
    )
    shutil.copy(package / "__init__.py", folder / "nnkiln")
    (folder / "benchmarks/gpu").mkdir(parents=True, exist_ok=True)
    for name in _CARRIED:
        shutil.copy(HERE / name, folder / "benchmarks" / name)


def main() -> None:
    parser = argparse.ArgumentParser(description="Build libraries to take to a GPU.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=_SMALL, help="names from gpu/models.py")
    parser.add_argument("--target", default="cuda", choices=("cuda", "opencl"))
    parser.add_argument("--precision", default="float32", choices=("float32", "float16"))
    parser.add_argument("--exporter-python", type=Path, help="a Python with requirements.txt")
    options = parser.parse_args()
    exported = BUILD / "gpu"
    exported.mkdir(parents=True, exist_ok=True)
    if missing := [name for name in options.models if not (exported / f"{name}.npz").exists()]:
        python = (options.exporter_python or exporter_python()).absolute()
        command = [str(python), "-m", "benchmarks.gpu.export", str(exported), *missing]
        environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
        if subprocess.run(command, cwd=HERE.parent, env=environment).returncode:
            raise SystemExit(f"error: cannot export {', '.join(missing)}")
    _copy_code(options.folder)
    for name in options.models:
        shutil.copy(exported / f"{name}.npz", options.folder)
        library = options.folder / f"{name}.{options.target}.{options.precision}.so"
        model = exported / f"{name}.onnx"
        nnkiln.compile(model, library, target=options.target, precision=options.precision)
        print(f"{library}: {library.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
