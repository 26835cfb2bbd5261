"""The memory plan: where all of a program's buffers lie, on the host and on the device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..codegen.device_code import DeviceCode
from .arena import ALIGNMENT, Arena, plan_arena
from .formulas import Formulas, Value
from .liveness import assigned_buffers
from .program import COPY, Buffer, Program, Step, Storage
from .weights import Weights, lay_out_weights


@dataclass(frozen=True)
class DeviceMemoryPlan:
    """Offsets of its weights and images count from the start of the library's data."""

    code: DeviceCode
    alignment: int
    arenas: tuple[Arena, ...]  # one for each block
    weight_offset: int
    weight_bytes: int
    image_offsets: tuple[int, ...]


def host_weights(programs: Sequence[Program]) -> Weights:
    """Lay out the weights that these programs share."""
    steps: list[Step] = []
    for program in programs:
        # An assignment may read a weight too, and the runtime reads the initial states.
        others = [assigned_buffers(x) for block in program.blocks for x in block.assignments]
        others.append(tuple(state.initial for state in program.states if state.initial))
        steps += [*program.steps, *(Step(COPY, buffers, tasks=0, cycles=0) for buffers in others)]
    return lay_out_weights(steps)


class MemoryPlan:
    """`chunks` are the library's data: the host's weights, the device's, and then its code."""

    def __init__(self, program: Program, weights: Weights) -> None:
        self._program = program
        self.formulas = Formulas(program.symbols)
        self.offsets: dict[Buffer, Value] = {}
        self.arenas = self._plan_arenas(Storage.ARENA, ALIGNMENT)
        self.offsets |= weights.offsets
        self.chunks, self.weight_bytes = list(weights.chunks), weights.bytes
        self.device: DeviceMemoryPlan | None = None

    @property
    def data_bytes(self) -> int:
        return sum(map(len, self.chunks))

    def add_device(self, code: DeviceCode, alignment: int) -> None:
        arenas = self._plan_arenas(Storage.DEVICE_ARENA, alignment)
        weights = lay_out_weights(self._program.steps, Storage.DEVICE_WEIGHT, alignment)
        self.offsets |= weights.offsets
        self.weight_bytes += weights.bytes
        # A driver allocates nothing empty, and an empty weight needs an address inside the rest.
        start = self._append(*weights.chunks, memoryview(bytes(alignment)))
        size = self.data_bytes - start
        offsets = [
            self._append(memoryview(x.content + bytes(ALIGNMENT - len(x.content) % ALIGNMENT)))
            for x in code.images
        ]
        self.device = DeviceMemoryPlan(code, alignment, arenas, start, size, tuple(offsets))

    def _plan_arenas(self, storage: Storage, alignment: int) -> tuple[Arena, ...]:
        arenas = tuple(
            plan_arena(steps, self.formulas, storage, alignment, self._program.parts)
            for _, steps in self._program.steps_by_block()
        )
        for arena in arenas:
            self.offsets |= arena.offsets
        return arenas

    def _append(self, *chunks: memoryview) -> int:
        offset = self.data_bytes
        self.chunks += chunks
        return offset
