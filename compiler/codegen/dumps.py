"""The folder in which `compile(..., dump=...)` shows its work."""

from __future__ import annotations

from pathlib import Path

from ...runtime.errors import Error, ReturnCode
from ...toolchain.errors import attempting


def make_dump_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        message = f"cannot make the folder {folder}: {error.strerror}; give one that can be written"
        raise Error(message, ReturnCode.INVALID_PATH) from error


def write_dump(folder: Path, name: str, text: str) -> None:
    with attempting(f"write {folder / name}"):
        (folder / name).write_bytes(text.encode(errors="backslashreplace"))
