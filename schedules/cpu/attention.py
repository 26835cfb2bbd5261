"""Attention as one kernel. Scores exist for one tile of queries at a time, in the nearest cache."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from ...ir.problems import Attention
from ...ir.symbolic import (
    Extent,
    Shape,
    broadcast_indices,
    ceil_div,
    estimate,
    minimum,
    product,
    round_up,
)
from ...ir.te import TensorRef
from ..emit.builder import Algorithm, KernelBuilder
from ..emit.evaluator import Evaluator
from ..emit.functions import softmax_numerator
from ..emit.kernel import SCALAR, Condition, Lanes, both, negated
from ..emit.memory import Memory
from ..emit.sums import BlockedSum
from ..emit.values import Value
from .arithmetic import FLOAT32
from .microkernel import Accumulators, Tile, choose_tile
from .packing import pack_panel

# Packing a head's keys and values is 5% of the work on so many queries, unless they are reused.
_QUERIES_PER_TASK = 256
# An exponential is one long dependency chain. This many at once keep the CPU busy.
_ROW_VECTORS = 4
# Accumulators of a lone query: enough to hide a multiply-add's latency, within sixteen registers.
_VALUE_VECTORS = 8
# For a key this long, a sum across lanes costs less than transposing it.
_MIN_KEY_VECTORS = 2


def candidates(problem: Attention) -> Iterator[Algorithm]:
    if problem.result.dtype == "float32" and isinstance(problem.result.shape[-1], int):
        yield "attention", partial(_emit, problem)


def _emit(problem: Attention, builder: KernelBuilder) -> None:
    *batch, queries, features = problem.result.shape
    choices = builder.choices
    tile = choose_tile(choices, builder.cpu, FLOAT32, queries, features)
    fewer = [n for n in (128, 64, 32) if n < estimate(queries)]
    size = choices.number("queries", _QUERIES_PER_TASK, fewer, _QUERIES_PER_TASK)
    row_vectors = choices.number("row vectors", _ROW_VECTORS, (2, 8))
    head_size, keys = problem.key.shape[-2:]
    flops = 2 * product(batch) * queries * keys * (head_size + features)
    grid = (*batch, ceil_div(queries, size))
    is_long = isinstance(head_size, int) and head_size >= _MIN_KEY_VECTORS * tile.width
    has_dense_keys = is_long and builder.strides(problem.key)[-2] == 1
    with builder.kernel(f"attention {tile}", flops, flops // (2 * tile.width)) as evaluator:
        k = evaluator.kernel
        head = _Head(problem, tile, row_vectors, evaluator, builder.epilogue(evaluator))
        with k.tasks(product(grid)) as task:
            *at, block = k.unravel(task, grid)
            is_packed = both(k.less(0, block), k.follows_on(task))
            k.branch(
                k.less(1, queries),
                partial(head.attend_block, tuple(at), block * size, size, is_packed),
                partial(head.attend_alone, tuple(at), has_dense_keys),
            )


class _Head:
    def __init__(
        self,
        problem: Attention,
        tile: Tile,
        row_vectors: int,
        evaluator: Evaluator,
        finish: Callable[[Shape, Value, Lanes], None],
    ) -> None:
        self._problem, self._tile, self._evaluator, self._finish = problem, tile, evaluator, finish
        self._kernel = evaluator.kernel
        head_size, self._keys = problem.key.shape[-2:]
        self._row_width = row_vectors * tile.width
        scratch = partial(Memory.scratch, self._kernel, "float32")
        key_panels = ceil_div(self._keys, tile.columns)
        value_panels = ceil_div(problem.result.shape[-1], tile.columns)
        self._packed_keys = scratch((key_panels, head_size, tile.columns))
        self._packed_values = scratch((value_panels, self._keys, tile.columns))
        self._scores = scratch((tile.rows, key_panels * tile.columns + self._row_width))
        self._results = scratch((tile.rows, value_panels * tile.columns))
        self._shares = scratch((tile.rows,))
        self._numerator = softmax_numerator(self._kernel.index_value(self._keys))

    def attend_block(self, at: Shape, first: Extent, size: int, is_packed: Condition) -> None:
        k, rows = self._kernel, self._tile.rows
        with k.when(negated(is_packed)):
            self._pack(at)
        count = k.let(minimum(self._problem.result.shape[-2] - first, size))
        with k.loop(ceil_div(count, rows)) as position:
            height = k.let(minimum(count - position * rows, rows), rows)
            self._attend_tile(at, first + position * rows, height)

    def attend_alone(self, at: Shape, has_dense_keys: bool) -> None:
        """One query, as in a decoder's step, reads each key and value once, so packing is waste."""
        k, problem, tile = self._kernel, self._problem, self._tile
        if has_dense_keys:
            self._score_by_keys(at)
        else:
            self._score_by_panels(at)
        self._exponentiate(at, 0, 0)

        def weigh(column: Extent, lanes: Lanes) -> None:
            total = k.variable("float32", lanes.width, 0)
            blocks = BlockedSum(k, [total], self._keys, in_scratch=True)
            with k.loop(self._keys) as position:
                value = self._read(problem.value, (*at, position, column), lanes)
                total.set(self._scores.read((0, position)).fma(value, total.value))
                blocks.count()
            blocks.finish()
            self._finish((*at, 0, column), total.value * self._shares.read((0,)), lanes)

        features = estimate(problem.result.shape[-1])  # it is fixed
        width = min(_VALUE_VECTORS * tile.width, 1 << (features - 1).bit_length())
        k.vectors(features, width, weigh)

    def _score_by_keys(self, at: Shape) -> None:
        """Multiply a lone query by keys whose features lie side by side."""
        k, problem, width = self._kernel, self._problem, self._tile.width
        head_size = problem.key.shape[-2]
        with k.loop(self._keys) as position:
            total = k.variable("float32", width, 0)
            blocks = BlockedSum(k, [total], ceil_div(head_size, width))

            def add(feature: Extent, lanes: Lanes) -> None:
                query = self._read(problem.query, (*at, 0, feature), lanes)
                key = self._read(problem.key, (*at, feature, position), lanes)
                added, mask = query.fma(key, total.value), k.mask(lanes)
                total.set(mask.select(added, total.value) if mask else added)
                blocks.count()

            k.vectors(head_size, width, add)
            blocks.finish()
            self._scores.write((0, position), total.value.fold(Value.__add__))

    def _score_by_panels(self, at: Shape) -> None:
        k, problem, tile = self._kernel, self._problem, replace(self._tile, rows=1)
        keys = self._packed_keys

        def query(_: int, step: Extent) -> Value:
            return FLOAT32.read(k, lambda i, x: self._read(problem.query, (*at, 0, i), x), step)

        def key(step: Extent, column: Extent, lanes: Lanes) -> Value:
            return self._read(problem.key, (*at, step, column), lanes)

        # The keys may need transposing, which a single panel does without leaving L1.
        with k.loop(keys.shape[0]) as panel:
            pack_panel(keys, (0,), panel * tile.columns, self._keys, key)
            acc = Accumulators(k, FLOAT32, tile, keys.shape[1])
            acc.add(keys.shape[1], query, lambda i, j, lanes: keys.read((0, i, j), lanes))
            acc.store(self._scores, lambda r, column: (r, panel * tile.columns + column))

    def _pack(self, at: Shape) -> None:
        def pack(tensor: TensorRef, panels: Memory) -> None:
            def read(step: Extent, column: Extent, lanes: Lanes) -> Value:
                return self._read(tensor, (*at, step, column), lanes)

            with self._kernel.loop(panels.shape[0]) as panel:
                pack_panel(panels, (panel,), panel * self._tile.columns, tensor.shape[-1], read)

        pack(self._problem.key, self._packed_keys)
        pack(self._problem.value, self._packed_values)

    def _attend_tile(self, at: Shape, first: Extent, height: Extent) -> None:
        """A short tile repeats its last query, and ignores the extra results."""
        k, problem, tile = self._kernel, self._problem, self._tile
        *_, queries, features = problem.result.shape
        rows = [k.let(minimum(first + r, queries - 1), queries - 1) for r in range(tile.rows)]
        self._multiply(
            lambda r, step, lanes: self._read(problem.query, (*at, rows[r], step), lanes),
            self._packed_keys,
            self._scores,
        )
        with k.loop(height, last=tile.rows - 1) as r:
            self._exponentiate(at, k.let(first + r, queries - 1), r)
        self._multiply(
            lambda r, key, lanes: self._scores.read((r, key), lanes),
            self._packed_values,
            self._results,
        )
        with k.loop(height, last=tile.rows - 1) as r:
            query, share = k.let(first + r, queries - 1), self._shares.read((r,))

            def finish(column: Extent, lanes: Lanes) -> None:
                value = self._results.read((r, column), lanes) * share
                self._finish((*at, query, column), value, lanes)

            k.vectors(features, tile.width, finish)

    def _read(self, tensor: TensorRef, at: Shape, lanes: Lanes) -> Value:
        return self._evaluator.read(tensor, broadcast_indices(tensor.shape, at), lanes)

    def _multiply(
        self, read: Callable[[int, Extent, Lanes], Value], panels: Memory, into: Memory
    ) -> None:
        k, tile = self._kernel, self._tile

        def left(r: int, step: Extent) -> Value:
            return FLOAT32.read(k, lambda i, lanes: read(r, i, lanes), step)

        with k.loop(panels.shape[0]) as panel:
            acc = Accumulators(k, FLOAT32, tile, panels.shape[1])
            acc.add(panels.shape[1], left, lambda i, j, lanes: panels.read((panel, i, j), lanes))
            acc.store(into, lambda r, column: (r, panel * tile.columns + column))

    def _exponentiate(self, at: Shape, query: Extent, r: Extent) -> None:
        """Replace a row of scores by their exponentials, and note the reciprocal of their sum."""
        k, problem, width = self._kernel, self._problem, self._row_width
        largest, total = (k.variable("float32", width, x) for x in (-math.inf, 0))

        def larger(a: Value, b: Value) -> Value:
            return (a > b).select(a, b)  # may drop a NaN, which reaches the sum all the same

        def score(key: Extent, lanes: Lanes) -> None:
            full = k.lanes(width)
            place = (r, key - lanes.index + full.index)
            products = self._scores.read(place, full)
            with self._evaluator.substituting(problem.products, lambda *_: products):
                value = self._read(problem.scores, (*at, query, key), lanes)
            if mask := k.mask(lanes):
                value = mask.select(value, -math.inf)
            self._scores.write(place, value, full)
            largest.set(larger(value, largest.value))

        def power(key: Extent, lanes: Lanes) -> None:
            value = self._numerator(self._scores.read((r, key), lanes) - peak)
            self._scores.write((r, key), value, lanes)
            total.set(total.value + value)
            blocks.count()

        k.vectors(self._keys, width, score)
        peak = largest.value.fold(larger)
        sink = problem.sinks and self._read(problem.sinks, (*at, query, 0), SCALAR)
        peak = larger(sink, peak) if sink else peak
        blocks = BlockedSum(k, [total], ceil_div(self._keys, width), in_scratch=True)
        k.vectors(round_up(self._keys, width), width, power)
        blocks.finish()
        whole = k.variable("float32", 1, total.value.fold(Value.__add__))
        if sink:
            whole.set(whole.value + self._numerator(sink - peak))
        with k.when(problem.zero_nans and ~whole.value.equals(whole.value)):
            whole.set(0)
            with k.loop(self._keys) as key:
                self._scores.write((r, key), whole.value)
        # With no keys at all, the result is an empty sum.
        self._shares.write((r,), whole.value.equals(0).select(0, 1.0 / whole.value))
