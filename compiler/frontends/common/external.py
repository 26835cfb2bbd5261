"""The files in which a model keeps its weights, which must lie in its folder."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....runtime.errors import Error, ReturnCode
from .file_types import HEAD_BYTES, failed_download

AGAIN = "export or download the model and its data again"


@dataclass(frozen=True)
class Folder:
    """The folder of the model at `model`."""

    model: Path

    def find(self, location: str) -> Path:
        """Return the real path of a data file, so that a model can embed no other file of yours."""
        relative = Path(location)
        if not location or "\0" in location:
            raise refused(f"{location!r} is no file's name", AGAIN)
        # A download cache makes links of both the model and its data, into one store.
        homes = self.model.parent.resolve(), self.model.resolve().parent
        if relative.is_absolute() or ".." in relative.parts:
            remedy = "it must be in the model's folder, and named from there with no '..'"
            raise refused(f"{location} is an absolute path or goes up a folder", remedy)
        places = [home / relative for home in homes]
        place = next(filter(os.path.lexists, places), places[0])
        real = Path(os.path.realpath(place))  # `resolve` raises on a loop of links
        if not any(map(real.is_relative_to, homes)):
            raise refused(f"{place} is a link to {real}", "it must be in the model's folder")
        if not real.is_file():
            raise refused(f"there is no file {place}", "it must be in the model's folder")
        return real

    def read(self, location: str, offset: int, count: int, dtype: str) -> NDArray[Any]:
        """Return `count` elements of a data file, from the byte `offset` on."""
        path, needed = self.find(location), count * np.dtype(dtype).itemsize
        with path.open("rb") as file:
            if what := failed_download(file.read(HEAD_BYTES)):
                raise Error(f"{path} is {what}", ReturnCode.INVALID_FILE)
            size = path.stat().st_size
            if offset + needed > size:
                taken = f"it takes {needed} bytes from offset {offset}"
                raise refused(f"{taken}, and {path} has {size} in all", AGAIN)
            file.seek(offset)
            return np.fromfile(file, dtype, count)


def refused(problem: str, remedy: str) -> Error:
    return Error(f"{problem}; {remedy}", ReturnCode.INVALID_FILE)
