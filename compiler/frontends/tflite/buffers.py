"""Where a tensor's bytes are: in the flatbuffer, after it, or in another file."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....ir.builder import errors_from
from ..common.external import Folder
from ..common.unsupported import unsupported
from .flatbuffer import Slots, tables, vector
from .model import damaged

# The positions of fields that are newer than the `tflite` package.
_MODEL_GROUPS, _MODEL_EXTERNAL_BUFFERS = 8, 9
_TENSOR_EXTERNAL_BUFFER = 10
_GROUP_NAME = 0
_ID, _GROUP, _OFFSET, _LENGTH, _PACKING = range(5)


class Buffers:
    def __init__(self, root: Any, content: bytes, path: Path) -> None:
        self._own = [_own(buffer, content) for buffer in tables(root, "Buffers")]
        self._folder = Folder(path)
        self._files = [group.text(_GROUP_NAME) for group in Slots(root).tables(_MODEL_GROUPS)]
        external = Slots(root).tables(_MODEL_EXTERNAL_BUFFERS)
        self._external = {buffer.number(_ID, "Uint32"): buffer for buffer in external}
        self._loaded: dict[int, NDArray[np.uint8]] = {}

    def of(self, tensor: Any, role: str) -> NDArray[np.uint8]:
        """Return a tensor's bytes. One that is no constant has none."""
        if key := Slots(tensor).number(_TENSOR_EXTERNAL_BUFFER, "Uint32"):
            if key not in self._loaded:
                with errors_from(role):
                    self._loaded[key] = self._load(key)
            return self._loaded[key]
        return self.numbered(tensor.Buffer())

    def numbered(self, number: int) -> NDArray[np.uint8]:
        return self._own[number] if number else np.empty(0, np.uint8)

    def _load(self, key: int) -> NDArray[np.uint8]:
        buffer = self._external.get(key)
        if buffer is None or (group := buffer.number(_GROUP, "Uint32")) >= len(self._files):
            raise damaged(f"the model names no file for its external buffer, number {key}")
        if (packing := buffer.text(_PACKING)) not in ("", "unpacked"):
            raise unsupported(f"its external buffer is packed as {packing!r}; store it unpacked")
        offset, length = (buffer.number(field, "Uint64") for field in (_OFFSET, _LENGTH))
        return self._folder.read(self._files[group], offset, length, "uint8")


def _own(buffer: Any, content: bytes) -> NDArray[np.uint8]:
    # A flatbuffer ends at 2 GB, so a large model has its weights after it. 1 is a placeholder.
    if buffer.Offset() > 1:
        return np.frombuffer(content, np.uint8, buffer.Size(), buffer.Offset())
    return vector(buffer, "Data")
