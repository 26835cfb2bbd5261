"""The benchmark's folder, which gets each file when it is first needed."""

from __future__ import annotations

import hashlib
import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nnkiln
from nnkiln.runtime.arrays import Array
from nnkiln.runtime.feeds import read_arrays
from nnkiln.toolchain.sources import SOURCE_DIGEST

from ..suite import Model, build_missing, run_exporter
from .llama import load_llama, quantise

_QUANTISED = {"q4_0.gguf": 4, "q8_0.gguf": 8}


@dataclass(frozen=True)
class Files:
    folder: Path
    exporter_python: Path | None

    def path(self, name: str) -> Path:
        """Return a quantised GGUF file, or what export.py builds, or a file inside that."""
        path = self.folder / name
        if path.exists():
            return path
        if name in _QUANTISED:
            quantise(load_llama(self.folder), self.path("f32.gguf"), path, _QUANTISED[name])
            return path
        arguments = ("-m", "benchmarks.decoders.export", self.folder, Path(name).parts[0])
        if not run_exporter(self.exporter_python, *arguments) or not path.exists():
            raise nnkiln.Error(f"cannot build {path}; the exporter's messages are above")
        return path

    def with_sample(self, name: str, module: str) -> tuple[Path, dict[str, Array]]:
        """Return a model that another benchmark's `module` builds, and its sample inputs."""
        model = Model(name)
        build_missing([model], self.folder, self.exporter_python, module)
        if not model.sample(self.folder).exists():
            raise nnkiln.Error(f"cannot build {name}; the exporter's messages are above")
        return model.file(self.folder), dict(read_arrays(model.sample(self.folder)))

    def texts(self) -> list[Array]:
        return list(read_arrays(self.path("texts.npz")).values())

    def config(self) -> dict[str, Any]:
        return dict(json.loads(self.path("checkpoint/config.json").read_text()))

    def library(self, model: Path, options: Mapping[str, Any]) -> Path:
        """Compile a model, unless this very source of nnkiln has done so."""
        library = self.library_path(model, options)
        if not library.exists():
            print(f"compiling {model} with {dict(options)}", file=sys.stderr)
            nnkiln.compile(model, library, **options)
        return library

    def library_path(self, model: Path, options: Mapping[str, Any]) -> Path:
        """Return where a library belongs, and remove those that another source compiled."""
        request = json.dumps([str(model), model.stat().st_mtime_ns, options], sort_keys=True)
        key = hashlib.sha256(request.encode()).hexdigest()[:12]
        library = self.folder / "libraries" / f"{key}.{SOURCE_DIGEST.hex()[:12]}.so"
        library.parent.mkdir(exist_ok=True)
        for stale in set(library.parent.glob(f"{key}.*.so")) - {library}:
            stale.unlink()
        return library
