"""Ensembles of decision trees, walked without a branch that depends on a test.

Several walks advance together, one level at a time, so that their loads overlap. The code does not
grow with the trees: they are tables, which `tree_tables.py` makes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal, TypeAlias

from tvm import tirx

from ...ir import scalar
from ...ir.graph import Tensor
from ...ir.operator import Kind, operator
from ...ir.symbolic import maximum, minimum
from ...ir.te import Scalar, int64, to_tir
from .procedures import Array, Procedure, procedure

Aggregate: TypeAlias = Literal["sum", "min", "max"]
# Where every test sends a NaN: with the low values, with the high ones, or as its `SIGN` says.
Missing: TypeAlias = Literal["low", "high", "mixed"]

# The fields of a node, which are integers as wide as a feature. The test is `±x >= threshold`. If
# it fails, as for any NaN, the walk goes to the node at `NEXT`, and else to the one after that. A
# leaf has a NaN threshold and leads to itself. It needs no sign, so that field holds its number.
THRESHOLD, FEATURE, NEXT, SIGN = range(4)
LEAF = SIGN
FIELDS = 4

# Of the sum it is -0.0, so that a total shows whether any leaf had a weight for it.
IDENTITIES: dict[Aggregate, float] = {"sum": -0.0, "min": math.inf, "max": -math.inf}
_COMBINERS: dict[Aggregate, Callable[[Scalar, Scalar], Scalar]] = {
    "sum": scalar.add,
    "min": scalar.minimum,
    "max": scalar.maximum,
}

# A step is a chain of about 20 cycles, and x86-64 has no registers for more positions.
WALKS = 8
# A task's rows pay for bringing each tree into the cache, so larger trees take more. The fewest
# stay in L1 themselves.
_FEWEST_ROWS, _MOST_ROWS = 64, 1024
_NODES_PER_ROW = 8
# Tasks shrink to the fewest rows before there are fewer than this many, so that threads have work.
_TASKS = 8
# In a deeper tree most leaves are far above the lowest, so it pays to ask whether all have arrived.
_UNCHECKED_LEVELS = 8


@operator(Kind.OPAQUE)
def tree_totals(
    x: Tensor,
    nodes: Tensor,
    depths: Tensor,
    weights: Tensor,
    first_targets: Tensor,
    *,
    targets: int,
    aggregate: Aggregate,
    missing: Missing,
) -> Tensor:
    """Combine, for each row of `x` and in the trees' order, the weights of the leaves it reaches.

    The first nodes are the roots. `depths` has each tree's, and `weights [leaves, W]` are for the
    targets from each leaf's first. The tables are trusted.
    """
    rows = x.shape[0]
    trees = depths.shape[0]
    assert isinstance(trees, int) and isinstance(nodes.size, int)
    wanted = min(nodes.size // (FIELDS * trees * _NODES_PER_ROW), _MOST_ROWS)
    groups = minimum(wanted // WALKS, rows // (_TASKS * WALKS))
    task_rows = maximum(groups, _FEWEST_ROWS // WALKS) * WALKS

    def write(p: Procedure, task: Scalar, *arrays: Array) -> None:
        x, nodes, depths, weights, first_targets, y = arrays
        walker = _Walker(p, x, nodes, depths, weights, first_targets, y, aggregate, missing)
        start = p.let(task * to_tir(task_rows))
        count = p.let(tirx.Min(to_tir(rows) - start, to_tir(task_rows)))
        with p.loop(count) as row, p.loop(targets, independent=True) as target:
            y[start + row, target] = scalar.constant(IDENTITIES[aggregate], y.dtype)
        whole = p.let(count >> int64(WALKS.bit_length() - 1))
        if not isinstance(rows, int) or rows >= WALKS:
            with p.when(whole > 0), p.loop(trees) as tree, p.loop(whole) as group:
                walker.walk([start + group * WALKS + i for i in range(WALKS)], [tree])
        with p.loop(count - whole * WALKS) as rest:
            row = p.let(start + whole * WALKS + rest)
            with p.loop(trees // WALKS) as group:
                walker.walk([row], [group * WALKS + i for i in range(WALKS)])
            if trees % WALKS:
                walker.walk([row], [int64(i) for i in range(trees - trees % WALKS, trees)])

    operands = [x, nodes, depths, weights, first_targets]
    tasks = (rows + task_rows - 1) // task_rows
    return procedure(operands, [Tensor(weights.dtype, (rows, targets))], tasks, write)[0]


@dataclass(frozen=True)
class _Walker:
    p: Procedure
    x: Array
    nodes: Array
    depths: Array
    weights: Array
    first_targets: Array
    y: Array
    aggregate: Aggregate
    missing: Missing

    def walk(self, rows: Sequence[Scalar], trees: Sequence[Scalar]) -> None:
        """Take each row down each tree, all at once, and add the leaves to the totals."""
        p = self.p
        walks = [(row, p.variable(tree * FIELDS)) for row in rows for tree in trees]
        depth = p.let(reduce(tirx.Max, [self.depths[tree] for tree in trees]))
        with p.loop(tirx.Min(depth, int64(_UNCHECKED_LEVELS))):
            for row, at in walks:
                at.set(self._next(row, at.value))
        levels = p.variable(depth - _UNCHECKED_LEVELS)
        with p.repeat_while(levels.value > 0):
            moved = p.variable(0)
            for row, at in walks:
                following = p.let(self._next(row, at.value))
                moved.set(tirx.BitwiseOr(moved.value, tirx.BitwiseXor(following, at.value)))
                at.set(following)
            levels.set(scalar.select(scalar.equal(moved.value, 0), 0, levels.value - 1))
        for row, at in walks:
            self._add_leaf(row, p.let(self.nodes[at.value + LEAF]))

    def _next(self, row: Scalar, at: Scalar) -> Scalar:
        nodes, dtype = self.nodes, self.x.dtype
        value = self.x[row, nodes[at + FEATURE]]
        threshold = tirx.reinterpret(dtype, nodes[at + THRESHOLD])
        if self.missing == "mixed":
            bits = tirx.BitwiseXor(tirx.reinterpret(nodes.dtype, value), nodes[at + SIGN])
            value = tirx.reinterpret(dtype, bits)
        # With one sign throughout, the table holds the thresholds of `x` itself.
        holds = tirx.LE(value, threshold) if self.missing == "high" else tirx.LE(threshold, value)
        return scalar.cast(nodes[at + NEXT], "int64") + scalar.cast(holds, "int64") * FIELDS

    def _add_leaf(self, row: Scalar, leaf: Scalar) -> None:
        width = self.weights.shape[1]
        first = int64(0) if width == self.y.shape[1] else self.p.let(self.first_targets[leaf])
        with self.p.loop(width, independent=True) as i:
            at = (row, scalar.cast(first, "int64") + i)
            self.y[at] = _COMBINERS[self.aggregate](self.y[at], self.weights[leaf, i])
