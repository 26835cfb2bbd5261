"""Tells the format of a model's file, for commands that have not imported the compiler."""

from __future__ import annotations

import os
from pathlib import Path

TFLITE_IDENTIFIER = b"TFL3"


def is_tflite(path: str | os.PathLike[str]) -> bool:
    """Go by the file's identifier, or else by its name, so that a damaged one is refused as one."""
    try:
        with Path(path).open("rb") as file:
            start = file.read(8)
    except OSError:
        start = b""
    return start[4:] == TFLITE_IDENTIFIER or Path(path).suffix.lower() == ".tflite"
