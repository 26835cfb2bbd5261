"""Attention over tiled caches, with an online softmax over chunks of keys.

A task's rows are queries of all the heads that share a key head, so they read it once. A prompt's
task takes a block of rows through all its chunks. A lone query has a task for each chunk, and a
second kernel merges those in order, so the result does not depend on the number of threads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ...ir.problems import DecoderAttention
from ...ir.symbolic import (
    Extent,
    Shape,
    broadcast_indices,
    ceil_div,
    estimate,
    maximum,
    minimum,
    product,
)
from ...ir.te import TensorRef
from ...targets.cpu import Cpu
from ..emit.builder import Argument, KernelBuilder
from ..emit.evaluator import Evaluator
from ..emit.functions import exp_of_non_positive, softmax_numerator
from ..emit.kernel import CACHE_LINE, SCALAR, Kernel, Lanes
from ..emit.memory import Memory
from ..emit.values import Value, Variable, item_bytes
from .arithmetic import FLOAT32
from .cache_append import clamped, for_features
from .microkernel import Tile, register_tiles

# Keys in a chunk. A row's work between two chunks is then a tenth of that on one.
_PROMPT_CHUNK = 256
# A step's chunks are tasks, and must be many enough to share out evenly.
_STEP_CHUNK = 128
# Register tiles in a prompt's block, which share each tile of keys while it is in L1.
_BLOCK_TILES = 4
# A running maximum starts here, not at minus infinity, from which a difference would be NaN.
_LOWEST = float(np.finfo(np.float32).min)


def schedule(problem: DecoderAttention, builder: KernelBuilder) -> None:
    queries = problem.result.shape[-2]
    is_many = minimum(maximum(queries - 1, 0), 1)
    if is_many != 1:
        heads, keys = problem.keys.shape[1], problem.scores.shape[-1]
        # For each row and chunk: the weighted values, then the largest score and the weights' sum.
        shape = (heads * (1 - is_many), problem.group, ceil_div(keys, _STEP_CHUNK))
        parts = builder.temporary("float32", (*shape, problem.values.shape[-1] + 2))
        _emit_step(problem, builder, parts)
        _emit_merge(problem, builder, parts)
    if is_many != 0:
        _emit_prompt(problem, builder, is_many)


def _flops(problem: DecoderAttention, rows: Extent) -> Extent:
    """With no key masked."""
    return (
        2 * rows * problem.scores.shape[-1] * (problem.query.shape[-1] + problem.result.shape[-1])
    )


def _emit_prompt(problem: DecoderAttention, builder: KernelBuilder, is_taken: Extent) -> None:
    heads, positions = problem.keys.shape[1], estimate(problem.keys.shape[-1])
    rows = problem.group * problem.result.shape[-2]
    tiles = register_tiles(builder.cpu, FLOAT32, _PROMPT_CHUNK, positions)
    tile = next(x for x in tiles if positions % x.columns == 0)
    size = tile.rows * _BLOCK_TILES
    grid = (heads, ceil_div(rows, size))
    flops = _flops(problem, heads * rows) * is_taken
    with builder.kernel(f"decoder attention {tile}", flops, flops // (4 * tile.width)) as evaluator:
        k = evaluator.kernel
        with k.tasks(product(grid) * is_taken) as task:
            head, turn = k.unravel(task, grid)
            # Late blocks see more keys than early ones, so they alternate.
            first = k.let(size * (turn // 2 + turn % 2 * (grid[1] - turn)))
            count = k.let(minimum(rows - first, size), size)
            block = _Block(problem, evaluator, tile, size, (head, first, count), _PROMPT_CHUNK)
            low, high = block.start()
            base = k.let(low // positions * positions)
            with k.loop(k.let(ceil_div(maximum(high - base, 0), _PROMPT_CHUNK))) as chunk:
                block.attend(k.let(base + chunk * _PROMPT_CHUNK), low, high)
            with k.loop(count, last=size - 1) as r:
                peak, total = block.peaks.read((r,)), block.totals.read((r,))
                at = _row_indices(problem, k, head, first + r)
                _finish(problem, builder, evaluator, at, peak, total, partial(block.weighted, r))


def _step_tile(cpu: Cpu, group: int) -> Tile:
    """Return the widest tile that holds a group, or an even share of a large one."""
    tallest = (cpu.vector_registers - 4) // 2
    rows = -(-group // -(-group // tallest))
    is_wide = 4 * rows + min(rows, 4) + 1 <= cpu.vector_registers
    return Tile(rows, 4 if is_wide else 2, cpu.vector_bytes // 4)


def _emit_step(problem: DecoderAttention, builder: KernelBuilder, parts: Argument) -> None:
    heads, group, chunks, _ = parts.shape
    features, tile = problem.values.shape[-1], _step_tile(builder.cpu, problem.group)
    size = -(-problem.group // tile.rows) * tile.rows
    flops = _flops(problem, heads * group)
    with builder.kernel(f"decoder step {tile}", flops, flops // (2 * tile.width)) as evaluator:
        k, memory = evaluator.kernel, builder.memory(parts)
        with k.tasks(heads * chunks) as task:
            head, chunk = k.unravel(task, (problem.keys.shape[1], chunks))
            block = _Block(
                problem, evaluator, tile, size, (head, 0, group), _STEP_CHUNK, prefetches=True
            )
            block.attend(k.let(chunk * _STEP_CHUNK), *block.start())
            with k.loop(group) as r:

                def store(column: Extent, lanes: Lanes) -> None:
                    memory.write((head, r, chunk, column), block.weighted(r, column, lanes), lanes)

                k.vectors(features, tile.width, store)
                memory.write((head, r, chunk, features), block.peaks.read((r,)))
                memory.write((head, r, chunk, features + 1), block.totals.read((r,)))


def _emit_merge(problem: DecoderAttention, builder: KernelBuilder, parts: Argument) -> None:
    heads, group, chunks, _ = parts.shape
    features = problem.values.shape[-1]
    with builder.kernel("decoder merge", cycles=product(parts.shape) // 4) as evaluator:
        k, memory = evaluator.kernel, builder.memory(parts)
        factors = Memory.scratch(k, "float32", (chunks,))
        with k.tasks(heads * group) as task:
            head, r = k.unravel(task, (problem.keys.shape[1], group))
            peak, total = k.variable("float32", 1, _LOWEST), k.variable("float32", 1, 0)
            with k.loop(chunks) as chunk:
                peak.set(_larger(memory.read((head, r, chunk, features)), peak.value))
            with k.loop(chunks) as chunk:
                factor = exp_of_non_positive(memory.read((head, r, chunk, features)) - peak.value)
                factors.write((chunk,), factor)
                total.set(factor.fma(memory.read((head, r, chunk, features + 1)), total.value))

            def weighted(column: Extent, lanes: Lanes) -> Value:
                merged = k.variable("float32", lanes.width, 0)
                with k.loop(chunks) as chunk:
                    part = memory.read((head, r, chunk, column), lanes)
                    merged.set(factors.read((chunk,)).fma(part, merged.value))
                return merged.value

            at = _row_indices(problem, k, head, r)
            _finish(problem, builder, evaluator, at, peak.value, total.value, weighted)


def _finish(
    problem: DecoderAttention,
    builder: KernelBuilder,
    evaluator: Evaluator,
    at: Shape,
    peak: Value,
    total: Value,
    weighted: Callable[[Extent, Lanes], Value],
) -> None:
    """Divide a row by the sum of its weights, and take it through the epilogue."""
    k, finish = evaluator.kernel, builder.epilogue(evaluator)
    share = 1.0 / total
    if problem.sinks:
        sink = _read(evaluator, problem.sinks, (*at, 0))
        highest = _larger(sink, peak)
        factor = exp_of_non_positive(peak - highest)
        share = factor / total.fma(factor, _numerator(problem, k)(sink - highest))

    def body(column: Extent, lanes: Lanes) -> None:
        value = weighted(column, lanes) * share
        if problem.zero_nans:
            value = (total > 0).select(value, 0)
        finish((*at, column), value, lanes)

    k.vectors(problem.result.shape[-1], k.width("float32"), body)


def _row_indices(problem: DecoderAttention, k: Kernel, head: Extent, row: Extent) -> Shape:
    """A key head's rows go through its query heads, and then through the queries."""
    *batch, queries, _ = problem.result.shape
    query_head = k.let(head * problem.group + row % problem.group)
    return (*k.unravel(query_head, batch), k.let(row // problem.group, queries - 1))


def _read(evaluator: Evaluator, tensor: TensorRef, at: Shape, lanes: Lanes = SCALAR) -> Value:
    return evaluator.read(tensor, broadcast_indices(tensor.shape, at), lanes)


def _larger(a: Value, b: Value) -> Value:
    return (a > b).select(a, b)  # may drop a NaN, which reaches the sum all the same


def _numerator(problem: DecoderAttention, k: Kernel) -> Callable[[Value], Value]:
    return softmax_numerator(k.index_value(problem.scores.shape[-1]))


class _Block:
    """Up to `size` rows of one key head, with the state of their softmax in scratch."""

    def __init__(
        self,
        problem: DecoderAttention,
        evaluator: Evaluator,
        tile: Tile,
        size: int,
        rows: tuple[Extent, Extent, Extent],
        chunk: int,
        prefetches: bool = False,
    ) -> None:
        """`rows` are the key head, its first row and how many."""
        self._problem, self._evaluator, self._tile, self._size = problem, evaluator, tile, size
        self._kernel = k = evaluator.kernel
        self._head, self._first, self._count = rows
        self._chunk, self._prefetches = chunk, prefetches
        self._positions = estimate(problem.keys.shape[-1])  # of a tile of the caches
        self._numerator = _numerator(problem, k)
        scratch = partial(Memory.scratch, k, "float32")
        self._queries = scratch((size, problem.query.shape[-1]))
        self._scores = scratch((size, chunk + self._positions))
        self._results = scratch((size, problem.values.shape[-1]))
        self._bounds = Memory.scratch(k, "int64", (size, 2))
        self.peaks, self.totals = scratch((size,)), scratch((size,))

    def weighted(self, r: Extent, column: Extent, lanes: Lanes) -> Value:
        return self._results.read((r, column), lanes)

    def start(self) -> tuple[Extent, Extent]:
        """Copy the queries, and return the range of the keys that any of them sees."""
        k, problem = self._kernel, self._problem
        keys, depth = problem.scores.shape[-1], problem.query.shape[-1]
        low, high = k.variable("int64", 1, k.index_value(keys)), k.variable("int64", 1, 0)
        with k.loop(self._count, last=self._size - 1) as r:
            at = _row_indices(problem, k, self._head, self._first + r)

            def copy(feature: Extent, lanes: Lanes) -> None:
                query = _read(self._evaluator, problem.query, (*at, feature), lanes)
                self._queries.write((r, feature), query, lanes)

            for_features(k, depth, copy)
            first, end = (
                k.index_value(clamped(k, _read(self._evaluator, x, (*at, 0)), keys))
                for x in (problem.first, problem.end)
            )
            self._bounds.write((r, 0), first)
            self._bounds.write((r, 1), end)
            low.set((first < low.value).select(first, low.value))
            high.set(_larger(end, high.value))
            self.peaks.write((r,), k.constant(_LOWEST, "float32"))
            self.totals.write((r,), k.constant(0, "float32"))
        # The rows that fill the last register tile are computed too, and must not be denormal.
        with k.loop(self._row_tiles * self._tile.rows, self._count, self._size - 1) as r:
            self._clear(self._queries, r, 0, depth)
        with k.loop(self._size) as r:
            self._clear(self._results, r, 0, problem.values.shape[-1])
        return k.let(low.value), k.let(high.value)

    def attend(self, base: Extent, low: Extent, high: Extent) -> None:
        """Take in the keys from `low` up to `high` of the chunk that starts at `base`."""
        k = self._kernel
        start = k.let(maximum(low - base, 0))
        stop = k.let(minimum(high - base, self._chunk), signed=True)
        with k.when(k.less(start, stop), likelihood=1):
            stop = k.let(stop, self._chunk)
            tiles = k.let(start // self._positions), k.let(ceil_div(stop, self._positions))
            first_tile = k.let(base // self._positions)
            self._multiply_keys(first_tile, tiles)
            with k.loop(self._count, last=self._size - 1) as r:
                self._exponentiate(r, base, start, stop)
            self._weigh_values(first_tile, tiles, start, stop)

    @property
    def _row_tiles(self) -> Extent:
        return ceil_div(self._count, self._tile.rows)

    def _clear(self, memory: Memory, r: Extent, start: Extent, count: Extent) -> None:
        zero = self._kernel.constant(0, "float32")
        self._kernel.vectors(
            count, self._tile.width, lambda i, lanes: memory.write((r, start + i), zero, lanes)
        )

    def _multiply_keys(self, first_tile: Extent, tiles: tuple[Extent, Extent]) -> None:
        k, problem, tile = self._kernel, self._problem, self._tile
        lanes, depth = k.lanes(tile.width), problem.query.shape[-1]
        with (
            k.loop(tiles[1], tiles[0]) as t,
            k.loop(self._positions // tile.columns) as strip,
            k.loop(self._row_tiles) as row_tile,
        ):
            rows = [row_tile * tile.rows + r for r in range(tile.rows)]
            columns = [(strip * tile.vectors + v) * tile.width for v in range(tile.vectors)]
            totals = self._accumulators(tile.vectors)
            with k.loop(depth) as d:
                self._prefetch(problem.values, first_tile + t, strip * depth + d, problem.keys)
                at = [(first_tile + t, self._head, d, x + lanes.index) for x in columns]
                self._add_products(totals, self._queries, rows, d, problem.keys, at)
            for row, vectors in zip(rows, totals, strict=True):
                for column, total in zip(columns, vectors, strict=True):
                    place = (row, t * self._positions + column + lanes.index)
                    self._scores.write(place, total.value, lanes)

    def _weigh_values(
        self, first_tile: Extent, tiles: tuple[Extent, Extent], start: Extent, stop: Extent
    ) -> None:
        k, problem, tile, size = self._kernel, self._problem, self._tile, self._positions
        lanes = k.lanes(tile.width)
        strips, rest = divmod(estimate(problem.values.shape[-1]) // tile.width, tile.vectors)

        def weigh(strip: Extent, vectors: int) -> None:
            columns = [
                (strip * tile.vectors + v) * tile.width + lanes.index for v in range(vectors)
            ]
            with k.loop(self._row_tiles) as row_tile:
                rows = [row_tile * tile.rows + r for r in range(tile.rows)]
                totals = self._accumulators(vectors)
                with k.loop(tiles[1], tiles[0]) as t:
                    low = k.let(maximum(start - t * size, 0))
                    with k.loop(k.let(minimum(stop - t * size, size)), low, size - 1) as p:
                        ahead = first_tile + t + self._chunk // size
                        self._prefetch(problem.keys, ahead, strip * size + p, problem.values)
                        at = [(first_tile + t, self._head, p, column) for column in columns]
                        step = t * size + p
                        self._add_products(totals, self._scores, rows, step, problem.values, at)
                for row, sums in zip(rows, totals, strict=True):
                    for column, total in zip(columns, sums, strict=True):
                        earlier = self._results.read((row, column), lanes)
                        self._results.write((row, column), earlier + total.value, lanes)

        if strips:
            with k.loop(strips) as strip:
                weigh(strip, tile.vectors)
        if rest:
            weigh(strips, rest)

    def _accumulators(self, vectors: int) -> list[list[Variable]]:
        zero = partial(self._kernel.variable, "float32", self._tile.width, 0)
        return [[zero() for _ in range(vectors)] for _ in range(self._tile.rows)]

    def _add_products(
        self,
        totals: list[list[Variable]],
        left: Memory,
        rows: Sequence[Extent],
        step: Extent,
        cache: TensorRef,
        places: Sequence[Shape],
    ) -> None:
        """Take one step of a register tile. Its shorter side stays in registers meanwhile."""

        def vector(at: Shape) -> Value:
            return self._evaluator.read(cache, at, self._kernel.lanes_of(at[-1])).cast("float32")

        if len(rows) < len(places):
            factors = [left.read((row, step)) for row in rows]
            for v, place in enumerate(places):
                right = vector(place)
                for factor, sums in zip(factors, totals, strict=True):
                    sums[v].set(factor.fma(right, sums[v].value))
            return
        rights = [vector(place) for place in places]
        for row, sums in zip(rows, totals, strict=True):
            factor = left.read((row, step))
            for right, total in zip(rights, sums, strict=True):
                total.set(factor.fma(right, total.value))

    def _prefetch(self, cache: TensorRef, tile: Extent, step: Extent, read: TensorRef) -> None:
        """Ask for as much of a tile of `cache` as a step takes of the one that it `read`s.

        Values arrive while keys are multiplied, and the next chunk's keys while they are weighed.
        """
        found = self._evaluator.locate(cache, (tile, self._head, 0, 0))
        if self._prefetches and found:
            memory, position = found
            for offset in range(0, self._tile.columns, CACHE_LINE // item_bytes(read.dtype)):
                memory.prefetch(position + step * self._tile.columns + offset, level=2)

    def _exponentiate(self, r: Extent, base: Extent, start: Extent, stop: Extent) -> None:
        """Replace a row's products by weights, and bring its earlier sums to their scale."""
        k, problem, scores, width = self._kernel, self._problem, self._scores, self._positions
        at = _row_indices(problem, k, self._head, self._first + r)
        first, end = (k.let(self._bounds.read((r, i))) - base for i in (0, 1))
        low = k.let(minimum(maximum(first, start), stop))
        count = k.let(maximum(minimum(end, stop) - low, 0))
        before = self.peaks.read((r,))
        largest, total = k.variable("float32", width, before), k.variable("float32", width, 0)

        def score(key: Extent, lanes: Lanes) -> None:
            full = k.lanes(width)
            place = (r, low + key - lanes.index + full.index)
            products = scores.read(place, full)
            with self._evaluator.substituting(problem.products, lambda *_: products):
                value = _read(self._evaluator, problem.scores, (*at, base + low + key), lanes)
            if mask := k.mask(lanes):
                value = mask.select(value, -math.inf)
            scores.write(place, value, full)
            largest.set(_larger(value, largest.value))

        def power(key: Extent, lanes: Lanes) -> None:
            value = self._numerator(scores.read((r, low + key), lanes) - peak)
            scores.write((r, low + key), value, lanes)
            total.set(total.value + value)

        def rescale(column: Extent, lanes: Lanes) -> None:
            self._results.write((r, column), self.weighted(r, column, lanes) * factor, lanes)

        k.vectors(count, width, score)
        peak, covered = largest.value.fold(_larger), ceil_div(count, width) * width
        k.vectors(covered, width, power)
        self._clear(scores, r, start, k.let(low - start))
        self._clear(scores, r, low + covered, k.let(maximum(stop - low - covered, 0)))
        factor = exp_of_non_positive(before - peak)
        k.vectors(problem.values.shape[-1], self._tile.width, rescale)
        self.totals.write((r,), self.totals.read((r,)).fma(factor, total.value.fold(Value.__add__)))
        self.peaks.write((r,), peak)
