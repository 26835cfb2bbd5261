"""The host program: which kernels run, in what order, on which buffers.

Every kernel has one C signature, and computes the tasks from `begin` up to `end`:

    int32_t kernel(void *const *buffers, const int64_t *extents, void *scratch,
                   int64_t begin, int64_t end);

`buffers` and `extents` follow the step's. `scratch` belongs to the calling thread and is 64-byte
aligned. Tasks are independent, so any split gives the same result.
The int64 before `scratch` is 1 if this thread's last call was of this launch and ended at `begin`.

A step may instead launch a kernel on a GPU, as `Grid` says. It names the same buffers as any other,
until `transfers.py` gives it those of the device.

Where extents or the choice of steps depend on data, the steps are divided into `BasicBlock`s.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...ir.checks import Check, Message
from ...ir.problems import Grid
from ...ir.symbolic import Extent, Shape, Symbol, product
from ...runtime.description import Labels, Origin

# The launcher's own kernel. It copies a byte for each task, from its first buffer to its second.
COPY = "kiln_copy"


class Action(Enum):
    CALL = "call"
    LAUNCH = "launch"
    UPLOAD = "upload"  # as `COPY`, but by the device
    DOWNLOAD = "download"


class Storage(Enum):
    INPUT = "input"
    OUTPUT = "output"
    WEIGHT = "weight"
    ARENA = "arena"
    HEAP = "heap"  # live across basic blocks, so allocated outside the arena
    DEVICE_WEIGHT = "device weight"
    DEVICE_ARENA = "device arena"


@dataclass(frozen=True, eq=False)
class Buffer:
    """Dense row-major memory. A bool takes one byte. `name` is set for inputs and outputs."""

    storage: Storage
    dtype: str
    shape: Shape
    name: str = ""
    data: NDArray[Any] | None = None

    @property
    def bytes(self) -> Extent:
        return product(self.shape) * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Part:
    """Where, in bytes, one buffer of an arena lies in another."""

    whole: Buffer
    offset: Extent


@dataclass(frozen=True)
class Failure:
    """Ends the run with FAILED if the bool scalar `flag` is set after its step.

    The error's text is `message`, then all the elements of `evidence`, separated by commas.
    A device goes on with its steps before the flag is read, which is safe given `precondition`.
    """

    flag: Buffer
    message: Message
    evidence: Buffer
    precondition: Check | None = None


@dataclass(frozen=True)
class Step:
    """One parallel launch of a kernel. With no tasks only its `failure` is checked."""

    kernel: str
    buffers: tuple[Buffer, ...]
    tasks: Extent
    cycles: Extent  # a rough cost of all the tasks together: decides whether threads pay
    scratch_bytes: Extent = 0
    failure: Failure | None = None
    action: Action = Action.CALL
    grid: Grid | None = None  # of a launch, whose `buffers` are just those that the kernel takes
    writes: tuple[int, ...] = ()  # positions among `buffers`; needed only for a GPU's program
    extents: Shape | None = None  # by default, the program's symbols
    # The rest only describes the step to people.
    sources: tuple[str, ...] = ()
    schedule: str = ""
    shape: Shape = ()
    flops: Extent = 0


@dataclass(frozen=True)
class Set:
    """Gives a symbol the value that `value` had when the block began."""

    symbol: Symbol
    value: Extent


@dataclass(frozen=True)
class Read:
    """Gives a symbol the value of an element of an int64 buffer."""

    symbol: Symbol
    source: Buffer
    position: int


@dataclass(frozen=True)
class Store:
    """Copies a buffer into a heap buffer at `offset`, preserving the bytes before that."""

    target: Buffer
    source: Buffer
    offset: Extent = 0


@dataclass(frozen=True)
class Swap:
    """Exchanges the memory of two heap buffers."""

    target: Buffer
    source: Buffer


Assignment: TypeAlias = Set | Read | Store | Swap


@dataclass(frozen=True)
class BasicBlock:
    """Checks, then steps, then assignments. Only the assignments change the values of symbols.

    The next block follows if `condition` is above 0, and else the one numbered `otherwise`.
    """

    step_count: int
    checks: tuple[Check, ...] = ()
    assignments: tuple[Assignment, ...] = ()
    condition: Extent = 1
    otherwise: int = 0


@dataclass(frozen=True)
class StateBuffers:
    """An input and an output that the runtime owns: see `State` in ir/graph.py."""

    input: Buffer
    output: Buffer
    start: Shape  # of the input, in the first run
    next_shape: Shape  # of the input, after a run
    initial: Buffer | None = None  # a weight; else zeros
    is_in_place: bool = False
    is_kept_if_empty: bool = False
    may_overwrite: bool = False


@dataclass(frozen=True)
class Program:
    """An arena buffer is live from the first step that names it to the last.

    Each extent of an input is an int or a lone symbol, and each symbol is in some input's shape or
    is assigned at the end of a block. Each output has its own buffer, which later steps may read.
    `checks` need only the input shapes, as does all of the entry block.
    """

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    symbols: tuple[Symbol, ...]
    checks: tuple[Check, ...]
    steps: tuple[Step, ...]
    ranges: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # by symbol, inclusive
    parts: Mapping[Buffer, Part] = field(default_factory=dict)
    blocks: tuple[BasicBlock, ...] = ()  # none is the same as one with all the steps
    labels: Mapping[str, Labels] = field(default_factory=dict)  # by output
    states: tuple[StateBuffers, ...] = ()  # which are among neither `inputs` nor `outputs`
    metadata: Mapping[str, str] = field(default_factory=dict)
    origin: Origin | None = None

    @property
    def all_inputs(self) -> tuple[Buffer, ...]:
        return (*self.inputs, *(state.input for state in self.states))

    @property
    def all_outputs(self) -> tuple[Buffer, ...]:
        return (*self.outputs, *(state.output for state in self.states))

    def steps_by_block(self) -> Iterator[tuple[BasicBlock, tuple[Step, ...]]]:
        start = 0
        for block in self.blocks or (BasicBlock(len(self.steps)),):
            yield block, self.steps[start : start + block.step_count]
            start += block.step_count

    @property
    def repeated_steps(self) -> set[int]:
        """The positions of the steps that are inside a loop."""
        starts = [0, *accumulate(block.step_count for block in self.blocks)]
        return {
            position
            for number, block in enumerate(self.blocks)
            if block.condition != 1
            for position in range(starts[block.otherwise], starts[number + 1])
        }

    @property
    def run_time_symbols(self) -> frozenset[Symbol]:
        assignments = (x for block in self.blocks for x in block.assignments)
        return frozenset(x.symbol for x in assignments if isinstance(x, Set | Read))
