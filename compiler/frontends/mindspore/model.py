"""What a MindSpore Lite file holds, as plain data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from ..common.unsupported import unsupported


@dataclass(frozen=True, eq=False)
class Quantization:
    """A stored `q` stands for `(q - zero) * scale + shift`.

    Each is a vector, with one element or one for each channel. The file does not say along which
    axis the channels lie: that depends on the node that reads the tensor.
    """

    scale: NDArray[Any]
    zero: NDArray[Any]
    shift: NDArray[Any]


@dataclass(frozen=True, eq=False)
class Entry:
    """A tensor as the file declares it. A dynamic extent is None.

    For a node's result the dtype and the shape are only what the converter last inferred.
    """

    name: str  # no other has it
    dtype: str
    shape: tuple[int | None, ...]
    format: int
    quant: Quantization | None = None
    data: NDArray[Any] | None = None
    obstacle: str | None = None  # why it cannot be an input or a constant


def usable(entry: Entry) -> Entry:
    if entry.obstacle:
        raise unsupported(entry.obstacle)
    return entry


@dataclass(frozen=True, eq=False)
class Operation:
    name: str
    kind: str
    inputs: tuple[Entry, ...]
    outputs: tuple[Entry, ...]
    attributes: Mapping[str, Any]

    def __str__(self) -> str:
        return f'node "{self.name}" ({self.kind})'


@dataclass(frozen=True, eq=False)
class Model:
    version: tuple[int, ...] | None  # of the converter. The one in the Python wheel leaves it out
    subgraphs: int
    entries: Sequence[Entry]
    operations: Sequence[Operation]
    inputs: Sequence[Entry]
    outputs: Mapping[str, Entry]
