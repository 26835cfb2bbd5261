"""Reading the weights that a model keeps in other files, which must lie in its folder."""

from __future__ import annotations

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from ....runtime.errors import Error, ReturnCode
from ..common.file_types import HEAD_BYTES, failed_download

_AGAIN = "export or download the model and its data again"


@dataclass(frozen=True)
class Folder:
    """The folder of the model at `model`."""

    model: Path

    def find(self, location: str) -> Path:
        """Return the real path of a data file, so that a model can embed no other file of yours."""
        relative = Path(location)
        if not location or "\0" in location:
            raise _refused(f"{location!r} is no file's name", _AGAIN)
        # A download cache makes links of both the model and its data, into one store.
        homes = self.model.parent.resolve(), self.model.resolve().parent
        if relative.is_absolute() or ".." in relative.parts:
            remedy = "it must be in the model's folder, and named from there with no '..'"
            raise _refused(f"{location} is an absolute path or goes up a folder", remedy)
        places = [home / relative for home in homes]
        place = next(filter(os.path.lexists, places), places[0])
        real = Path(os.path.realpath(place))  # `resolve` raises on a loop of links
        if not any(map(real.is_relative_to, homes)):
            raise _refused(f"{place} is a link to {real}", "it must be in the model's folder")
        if not real.is_file():
            raise _refused(f"there is no file {place}", "it must be in the model's folder")
        return real


def read_external(stored: TensorProto, dtype: str, folder: Folder) -> NDArray[Any]:
    entries = {entry.key: os.fsdecode(entry.value) for entry in stored.external_data}
    offset, length = (_count(key, entries.get(key, "0")) for key in ("offset", "length"))
    elements = math.prod(stored.dims)
    needed = elements * np.dtype(dtype).itemsize
    if length not in (0, needed):
        raise _refused(f"its length is {length} bytes, and its shape takes {needed}", _AGAIN)
    path = folder.find(entries.get("location", ""))
    with path.open("rb") as file:
        if what := failed_download(file.read(HEAD_BYTES)):
            raise Error(f"{path} is {what}", ReturnCode.INVALID_FILE)
        size = path.stat().st_size
        if offset + needed > size:
            problem = f"it takes {needed} bytes from offset {offset}, and {path} has {size} in all"
            raise _refused(problem, _AGAIN)
        file.seek(offset)
        return np.fromfile(file, dtype, elements).reshape(stored.dims)


def _count(key: str, text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,20}", text):
        raise _refused(f"its {key} is {text!r}, which is no count of bytes", _AGAIN)
    return int(text)


def _refused(problem: str, remedy: str) -> Error:
    return Error(f"{problem}; {remedy}", ReturnCode.INVALID_FILE)
