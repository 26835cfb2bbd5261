"""Loops over all the indices of a shape, with the innermost as vector lanes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

from ...ir.symbolic import (
    Extent,
    Shape,
    at_most,
    ceil_div,
    estimate,
    maximum,
    minimum,
    product,
    unravel,
)
from .kernel import SCALAR, Kernel, Lanes

Body: TypeAlias = Callable[[Shape, Lanes], None]

# Four accumulator registers hide the latency of an addition.
_REDUCTION_REGISTERS = 4
# Past this many vectors, the loop around a row and its ragged end no longer matter.
_LONG_ROW = 8
# Rows of these lengths fill no more than seven registers before they line up with one.
_INTERLEAVED_ROWS = (3, 5, 6, 7)
# A task of this many vectors makes finding its place cheap, and is still only microseconds long.
VECTORS_PER_TASK = 256


@dataclass(frozen=True)
class Nest:
    """The last `merged` axes of `shape` are walked as one, `width` elements at a time."""

    kernel: Kernel
    shape: Shape
    merged: int
    width: int
    tail: int = 0  # the width in which to walk what a dynamic row leaves over
    fastest: int | None = None  # an outer axis that changes from each task to the next

    @property
    def outer(self) -> Shape:
        return self.shape[: len(self.shape) - self.merged]

    @property
    def inner(self) -> Shape:
        return self.shape[len(self.shape) - self.merged :]

    @property
    def steps(self) -> Extent:
        return product(self.outer) * ceil_div(product(self.inner), self.width)

    def serial(self, body: Body) -> None:
        with ExitStack() as loops:
            row = tuple(loops.enter_context(self.kernel.loop(extent)) for extent in self.outer)
            self._walk(row, 0, product(self.inner), body)

    def parallel(self, body: Body, vectors: int) -> None:
        """Make each task about that many vectors: a piece of one row, or several short rows."""
        k, length = self.kernel, product(self.inner)
        piece = self.width * vectors
        pieces = ceil_div(length, piece)
        axis = max((i for i, extent in enumerate(self.outer) if extent != 1), default=None)
        if axis is not None and vectors > 1 and not at_most(piece // 4, length):
            self._rows_in_tasks(body, axis, piece)
            return
        with k.tasks(product(self.outer) * pieces) as task:
            *row, part = self._place(task, (*self.outer, pieces), len(self.outer))
            if not isinstance(length, int):
                self._walk(tuple(row), part * piece, minimum(length - part * piece, piece), body)
            elif length % piece == 0 or length < piece:
                self._walk(tuple(row), part * piece, min(length, piece), body)
            else:
                full = length // piece
                k.branch(
                    k.less(part, full),
                    lambda: self._walk(tuple(row), k.let(part, full - 1) * piece, piece, body),
                    lambda: self._walk(tuple(row), full * piece, length % piece, body),
                )

    def _rows_in_tasks(self, body: Body, axis: int, piece: int) -> None:
        k, length, total = self.kernel, product(self.inner), self.outer[axis]
        most = maximum(piece // maximum(length, self.width), 1)
        pieces = 1 if isinstance(length, int) else ceil_div(length, piece)
        grid = (*self.outer[:axis], ceil_div(total, most), pieces)
        with k.tasks(product(grid)) as task:
            *row, block, part = self._place(task, grid, axis)
            first = k.let(block * most)
            span = length if pieces == 1 else k.let(minimum(length - part * piece, piece))
            with k.loop(k.let(minimum(first + most, total)), first, last=total - 1) as i:
                ones = (0,) * (len(self.outer) - axis - 1)
                self._walk((*row, i, *ones), part * piece, span, body)

    def _place(self, task: Extent, grid: Shape, axes: int) -> list[Extent]:
        """Return a task's indices in a grid, which starts with so many axes of the shape."""
        if (axis := self.fastest) is None or axis >= axes:
            return self.kernel.unravel(task, grid)
        *others, index = self.kernel.unravel(task, (*grid[:axis], *grid[axis + 1 :], grid[axis]))
        return [*others[:axis], index, *others[axis:]]

    def _walk(self, row: Shape, start: Extent, length: Extent, body: Body) -> None:
        if not self.merged:
            body(row, SCALAR)
            return
        if not isinstance(length, int) and start != 0:
            length = self.kernel.let(length)

        def vector(i: Extent, lanes: Lanes) -> None:
            body(row + unravel(start + i, self.inner), lanes)

        self.kernel.vectors(length, self.width, vector, self.tail)


def cheapest_nest(
    kernel: Kernel,
    shape: Shape,
    dtype: str | None,
    reduces: bool,
    emit: Callable[[Nest], object],
    registers: int = 1,
) -> Nest:
    """Try each way to vectorise over `dtype`, or none if that is None, and return the cheapest.

    Merging axes lengthens rows but may make gathers of loads, which a dry run shows. A vector is
    `registers` long, unless the work is a reduction. One that is gathered is a single register:
    the gather hides any latency, and the time to compile it grows faster than its lanes.
    """
    nests = list(_nests(kernel, shape, dtype, reduces, registers))
    if dtype is None or len(nests) == 1:
        return nests[0]
    best, least = nests[0], math.inf
    register = kernel.width(dtype)
    for nest in nests:
        # Gathers take seconds to emit, so a dry run ends as soon as it has lost.
        scalarized_lanes = register if nest.width > 1 else math.inf
        cost = kernel.estimate_cycles(partial(emit, nest), least, scalarized_lanes)
        if cost == math.inf and nest.width > register and nest.width.bit_count() == 1:
            nest = replace(nest, width=register)
            cost = kernel.estimate_cycles(partial(emit, nest), least)
        if cost < least:
            best, least = nest, cost
    return best


def _nests(
    kernel: Kernel, shape: Shape, dtype: str | None, reduces: bool, registers: int
) -> Iterator[Nest]:
    if dtype is None or reduces or all(extent == 1 for extent in shape):
        yield Nest(kernel, shape, 0, 1)
    if dtype is None:
        return
    register = kernel.width(dtype)
    width = register * (_REDUCTION_REGISTERS if reduces else registers)
    for merged in range(1, len(shape) + 1):
        if shape[-merged] == 1:
            continue
        length = product(shape[-merged:])
        fitting = 1 << (length - 1).bit_length() if isinstance(length, int) else width
        yield Nest(kernel, shape, merged, min(width, fitting), 0 if reduces else register)
        # With whole rows in a vector, each lane keeps its place in its row, as for RGB pixels.
        rows = (product(shape[-axes:]) for axes in range(1, merged))
        row = next((n for n in rows if n in _INTERLEAVED_ROWS), None)
        if row and not reduces and estimate(length) >= _LONG_ROW * register:
            yield Nest(kernel, shape, merged, math.lcm(estimate(row), register))
        if isinstance(length, int) and length >= _LONG_ROW * register:
            return
