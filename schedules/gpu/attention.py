"""Attention as one kernel. A block takes a few queries past the keys, one tile of them at a time.

The softmax is the online one: accumulators are rescaled whenever a larger score appears.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

from ...ir.problems import Attention
from ...ir.symbolic import Extent, Shape, broadcast_indices, ceil_div, estimate, minimum, product
from ...ir.te import TensorRef
from ...targets.gpu import Gpu
from ..emit.functions import exp_of_non_positive, softmax_numerator
from ..emit.sums import BlockedSum
from ..emit.values import Value
from .builder import GpuKernelBuilder
from .evaluator import ThreadEvaluator
from .memory import QUAD, DeviceMemory
from .sizes import likely

# Threads for each query. Sixteen quads are a head of 64 features.
_TEAM = 16


@dataclass(frozen=True)
class Tile:
    queries: int
    keys: int

    def __str__(self) -> str:
        return f"{self.queries}x{self.keys}"


def tiles(problem: Attention, gpu: Gpu) -> list[Tile]:
    """Return the tiles that fit in shared memory, the default first. There may be none."""
    head_size, features = problem.key.shape[-2], problem.result.shape[-1]
    is_static = isinstance(head_size, int) and isinstance(features, int)
    if problem.result.dtype != "float32" or not is_static:
        return []
    # More queries share a tile of keys, but only while there are blocks for every multiprocessor.
    is_large = likely(product(problem.result.shape[:-1])) >= 32 * gpu.multiprocessors
    found = []
    query_counts = (16, 8, 4) if is_large else (8, 16, 4)
    for keys, queries in itertools.product((64, 32, 16, 128), query_counts):
        words = (queries + keys) * _stride(estimate(head_size)) + keys * _stride(estimate(features))
        words += 2 * queries * _stride(keys)
        if 4 * words <= gpu.shared_bytes and queries * _TEAM <= gpu.block_threads:
            found.append(Tile(queries, keys))
    return found


def _stride(length: int) -> int:
    """An odd number of quads, so that eight rows lie in different banks."""
    return (-(-length // QUAD) | 1) * QUAD


def schedule(problem: Attention, builder: GpuKernelBuilder) -> None:
    tile = builder.choices.pick("tile", tiles(problem, builder.gpu))
    *batch, queries, features = problem.result.shape
    head_size, keys = problem.key.shape[-2:]
    flops = 2 * product(batch) * queries * keys * (head_size + features)
    grid = (*batch, ceil_div(queries, tile.queries))
    threads = tile.queries * _TEAM
    with builder.launch(f"attention {tile}", product(grid), threads, flops) as evaluator:
        k = evaluator.kernel
        *at, number = k.unravel(k.block, grid)
        block = _Block(problem, tile, evaluator, tuple(at), number * tile.queries)
        with k.rolled_loop(ceil_div(keys, tile.keys)) as step:
            block.attend(step * tile.keys)
        block.finish(builder)


class _Block:
    def __init__(
        self, problem: Attention, tile: Tile, evaluator: ThreadEvaluator, at: Shape, first: Extent
    ) -> None:
        self._problem, self._tile, self._evaluator, self._at = problem, tile, evaluator, at
        self._k = k = evaluator.kernel
        self._head_size = estimate(problem.key.shape[-2])
        self._features = estimate(problem.result.shape[-1])
        shared = partial(DeviceMemory.shared, k, "float32")
        self._queries = shared((tile.queries, _stride(self._head_size)))
        self._keys = shared((tile.keys, _stride(self._head_size)))
        self._values = shared((tile.keys, _stride(self._features)))
        self._scores = shared((tile.queries, _stride(tile.keys)))
        self._powers = shared((tile.queries, _stride(tile.keys)))
        self._row, self._member = k.unravel(k.thread, (tile.queries, _TEAM))
        self._query = first + self._row
        self._peak, self._total = (k.variable("float32", 1, x) for x in (-math.inf, 0))
        self._quads = [n + self._member for n in range(0, -(-self._features // QUAD), _TEAM)]
        self._acc = [[k.variable("float32", 1, 0) for _ in range(QUAD)] for _ in self._quads]
        self._sums = [self._total, *itertools.chain(*self._acc)]
        self._blocks = BlockedSum(k, self._sums, problem.key.shape[-1])
        self._numerator = softmax_numerator(k.index_value(problem.key.shape[-1]))
        self._stage(self._queries, problem.query, first)

    def attend(self, first: Extent) -> None:
        k, problem = self._k, self._problem
        self._stage(self._keys, problem.key, first, is_transposed=True)
        self._stage(self._values, problem.value, first)
        k.barrier()
        mine = [n + self._member for n in range(0, self._tile.keys, _TEAM)]
        scores = self._score(first, mine)
        k.barrier()
        before = k.hold(self._peak.value.expr, "float32", 1)
        with k.loop(self._tile.keys // QUAD) as quad:
            values = _quad(self._scores, self._row, quad)
            # This may drop a NaN, which reaches the sum all the same.
            self._peak.set(reduce(lambda a, b: (a > b).select(a, b), values, self._peak.value))
        # Until some score is above -inf, every power is 0.
        peak = self._peak.value.equals(-math.inf).select(0, self._peak.value)
        for key, score in zip(mine, scores, strict=True):
            self._powers.write((self._row, key), self._numerator(score - peak))
        scale = exp_of_non_positive(before - peak)
        for variable in *self._sums, *self._blocks.totals:
            variable.set(variable.value * scale)
        k.barrier()
        self._weigh()
        self._blocks.count(self._tile.keys)
        k.barrier()

    def finish(self, builder: GpuKernelBuilder) -> None:
        self._blocks.finish()
        k, problem, total = self._k, self._problem, self._total.value
        has_no_keys = k.index_value(problem.key.shape[-1]).equals(0)
        is_void = has_no_keys | ~(total > 0) if problem.zero_nans else has_no_keys
        run = QUAD if self._features % QUAD == 0 else 1
        with k.below(self._query, problem.result.shape[-2]) as query:
            for quad, acc in zip(self._quads, self._acc, strict=True):
                for offset in range(0, QUAD, run):
                    with k.below((quad * QUAD + offset) // run, self._features // run) as index:
                        places = [(*self._at, query, index * run + i) for i in range(run)]
                        totals = acc[offset : offset + run]
                        values = [is_void.select(0, x.value / total) for x in totals]
                        builder.finish(self._evaluator, places, values)

    def _read(self, tensor: TensorRef, row: Extent, column: Extent) -> Value:
        at = broadcast_indices(tensor.shape, (*self._at, row, column))
        return self._evaluator.read(tensor, at)

    def _stage(
        self, into: DeviceMemory, tensor: TensorRef, first: Extent, is_transposed: bool = False
    ) -> None:
        """Copy rows from `first` on, with zeros beyond the tensor."""
        k = self._k
        height, width = tensor.shape[-2:]
        count, length = (width, height) if is_transposed else (height, width)
        quads = ceil_div(length, QUAD)
        run = QUAD if length % QUAD == 0 else 1
        with k.shared_out(into.shape[0] * quads, k.thread, k.threads) as index:
            row, quad = k.unravel(index, (into.shape[0], quads))
            registers = [k.variable("float32", 1, 0) for _ in range(QUAD)]
            with k.below(first + row, count) as source:
                for offset in range(0, QUAD, run):
                    with k.below((quad * QUAD + offset) // run, length // run) as part:
                        for i in range(run):
                            column = part * run + i
                            at = (column, source) if is_transposed else (source, column)
                            registers[offset + i].set(self._read(tensor, *at))
            into.store_quad(into.position((row, quad * QUAD)), [r.value for r in registers])

    def _score(self, first: Extent, mine: Sequence[Extent]) -> list[Value]:
        k, problem = self._k, self._problem
        queries = problem.result.shape[-2]
        products = [k.variable("float32", 1, 0) for _ in mine]
        with k.loop(ceil_div(self._head_size, QUAD)) as quad:
            left = _quad(self._queries, self._row, quad)
            for key, total in zip(mine, products, strict=True):
                for a, b in zip(left, _quad(self._keys, key, quad), strict=True):
                    total.set(a.fma(b, total.value))
        query, scores = k.let(minimum(self._query, queries - 1), queries - 1), []
        for key, total in zip(mine, products, strict=True):
            score = k.variable("float32", 1, -math.inf)
            with (
                k.below(first + key, problem.key.shape[-1]) as index,
                self._evaluator.substituting(problem.products, lambda *_, x=total: x.value),
            ):
                score.set(self._read(problem.scores, query, index))
            self._scores.write((self._row, key), score.value)
            scores.append(score.value)
        return scores

    def _weigh(self) -> None:
        k = self._k
        with k.loop(self._tile.keys // QUAD) as number:
            powers = _quad(self._powers, self._row, number)
            self._total.set(self._total.value + ((powers[0] + powers[1]) + (powers[2] + powers[3])))
            for index, acc in zip(self._quads, self._acc, strict=True):
                with k.below(index, ceil_div(self._features, QUAD)) as quad:
                    for offset, power in enumerate(powers):
                        values = _quad(self._values, number * QUAD + offset, quad)
                        for total, value in zip(acc, values, strict=True):
                            total.set(power.fma(value, total.value))


def _quad(memory: DeviceMemory, row: Extent, quad: Extent) -> list[Value]:
    return memory.load_quad(memory.position((row, quad * QUAD)))
