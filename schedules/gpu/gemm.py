"""The tiled GEMM that matmul and convolution share.

A block stages a piece of each operand in shared memory, and fetches the next into registers while
it multiplies. The accumulators leave through shared memory too, where the K slices are added up,
so that the epilogue is emitted once and stores whole rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...ir.symbolic import (
    Extent,
    Shape,
    ceil_div,
    estimate,
    maximum,
    minimum,
    product,
    round_up,
    substitute,
    symbols,
)
from ...ir.te import TensorRef
from ..emit.builder import Argument
from ..emit.sums import GEMM_BLOCKS, BlockedSum
from ..emit.values import Value, Variable, item_bytes
from .accumulators import TensorAccumulators, ThreadAccumulators
from .builder import GpuKernelBuilder
from .evaluator import ThreadEvaluator
from .kernel import ThreadKernel
from .memory import QUAD, DeviceMemory
from .tiles import Gemm, Tile, band, tiles

# Sets registers to the elements from an index on. It leaves alone those that are padding.
Fetch: TypeAlias = Callable[[Extent, Sequence[Variable]], None]

_SPLIT_K_THREADS = 128
# As many tiles as a minute of tuning can try.
_SUGGESTED = 40
# No one tile serves 16 rows and 16,000. Each range is a typical count and the largest; within one,
# the best tiles differ by less than another kernel would cost in compile time.
_ROW_RANGES = (16, 48), (128, 384), (1024, 3072), (16384, None)


class Operands(Protocol):
    """A problem, seen as `[batches, rows, K]` times `[batches, K, columns]`."""

    @property
    def gemm(self) -> Gemm: ...

    @property
    def right(self) -> TensorRef: ...

    @property
    def filter_groups(self) -> int | None:
        """If given, `right` is `[batches * columns, ...]`; if not, `[..., K, columns]`."""

    @property
    def left_run(self) -> int:
        """How many elements along K `left_row` can fetch together: 1 or a quad."""

    def left_row(self, evaluator: ThreadEvaluator, batch: Extent, row: Extent) -> Fetch: ...

    def right_matrix(self, batch: Extent) -> Extent: ...

    def right_indices(self, batch: Extent, k_index: Extent, column: Extent) -> Shape: ...

    def result_indices(self, batch: Extent, row: Extent, column: Extent) -> Shape: ...


@dataclass(frozen=True)
class Padded:
    """Lays a constant right operand out as matrices, padded with zeros to whole tiles."""

    filter_groups: int | None
    k_size: int
    columns: int
    on_tensor_cores: bool  # if so they are transposed, with two float16 in each word

    def __call__(self, weight: NDArray[Any], /) -> NDArray[Any]:
        if self.filter_groups:
            matrices = weight.reshape(self.filter_groups, len(weight) // self.filter_groups, -1).mT
        else:
            matrices = weight.reshape(-1, *weight.shape[-2:])
        _, k_size, columns = matrices.shape
        padded = np.pad(matrices, ((0, 0), (0, self.k_size - k_size), (0, self.columns - columns)))
        if not self.on_tensor_cores:
            return padded
        with np.errstate(over="ignore"):
            return padded.mT.astype(np.float16, order="C").view(np.float32)


def multiply(builder: GpuKernelBuilder, name: str, operands: Operands) -> None:
    gemm, computation = operands.gemm, builder.computation
    is_constant = operands.right in computation.constants
    may_round = computation.options.precision == "float16" and gemm.dtype == "float32"
    on_tensor_cores = builder.gpu.has_tensor_cores and may_round and is_constant
    uses = _tiles_by_rows(builder, gemm, on_tensor_cores)
    packed = _pack(builder, operands, list(uses)) if is_constant else None
    for tile, is_used in uses.items():
        batches, partials = gemm.batches * is_used, None
        if tile.split_k > 1:
            shape = tile.split_k, batches, gemm.rows, round_up(gemm.columns, QUAD)
            partials = builder.temporary(gemm.dtype, shape)
        tiled = ceil_div(gemm.rows, tile.rows), tile.split_k, ceil_div(gemm.columns, tile.columns)
        blocks, flops = batches * product(tiled), gemm.flops * is_used
        with builder.launch(f"{name} {tile}", blocks, tile.threads, flops) as evaluator:
            k = evaluator.kernel
            grid = (gemm.batches, *tiled)
            at = k.unravel(k.let(k.block, product(grid) - 1), grid)
            block = _Block(builder, evaluator, operands, tile, at)
            block.accumulate(ceil_div(gemm.k_size, tile.k_size * tile.split_k), packed)
            block.hand_over(partials)
        if partials:
            _reduce_split_k(builder, operands, partials)


def _tiles_by_rows(
    builder: GpuKernelBuilder, gemm: Gemm, on_tensor_cores: bool
) -> dict[Tile, Extent]:
    """Choose tiles, each with an extent that is 1 for the shapes that it serves and otherwise 0."""
    fewest = estimate(substitute(gemm.rows, dict.fromkeys(symbols(gemm.rows), 1)))
    uses: dict[Tile, Extent] = {}
    is_left: Extent = 1
    for rows, limit in _ROW_RANGES:
        is_beyond = 0 if limit is None else minimum(maximum(gemm.rows - limit, 0), 1)
        if is_left != 0 and (limit is None or fewest <= limit):
            typical = replace(gemm, rows=fewest if fewest == gemm.rows else max(rows, fewest))
            knob = f"tile near {rows} rows"
            options = tiles(typical, builder.gpu, on_tensor_cores)
            tile = builder.choices.pick(knob, options[:_SUGGESTED], also=options)
            builder.choices.conditions[knob] = is_left - is_beyond
            uses[tile], is_left = uses.get(tile, 0) + is_left - is_beyond, is_beyond
    return uses


def _pack(builder: GpuKernelBuilder, operands: Operands, used: Sequence[Tile]) -> Argument:
    gemm, right, on_tensor_cores = operands.gemm, operands.right, used[0].on_tensor_cores
    k_size = estimate(round_up(gemm.k_size, max(tile.k_size * tile.split_k for tile in used)))
    columns = estimate(round_up(gemm.columns, max(tile.columns for tile in used)))
    count = operands.filter_groups or product(right.shape[:-2])
    shape = (count, columns, k_size // 2) if on_tensor_cores else (count, k_size, columns)
    packing = Padded(operands.filter_groups, k_size, columns, on_tensor_cores)
    return builder.packed(right, packing, right.dtype, shape)


class _Block:
    def __init__(
        self,
        builder: GpuKernelBuilder,
        evaluator: ThreadEvaluator,
        operands: Operands,
        tile: Tile,
        at: Sequence[Extent],
    ) -> None:
        self._builder, self._evaluator = builder, evaluator
        self._operands, self._tile = operands, tile
        self._k, self._gemm = k, gemm = evaluator.kernel, operands.gemm
        self._batch, row_tile, self._part, column_tile = at
        self._top, self._left = row_tile * tile.rows, column_tile * tile.columns
        self._staged_stride = tile.columns + QUAD
        capacity = builder.gpu.shared_bytes // item_bytes(gemm.dtype)
        self._staged_rows = tile.rows
        # Shared memory limits how many blocks run at once, so large tiles leave in several passes.
        limit = max(tile.operand_words, capacity // 2)
        while self._staged_rows > band(tile) and self._staged_words > limit:
            self._staged_rows //= 2
        words = max(tile.operand_words, self._staged_words)
        self._shared = DeviceMemory.shared(k, gemm.dtype, (words,))
        self._acc = (TensorAccumulators if tile.on_tensor_cores else ThreadAccumulators)(
            k, tile, self._shared
        )

    @property
    def _staged_words(self) -> int:
        return self._tile.slices * self._staged_rows * self._staged_stride

    def accumulate(self, steps: Extent, packed: Argument | None) -> None:
        k, tile, gemm, acc = self._k, self._tile, self._gemm, self._acc
        quads = tile.k_size // QUAD
        right_quads = quads * tile.columns // tile.right_elements_per_word
        lefts, rights = self._shares(tile.rows * quads), self._shares(right_quads)
        # Rows past the end repeat the last, and their results are dropped.
        rows = [minimum(self._top + index // quads, gemm.rows - 1) for index, _ in lefts]
        fetches = [
            self._operands.left_row(self._evaluator, self._batch, k.let(row, gemm.rows - 1))
            for row in rows
        ]

        def fetch(step: Extent) -> None:
            piece = self._part * steps + step
            for (index, registers), left in zip(lefts, fetches, strict=True):
                first = piece * tile.k_size + index % quads * QUAD
                with k.when(k.less(index, tile.rows * quads)):
                    _fetch_within(k, left, first, gemm.k_size, self._operands.left_run, registers)
            for index, registers in rights:
                with k.below(index, right_quads) as quad:
                    self._fetch_right(piece, quad, registers, packed)

        every = [total for *_, run in acc.runs() for total in run]
        terms = tile.k_size // tile.slices
        blocks = BlockedSum(k, every, steps * terms, GEMM_BLOCKS)
        fetch(0)
        with k.rolled_loop(steps) as step:
            for index, registers in lefts:
                with k.below(index, tile.rows * quads) as quad:
                    acc.put_left(quad // quads, quad % quads, [r.value for r in registers])
            for index, registers in rights:
                with k.below(index, right_quads) as quad:
                    acc.put_right(quad, [r.value for r in registers])
            k.barrier()
            if steps != 1:
                with k.below(step + 1, steps) as following:
                    fetch(following)
            acc.add()
            blocks.count(terms)
            k.barrier()
        blocks.finish()

    def _shares(self, quads: int) -> list[tuple[Extent, list[Variable]]]:
        """Return the quads of an operand's piece that this thread fetches, each with registers."""
        k, dtype = self._k, self._gemm.dtype
        firsts = range(0, quads, k.threads)
        return [(first + k.thread, [k.variable(dtype) for _ in range(QUAD)]) for first in firsts]

    def _fetch_right(
        self, piece: Extent, quad: Extent, registers: Sequence[Variable], packed: Argument | None
    ) -> None:
        k, tile, gemm, operands = self._k, self._tile, self._gemm, self._operands
        across = tile.k_size // (2 * QUAD) if tile.on_tensor_cores else tile.columns // QUAD
        if packed:
            top, left = piece * tile.k_size, self._left
            if tile.on_tensor_cores:
                top, left = left, top // 2
            memory, matrix = self._builder.memory(packed), operands.right_matrix(self._batch)
            start = memory.position((matrix, top + quad // across, left + quad % across * QUAD))
            for register, value in zip(registers, memory.load_quad(start), strict=True):
                register.set(value.cast(gemm.dtype))
            return
        for register in registers:
            register.set(0)
        with k.below(piece * tile.k_size + quad // across, gemm.k_size) as k_index:

            def read(column: Extent, into: Sequence[Variable]) -> None:
                for offset, register in enumerate(into):
                    at = operands.right_indices(self._batch, k_index, column + offset)
                    register.set(self._evaluator.read(operands.right, at).cast(gemm.dtype))

            first = self._left + quad % across * QUAD
            _fetch_within(k, read, first, gemm.columns, QUAD, registers)

    def hand_over(self, partials: Argument | None) -> None:
        k, tile, gemm, shared = self._k, self._tile, self._gemm, self._shared
        height, stride, across = self._staged_rows, self._staged_stride, tile.columns // QUAD
        bands = height // band(tile)
        with k.rolled_loop(tile.rows // height) as iteration:
            for number in range(tile.rows // height):
                with k.when(k.less(iteration, number + 1)), k.when(k.less(number - 1, iteration)):
                    for r, row, column, run in self._acc.runs():
                        if r // bands == number:
                            staged_row = self._acc.slice * height + row - number * height
                            places = [staged_row * stride + column + i for i in range(len(run))]
                            shared.store_all(places, [x.value for x in run])
            k.barrier()
            with (
                k.shared_out(height * across, k.thread, k.threads) as index,
                k.below(self._top + iteration * height + index // across, gemm.rows) as row,
                k.below(self._left // QUAD + index % across, ceil_div(gemm.columns, QUAD)) as quad,
            ):
                start = index // across * stride + index % across * QUAD
                starts = [start + s * height * stride for s in range(tile.slices)]
                totals = _summed([shared.load_quad(start) for start in starts])
                if partials:
                    memory = self._builder.memory(partials)
                    position = memory.position((self._part, self._batch, row, quad * QUAD))
                    memory.store_quad(position, totals)
                else:
                    at = (self._batch, row, quad)
                    _finish(self._builder, self._evaluator, self._operands, at, totals)
            if height < tile.rows:
                k.barrier()


def _reduce_split_k(builder: GpuKernelBuilder, operands: Operands, partials: Argument) -> None:
    """Add up the split-K partials in a fixed order. With atomic additions, results would vary."""
    split_k, *rows, columns = partials.shape
    grid = (*rows, columns // QUAD)
    threads = min(_SPLIT_K_THREADS, builder.gpu.block_threads)
    blocks = ceil_div(product(grid), threads)
    with builder.launch(f"sum of {split_k} parts", blocks, threads) as evaluator:
        k, memory = evaluator.kernel, builder.memory(partials)
        with k.below(k.block * k.threads + k.thread, product(grid)) as index:
            batch, row, quad = k.unravel(index, grid)
            starts = [
                memory.position((part, batch, row, quad * QUAD))
                for part in range(estimate(split_k))
            ]
            totals = _summed([memory.load_quad(start) for start in starts])
            _finish(builder, evaluator, operands, (batch, row, quad), totals)


def _summed(quads: Sequence[Sequence[Value]]) -> list[Value]:
    return [reduce(lambda a, b: a + b, lane) for lane in zip(*quads, strict=True)]


def _finish(
    builder: GpuKernelBuilder,
    evaluator: ThreadEvaluator,
    operands: Operands,
    at: Shape,
    totals: Sequence[Value],
) -> None:
    batch, row, quad = at
    columns = operands.gemm.columns
    run = QUAD if columns % QUAD == 0 else 1
    for offset in range(0, QUAD, run):
        with _run_within(evaluator.kernel, quad * QUAD + offset, columns, run) as first:
            places = [operands.result_indices(batch, row, first + i) for i in range(run)]
            builder.finish(evaluator, places, totals[offset : offset + run])


def _fetch_within(
    k: ThreadKernel,
    fetch: Fetch,
    first: Extent,
    count: Extent,
    run: int,
    registers: Sequence[Variable],
) -> None:
    """Fetch a quad, with zeros from `count` on."""
    run = run if count % run == 0 else 1
    for register in registers:
        register.set(0)
    for offset in range(0, QUAD, run):
        with _run_within(k, first + offset, count, run) as start:
            fetch(start, registers[offset : offset + run])


@contextmanager
def _run_within(k: ThreadKernel, first: Extent, count: Extent, run: int) -> Iterator[Extent]:
    """As `below`, but the index is still known to be a multiple of `run`."""
    with k.below(first // run, count // run) as index:
        yield index * run
