"""What a TFLite file holds, as plain data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from numpy.typing import NDArray

from ....runtime.errors import Error, ReturnCode


def damaged(problem: str) -> Error:
    return Error(f"{problem}; convert or download the model again", ReturnCode.INVALID_FILE)


@dataclass(frozen=True, eq=False)
class Quantization:
    """A stored `q` stands for `(q - zero) * scale`. Both arrays broadcast to the tensor."""

    scale: NDArray[Any]
    zero: NDArray[Any]

    @property
    def per_channel(self) -> bool:
        return self.scale.size > 1


@dataclass(frozen=True, eq=False)
class Entry:
    """A tensor as the file declares it. A dynamic extent is None."""

    index: int
    name: str  # no other has it
    dtype: str
    shape: tuple[int | None, ...]
    quant: Quantization | None = None
    data: NDArray[Any] | None = None
    is_state: bool = False
    obstacle: str | None = None  # why it cannot be used


@dataclass(frozen=True, eq=False)
class Operation:
    """A node. It has no name of its own, and goes by its first output."""

    kind: str
    is_custom: bool
    inputs: tuple[Entry | None, ...]
    outputs: tuple[Entry, ...]
    options: Mapping[str, Any]

    @property
    def name(self) -> str:
        return self.outputs[0].name if self.outputs else ""

    @property
    def is_constant(self) -> bool:
        return all(x.data is not None for x in self.inputs if x)

    def __str__(self) -> str:
        return f'node "{self.name}" ({self.kind})'


@dataclass(frozen=True)
class Model:
    """A file's first subgraph."""

    version: int
    entries: Sequence[Entry]
    operations: Sequence[Operation]
    inputs: Sequence[Entry]
    outputs: Mapping[str, Entry]

    def find(self, names: Sequence[str]) -> dict[str, Entry]:
        known = {entry.name: entry for entry in self.entries} | dict(self.outputs)
        for name in names:
            if name not in known:
                close = " or ".join(f'"{n}"' for n in get_close_matches(name, known))
                remedy = f"did you mean {close}?" if close else "name one of its tensors"
                raise Error(f'output "{name}" is not a tensor in the model; {remedy}')
        return {name: known[name] for name in names}

    def needed_for(self, outputs: Sequence[Entry]) -> list[Operation]:
        """Return the operations that make `outputs`, in the file's order, which is the run's."""
        wanted, needed = set(outputs), []
        for operation in reversed(self.operations):
            if not wanted.isdisjoint(operation.outputs):
                needed.append(operation)
                wanted.update(filter(None, operation.inputs))
        return needed[::-1]
