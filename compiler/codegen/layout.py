"""Where all of a program's buffers lie, on the host and on the device."""

from __future__ import annotations

from dataclasses import dataclass

from .arena import ALIGNMENT, Arena, plan_arena
from .device_code import DeviceCode
from .formulas import Formulas, Value
from .program import Buffer, Program, Storage
from .weights import lay_out_weights


@dataclass(frozen=True)
class DeviceLayout:
    """Offsets of its weights and images count from the start of the library's data."""

    code: DeviceCode
    alignment: int
    arena: Arena
    weight_offset: int
    weight_bytes: int
    image_offsets: tuple[int, ...]


class Layout:
    """`chunks` are the library's data: the host's weights, the device's, and then its code."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self.formulas = Formulas(program.symbols)
        self.arena = plan_arena(program.steps, self.formulas, parts=program.parts)
        weights = lay_out_weights(program.steps)
        self.offsets: dict[Buffer, Value] = {**self.arena.offsets, **weights.offsets}
        self.chunks, self.weight_bytes = weights.chunks, weights.bytes
        self.device: DeviceLayout | None = None

    @property
    def data_bytes(self) -> int:
        return sum(map(len, self.chunks))

    def add_device(self, code: DeviceCode, alignment: int) -> None:
        steps, parts = self._program.steps, self._program.parts
        arena = plan_arena(steps, self.formulas, Storage.DEVICE_ARENA, alignment, parts)
        weights = lay_out_weights(steps, Storage.DEVICE_WEIGHT, alignment)
        self.offsets |= {**arena.offsets, **weights.offsets}
        self.weight_bytes += weights.bytes
        # A driver allocates nothing empty, and an empty weight needs an address inside the rest.
        start = self._append(*weights.chunks, memoryview(bytes(alignment)))
        size = self.data_bytes - start
        offsets = [
            self._append(memoryview(x.content + bytes(ALIGNMENT - len(x.content) % ALIGNMENT)))
            for x in code.images
        ]
        self.device = DeviceLayout(code, alignment, arena, start, size, tuple(offsets))

    def _append(self, *chunks: memoryview) -> int:
        offset = self.data_bytes
        self.chunks += chunks
        return offset
