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
) -> None:
    """At run time, fill a panel from `read(step, column, lanes)`, starting at column `first`.

    Columns past `total` repeat the last one; their results are never used.
    """
    k = panels.kernel
    *_, k_size, columns = panels.shape
    width = k.width(panels.dtype)

    def copy(start: Extent, offset: Extent) -> None:
        def rows(lanes: Lanes) -> None:
            with k.loop(k_size) as step:
                value = read(step, start + lanes.index, lanes).broadcast(width)
                full = k.lanes(width)
                panels.write((*panel, step, offset + full.index), value, full)

        if total % columns == 0:
            rows(k.lanes(width))
            return
        k.branch(
            k.less(total - start, width),
            lambda: rows(k.lanes(width, k.let(total - start, width - 1))),
            lambda: rows(k.lanes(width)),
        )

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

    with k.loop(columns // width) as vector:
        offset = vector * width
        start = first + offset
        if total % columns != 0:
            start = k.let(minimum(start, total - 1), total - 1)
        ways = partial(copy, start, offset), partial(transpose, start, offset)
        cheaper = min(ways, key=k.estimate_cycles)
        cheaper()
