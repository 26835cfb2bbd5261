"""Loads and stores that are vectors where they can be, and never touch an inactive lane."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import ir, tirx

from ...ir.problems import Region
from ...ir.symbolic import Extent, Shape, product, ravel
from ...ir.te import Scalar, int64
from . import gathers
from .kernel import CACHE_LINE, SCALAR, Condition, Kernel, Lanes
from .values import Value, item_bytes, pack, vector_type


@dataclass(frozen=True, eq=False)
class Memory:
    """A row-major tensor. `read` and `write` take indices; `load` and `store` a position."""

    kernel: Kernel
    dtype: str
    shape: Shape
    start: Scalar  # its address, as an int64
    buffer: Any
    region: Region | None

    @staticmethod
    def at(
        kernel: Kernel,
        address: Scalar,
        dtype: str,
        shape: Sequence[Extent],
        region: Region | None = None,
    ) -> Memory:
        buffer = kernel.buffer_at(address, _stored(dtype))
        return Memory(kernel, dtype, tuple(shape), address, buffer, region)

    @staticmethod
    def scratch(kernel: Kernel, dtype: str, shape: Sequence[Extent]) -> Memory:
        """Allocate in this thread's scratch. The extents must not depend on a loop."""
        address = kernel.scratch_address(product(shape) * item_bytes(dtype))
        return Memory.at(kernel, address, dtype, shape)

    def position(self, indices: Sequence[Extent]) -> Extent:
        if self.region is None:
            return ravel(indices, self.shape)
        return ravel(indices, self.region.whole) + ravel(self.region.start, self.region.whole)

    def read(self, indices: Sequence[Extent], lanes: Lanes = SCALAR) -> Value:
        return self.load(self.position(indices), lanes)

    def row_reader(self, skipped: int) -> Callable[[Shape, Lanes], Value]:
        """Read a tensor that this holds without its first `skipped` axes."""
        return lambda indices, lanes: self.read(indices[skipped:], lanes)

    def write(self, indices: Sequence[Extent], value: Value, lanes: Lanes = SCALAR) -> None:
        self.store(self.position(indices), value, lanes)

    def prefetch_run(self, start: Extent, length: int, level: int) -> None:
        for offset in range(0, length, CACHE_LINE // item_bytes(self.dtype)):
            self.prefetch(start + offset, level)

    def prefetch(self, position: Extent, level: int) -> None:
        self.kernel.prefetch(self.address(position).expr, level)

    def address(self, position: Extent) -> Value:
        offset = self.kernel.index(position * item_bytes(self.dtype))
        return Value(self.kernel, tirx.Add(self.start, offset), "int64")

    def distance_to(self, other: Memory) -> Extent:
        """Return the position, counted from here, of a read-only tensor elsewhere."""
        gap = Value(self.kernel, tirx.Sub(other.start, self.start), "int64")
        return self.kernel.let(gap >> item_bytes(self.dtype).bit_length() - 1, signed=True)

    def load(self, position: Extent, lanes: Lanes = SCALAR) -> Value:
        """Return a scalar if all lanes read one element, and otherwise a vector."""
        k = self.kernel
        k.on_access(self, position)
        if k.staged and (staged := k.staged.get((self, position))):
            return staged()
        if not k.varies(position):
            value = self._element(position, lanes.condition is None or self._any(lanes))
        elif k.varies(position - lanes.index):
            value = gathers.load(self.as_stored, position, lanes)
        elif isinstance(lanes.count, int) and lanes.condition is None and not self._masks(lanes):
            expr = tirx.BufferLoad(self.buffer, [self._ramp(position, lanes, lanes.count)])
            value = k.hold(expr, _stored(self.dtype), lanes.count).resized(lanes.width)
        else:
            mask = k.load_mask(lanes)
            arguments = [self.buffer, self._ramp(position, lanes, lanes.width), mask.expr]
            loaded = vector_type(_stored(self.dtype), lanes.width)
            expr = ir.Call("tirx.masked_load", arguments, ret_ty=loaded)
            # To LLVM the other lanes are poison, which would spread through a division.
            value = mask.select(k.hold(expr, _stored(self.dtype), lanes.width, 1), 0)
        return value.cast(self.dtype)

    def store(self, position: Extent, value: Value, lanes: Lanes = SCALAR) -> None:
        assert value.dtype == self.dtype, f"{value.dtype} stored in a {self.dtype} tensor"
        assert lanes.condition is None
        k, value = self.kernel, value.cast(_stored(self.dtype))
        k.on_access(self, position)
        k.spend(1, value.dtype, value.width)
        if not k.varies(position):
            k.emit(tirx.BufferStore(self.buffer, value.lane(0).expr, [k.index(position)]))
        elif k.varies(position - lanes.index):
            k.scalarize(lanes, position)
            for lane, active in self._active(lanes):
                with k.when(active):
                    index = k.index(k.in_lane(position, lane))
                    k.emit(tirx.BufferStore(self.buffer, value.lane(lane).expr, [index]))
        elif isinstance(lanes.count, int) and not self._masks(lanes):
            ramp = self._ramp(position, lanes, lanes.count)
            k.emit(tirx.BufferStore(self.buffer, value.resized(lanes.count).expr, [ramp]))
        else:
            mask = k.mask(lanes)
            assert mask is not None
            ramp = self._ramp(position, lanes, lanes.width)
            arguments = [self.buffer, value.resized(lanes.width).expr, ramp, mask.expr]
            k.emit(tirx.Evaluate(ir.Call("tirx.masked_store", arguments, ret_ty="void")))

    def load_each_lane(self, position: Extent, lanes: Lanes) -> Value:
        k = self.kernel
        k.scalarize(lanes, position)
        k.spend(lanes.width)
        parts = [self._element(k.in_lane(position, i), on) for i, on in self._active(lanes)]
        return pack(parts).resized(lanes.width)

    @property
    def as_stored(self) -> Memory:
        return replace(self, dtype=_stored(self.dtype))

    def _masks(self, lanes: Lanes) -> bool:
        """Say whether a fixed count of lanes is better masked than taken in powers of two."""
        is_ragged = isinstance(lanes.count, int) and lanes.count.bit_count() > 1
        return is_ragged and lanes.count != lanes.width and self.kernel.cpu.has_masks

    def _ramp(self, position: Extent, lanes: Lanes, width: int) -> Scalar:
        return tirx.Ramp(self.kernel.index(position - lanes.index), int64(1), width)

    def _any(self, lanes: Lanes) -> Value:
        mask = self.kernel.mask(lanes)
        assert mask is not None
        return mask.any()

    def _active(self, lanes: Lanes) -> list[tuple[int, Condition]]:
        """Return each lane that may be active, with the condition that it is."""
        count = lanes.count if isinstance(lanes.count, int) else lanes.width
        if lanes.condition is None:
            return [(lane, self.kernel.less(lane, lanes.count)) for lane in range(count)]
        mask = self.kernel.mask(lanes)
        assert mask is not None
        return [(lane, mask.lane(lane)) for lane in range(count)]

    def _element(self, position: Extent, active: Condition) -> Value:
        k, dtype = self.kernel, _stored(self.dtype)
        if active is False:
            return k.constant(0, dtype)
        expr = tirx.BufferLoad(self.buffer, [k.index(position)])
        if isinstance(active, Value):
            expr = tirx.if_then_else(active.expr, expr, k.constant(0, dtype).expr)
        return k.hold(expr, dtype, 1)


def _stored(dtype: str) -> str:
    return "uint8" if dtype == "bool" else dtype
