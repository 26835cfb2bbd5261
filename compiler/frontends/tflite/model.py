"""What a TFLite file holds, as plain data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from ....runtime.errors import Error, ReturnCode
from ..common.model_files import damaged as damaged
from ..common.model_files import find_outputs

RESOURCE = "resource"  # the dtype of a variable's handle
_ON_VARIABLES = ("ASSIGN_VARIABLE", "READ_VARIABLE")


@dataclass(frozen=True, eq=False)
class Quantization:
    """A stored `q` stands for `(q - zero) * scale`. Both arrays broadcast to the tensor."""

    scale: NDArray[Any]
    zero: NDArray[Any]

    @property
    def per_channel(self) -> bool:
        return self.scale.size > 1


@dataclass(frozen=True, eq=False)
class Blocks:
    """A weight has a scale, and perhaps a zero point, for each `size` elements of its last axis."""

    size: int
    scales: NDArray[Any]
    zeros: NDArray[Any] | None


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
    int32_quant: Quantization | None = None  # which most operators ignore
    blocks: Blocks | None = None  # in place of `quant`


def usable(entry: Entry) -> Entry:
    if entry.obstacle:
        raise Error(entry.obstacle, ReturnCode.UNSUPPORTED)
    return entry


@dataclass(frozen=True, eq=False)
class Operation:
    """A node. It has no name of its own, and goes by its first output."""

    kind: str
    is_custom: bool
    inputs: tuple[Entry | None, ...]
    outputs: tuple[Entry, ...]
    options: Mapping[str, Any]  # one that names a subgraph holds it, under a name without "_index"
    intermediates: tuple[Entry, ...] = ()  # they hold the scales inside a quantised LSTM

    @property
    def name(self) -> str:
        return self.outputs[0].name if self.outputs else ""

    @property
    def is_constant(self) -> bool:
        return not self.uses_state and all(x.data is not None for x in self.inputs if x)

    @property
    def subgraphs(self) -> list[Subgraph]:
        return [x for x in self.options.values() if isinstance(x, Subgraph)]

    @cached_property
    def uses_state(self) -> bool:
        return (
            self.kind in _ON_VARIABLES
            or any(x.is_state for x in (*self.inputs, *self.outputs) if x)
            or any(graph.uses_state for graph in self.subgraphs)
        )

    def __str__(self) -> str:
        return f'node "{self.name}" ({self.kind})'


@dataclass(frozen=True, eq=False)
class Subgraph:
    index: int
    entries: Sequence[Entry]
    operations: Sequence[Operation]
    inputs: Sequence[Entry]
    outputs: Mapping[str, Entry]

    @cached_property
    def uses_state(self) -> bool:
        return any(operation.uses_state for operation in self.operations)

    @cached_property
    def depth(self) -> int:
        """How many levels of subgraphs lie below this one."""
        return max((1 + x.depth for each in self.operations for x in each.subgraphs), default=0)

    def reachable(self) -> list[Subgraph]:
        """Return this subgraph, and once each all that it calls, at any depth."""
        found: dict[Subgraph, None] = {}
        pending = [self]
        while pending:
            if (graph := pending.pop()) not in found:
                found[graph] = None
                pending += [x for operation in graph.operations for x in operation.subgraphs]
        return list(found)

    def find(self, names: Sequence[str]) -> dict[str, Entry]:
        known = {entry.name: entry for entry in self.entries} | dict(self.outputs)
        return find_outputs(names, known)

    def needed_for(self, outputs: Sequence[Entry], state: bool = False) -> list[Operation]:
        """Return the operations that make `outputs`, in the file's order, which is the run's.

        With `state`, also those that make the final state.
        """
        wanted, needed = set(outputs), []
        state |= any(entry.is_state for entry in outputs)
        for operation in reversed(self.operations):
            if not wanted.isdisjoint(operation.outputs) or (state and operation.uses_state):
                needed.append(operation)
                wanted.update(filter(None, operation.inputs))
                state |= operation.uses_state  # whatever changed the state before it counts
        return needed[::-1]


@dataclass(frozen=True, eq=False)
class Model(Subgraph):
    """The subgraph to compile: that of `signature`, or else the first."""

    signature: str | None
    signatures: tuple[str, ...]
    metadata: Mapping[str, str]
