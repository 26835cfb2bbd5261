"""What the readers of flatbuffer formats share: the refusal of a damaged file, and names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import TypeVar

from ....runtime.errors import Error, ReturnCode

Entry = TypeVar("Entry")


def damaged(problem: str) -> Error:
    return Error(f"{problem}; convert or download the model again", ReturnCode.INVALID_FILE)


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
