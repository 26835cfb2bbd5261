"""Reading the weights that a model keeps in other files."""

from __future__ import annotations

import os
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from ..common.external import AGAIN, Folder, refused


def read_external(stored: TensorProto, dtype: str, elements: int, folder: Folder) -> NDArray[Any]:
    entries = {entry.key: os.fsdecode(entry.value) for entry in stored.external_data}
    offset, length = (_count(key, entries.get(key, "0")) for key in ("offset", "length"))
    needed = elements * np.dtype(dtype).itemsize
    if length not in (0, needed):
        raise refused(f"its length is {length} bytes, and its shape takes {needed}", AGAIN)
    return folder.read(entries.get("location", ""), offset, elements, dtype)


def _count(key: str, text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,20}", text):
        raise refused(f"its {key} is {text!r}, which is no count of bytes", AGAIN)
    return int(text)
