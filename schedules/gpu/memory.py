"""Device memory and a block's shared memory. Four neighbours move as one 16-byte access."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from ...ir.problems import Region
from ...ir.symbolic import Extent, Shape, estimate, product
from ...ir.te import Scalar, int64
from ..emit.kernel import SCALAR, Lanes
from ..emit.memory import Memory
from ..emit.values import Value
from .kernel import ThreadKernel

QUAD = 4
_QUAD_DTYPES = ("float32", "int32")
_STORED = {"bool": "uint8", "float16": "uint16"}


@dataclass(frozen=True, eq=False)
class DeviceMemory(Memory):
    kernel: ThreadKernel
    argument: int | None  # its position among the plan's buffers; None if it is shared

    @staticmethod
    def of_argument(
        kernel: ThreadKernel, position: int, dtype: str, shape: Shape, region: Region | None
    ) -> DeviceMemory:
        pointer, buffer = kernel.parameter(_STORED.get(dtype, dtype))
        return DeviceMemory(kernel, dtype, shape, pointer, buffer, region, position)

    @staticmethod
    def shared(kernel: ThreadKernel, dtype: str, shape: Sequence[Extent]) -> DeviceMemory:
        """The extents must be fixed."""
        buffer = kernel.shared_buffer(_STORED.get(dtype, dtype), estimate(product(shape)))
        return DeviceMemory(kernel, dtype, tuple(shape), None, buffer, None, None)

    def load(self, position: Extent, lanes: Lanes = SCALAR) -> Value:
        """What this kernel does not write is read a quad at a time, where the position allows."""
        k, lane = self.kernel, position % QUAD
        self._note(k.reads)
        is_constant = self.argument is not None and self.argument not in k.writes
        if is_constant and isinstance(lane, int) and self._has_quad(position - lane):
            key = self, position - lane
            if key not in k.loaded:
                k.loaded[key] = self.load_quad(position - lane)
            return k.loaded[key][lane]
        stored = _STORED.get(self.dtype, self.dtype)
        value = k.hold(tirx.BufferLoad(self.buffer, [k.index(position)]), stored, 1)
        return value.reinterpret("float16") if self.dtype == "float16" else value.cast(self.dtype)

    def store(self, position: Extent, value: Value, lanes: Lanes = SCALAR) -> None:
        assert value.dtype == self.dtype, f"{value.dtype} stored in a {self.dtype} tensor"
        self._note(self.kernel.writes)
        stored = _STORED.get(self.dtype, self.dtype)
        value = value.reinterpret(stored) if self.dtype == "float16" else value.cast(stored)
        self.kernel.emit(tirx.BufferStore(self.buffer, value.expr, [self.kernel.index(position)]))

    def load_quad(self, position: Extent) -> list[Value]:
        k = self.kernel
        if not self._has_quad(position):
            return [self.load(position + lane) for lane in range(QUAD)]
        self._note(k.reads)
        quad = k.hold(tirx.BufferLoad(self.buffer, [self._quad(position)]), self.dtype, QUAD)
        return [k.hold(tirx.Shuffle([quad.expr], [lane]), self.dtype, 1) for lane in range(QUAD)]

    def store_all(self, positions: Sequence[Extent], values: Sequence[Value]) -> None:
        first = positions[0]
        if list(positions) != [first + lane for lane in range(QUAD)] or not self._has_quad(first):
            for position, value in zip(positions, values, strict=True):
                self.store(position, value)
            return
        self._note(self.kernel.writes)
        quad = tirx.Shuffle([value.expr for value in values], list(range(QUAD)))
        held = self.kernel.hold(quad, self.dtype, QUAD)
        self.kernel.emit(tirx.BufferStore(self.buffer, held.expr, [self._quad(first)]))

    def store_quad(self, position: Extent, values: Sequence[Value]) -> None:
        self.store_all([position + lane for lane in range(QUAD)], values)

    def _has_quad(self, position: Extent) -> bool:
        size = product(self.region.whole if self.region else self.shape)
        return self.dtype in _QUAD_DTYPES and position % QUAD == 0 and size % QUAD == 0

    def _quad(self, position: Extent) -> Scalar:
        return tirx.Ramp(self.kernel.index(position), int64(1), QUAD)

    def _note(self, used: dict[int, tuple[Scalar, Any]]) -> None:
        if self.argument is not None:
            used[self.argument] = self.start, self.buffer
