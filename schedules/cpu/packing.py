"""Packs a GEMM's right operand into panels `[K, columns of a tile]`, which are read in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...ir.symbolic import Extent, minimum
from ..emit.kernel import Lanes
from ..emit.memory import Memory
from ..emit.values import Value
from .arithmetic import Arithmetic
from .transposes import transposed


def to_panels(matrices: NDArray[Any], columns: int) -> NDArray[Any]:
    """Split `[..., K, n]` into `[..., panels, K, columns]`, padded with zeros."""
    *batch, k_size, n = matrices.shape
    whole = n // columns
    panels = np.zeros((*batch, -(-n // columns), k_size, columns), matrices.dtype)
    split = matrices[..., : whole * columns].reshape(*batch, k_size, whole, columns)
    panels[..., :whole, :, :] = split.swapaxes(-2, -3)
    panels[..., whole:, :, : n % columns] = matrices[..., None, :, whole * columns :]
    return panels


@dataclass(frozen=True)
class MatrixPanels:
    arithmetic: Arithmetic
    columns: int
    dtype: str

    def __call__(self, weight: NDArray[Any]) -> NDArray[Any]:
        rows = self.arithmetic.rows(weight.reshape(-1, 1, *weight.shape[-2:]))
        return to_panels(self.arithmetic.narrowed(rows, self.dtype), self.columns)


@dataclass(frozen=True)
class FilterPanels:
    """For each group of `weight [O, kh, kw, C]`, a matrix whose K runs over `order`."""

    arithmetic: Arithmetic
    columns: int
    groups: int
    order: tuple[int, ...]
    k_ranges: int
    dtype: str  # the arithmetic's, or a narrower one that holds the weights exactly

    def __call__(self, weight: NDArray[Any]) -> NDArray[Any]:
        shape = (self.groups, len(weight) // self.groups, self.k_ranges, -1)
        filters = weight.transpose(0, *self.order).reshape(shape)
        rows = self.arithmetic.rows(np.moveaxis(filters, 1, -1))
        return to_panels(self.arithmetic.narrowed(rows, self.dtype), self.columns)


def pack_panel(
    panels: Memory,
    panel: Sequence[Extent],
    first: Extent,
    total: Extent,
    read: Callable[[Extent, Extent, Lanes], Value],
    steps: Extent | None = None,
) -> None:
    """At run time, fill a panel from `read(step, column, lanes)`, starting at column `first`.

    Columns past `total` repeat the last one; their results are never used. `steps` says how many
    rows to fill, if not all.
    """
    k = panels.kernel
    k_size, columns = panels.shape[-2] if steps is None else steps, panels.shape[-1]
    width = k.width(panels.dtype)

    def each_vector(emit: Callable[[Extent, Extent], None]) -> None:
        with k.loop(columns // width) as vector:
            start = first + vector * width
            if total % columns != 0:
                start = k.let(minimum(start, total - 1), total - 1)
            emit(start, vector * width)

    def copy(step: Extent, start: Extent, offset: Extent) -> None:
        def vector(lanes: Lanes) -> None:
            load = partial(read, step, start + lanes.index, lanes)
            k.prefetch_down(load, lanes, step)
            full = k.lanes(width)
            panels.write((*panel, step, offset + full.index), load().broadcast(width), full)

        k.branch(
            total % columns != 0 and k.less(total - start, width),
            lambda: vector(k.lanes(width, k.let(total - start, width - 1))),
            lambda: vector(k.lanes(width)),
        )

    def by_rows() -> None:
        with k.loop(k_size) as step:
            each_vector(partial(copy, step))

    def transpose(start: Extent, offset: Extent) -> None:
        sources = [k.let(minimum(start + i, total - 1), total - 1) for i in range(width)]

        def block(step: Extent, lanes: Lanes) -> None:
            vectors = transposed([read(step, c, lanes).broadcast(width) for c in sources])
            full = k.lanes(width)
            for i, vector in enumerate(vectors):
                with k.when(k.less(i, lanes.count)):
                    at = (*panel, step - lanes.index + i, offset + full.index)
                    panels.write(at, vector, full)

        k.vectors(k_size, width, block)

    plain = k.estimate_cycles(by_rows)
    is_plain = plain <= k.estimate_cycles(partial(each_vector, transpose), plain)
    by_rows() if is_plain else each_vector(transpose)


def add_column_sums(panels: Memory, panel: Sequence[Extent], steps: Extent) -> None:
    """End a panel of bytes whose first `steps` rows are filled as `Arithmetic.rows` does."""
    k, (*_, length, columns) = panels.kernel, panels.shape

    def vector(column: Extent, lanes: Lanes) -> None:
        total = k.variable("int32", lanes.width, 0)
        with k.loop(steps) as step:
            word = panels.read((*panel, step, column), lanes)
            total.set(sum(((word << shift) >> 24 for shift in (0, 8, 16, 24)), total.value))
        with k.loop(length - 1, steps) as step:
            panels.write((*panel, step, column), k.constant(0, "int32"), lanes)
        panels.write((*panel, length - 1, column), total.value, lanes)

    k.vectors(columns, k.width("int32"), vector)
