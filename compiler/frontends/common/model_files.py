"""What the readers of flatbuffer formats share: the refusal of a damaged file, and names."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import TypeVar

from ....runtime.errors import Error, ReturnCode

Entry = TypeVar("Entry")

# What reading raises when an offset or a length leads outside the file.
OUT_OF_BOUNDS = (struct.error, IndexError, OverflowError, TypeError, ValueError)


def damaged(problem: str) -> Error:
    return Error(f"{problem}; convert or download the model again", ReturnCode.INVALID_FILE)


def read_content(path: Path, suffix: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        message = f"cannot read {path}: {error.strerror}; give the path of a {suffix} file"
        raise Error(message, ReturnCode.INVALID_PATH) from None


@contextmanager
def reporting_damage(path: Path, content: bytes) -> Iterator[None]:
    """Name the file in what is wrong with it, a read past its end included."""
    try:
        yield
    except Error as error:
        if error.code is ReturnCode.INVALID_FILE:
            error.args = (f"{path}: {error.args[0]}",)
        raise
    except OUT_OF_BOUNDS:
        raise damaged(f"{path} ({len(content)} bytes) is cut short or damaged") from None


def unique_name(name: str, taken: dict[str, int]) -> str:
    """`taken` has the last suffix that each name was given."""
    found = name
    while found in taken:
        taken[name] += 1
        found = f"{name}_{taken[name]}"
    taken[found] = 0
    return found


def find_outputs(names: Sequence[str], known: Mapping[str, Entry]) -> dict[str, Entry]:
    for name in names:
        if name not in known:
            close = " or ".join(f'"{n}"' for n in get_close_matches(name, known))
            remedy = f"did you mean {close}?" if close else "name one of its tensors"
            raise Error(f'output "{name}" is not a tensor in the model; {remedy}')
    return {name: known[name] for name in names}
