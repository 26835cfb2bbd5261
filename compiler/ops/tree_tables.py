"""From decision trees with any kind of test to the tables that `trees.py` walks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...ir import limits
from ...ir.checks import require_at_most
from ...ir.graph import Tensor, constant
from ...ir.operator import number
from . import elementwise as e
from .trees import (
    FEATURE,
    FIELDS,
    IDENTITIES,
    LEAF,
    NEXT,
    SIGN,
    THRESHOLD,
    Aggregate,
    Missing,
    tree_totals,
)

Array: TypeAlias = NDArray[Any]

_UFUNCS: dict[Aggregate, np.ufunc] = {"sum": np.add, "min": np.minimum, "max": np.maximum}


class Mode(IntEnum):
    """How a branch compares a feature with its threshold, in the order of ONNX's numbers."""

    LEQ = 0
    LT = 1
    GTE = 2
    GT = 3
    EQ = 4
    NEQ = 5
    MEMBER = 6


@dataclass(frozen=True)
class Branches:
    """An element for each branch. A child is a branch's position, or `~n` for leaf `n`."""

    features: Array
    modes: Array
    thresholds: Array
    if_true: Array
    if_false: Array
    nan_is_true: Array
    members: Mapping[int, Array]  # by branch of the mode MEMBER


@dataclass(frozen=True)
class Votes:
    """An element for each weight that a leaf gives to a target."""

    leaves: Array
    targets: Array
    weights: Array


@dataclass(frozen=True)
class Forest:
    """Trees whose numbers are all in range. They may share nodes."""

    roots: Array
    branches: Branches
    order: list[int]  # the branches that the roots lead to, each after its children
    leaf_count: int
    votes: Votes
    target_count: int


def forest_totals(x: Tensor, forest: Forest, aggregate: Aggregate) -> Tensor:
    """Return `[rows, targets]` in the dtype of `x`. A sum without any vote is -0.0."""
    features = int(forest.branches.features.max(initial=0)) + 1
    found = ("the input has ", x.shape[1], f" features; the trees read {features}")
    require_at_most(features, x.shape[1], *found)
    tests, depths = _tests(forest, x.dtype)
    nodes, missing = _nodes(tests, forest.roots)
    weights, first_targets = _weights(forest, aggregate, x.dtype)
    totals = tree_totals(
        x,
        *map(constant, (nodes, depths, weights, first_targets)),
        targets=forest.target_count,
        aggregate=aggregate,
        missing=missing,
    )
    if aggregate == "sum":
        return totals
    has_no_vote = e.equal(totals, number(IDENTITIES[aggregate], x.dtype))
    return e.where(has_no_vote, number(0, x.dtype), totals)


@dataclass(frozen=True)
class _Tests:
    """Branches that go `high` if the feature is above the bound, or on it if `is_inclusive`."""

    features: Array
    bounds: Array
    is_inclusive: Array
    low: Array
    high: Array
    nan_is_high: Array


def _tests(forest: Forest, dtype: str) -> tuple[_Tests, Array]:
    """Return the tests and each tree's depth. A test of equality becomes a binary search."""
    branches = forest.branches
    bounds = branches.thresholds.astype(dtype)
    # No number is on the true side of a NaN threshold.
    is_true_high = np.isin(branches.modes, (Mode.GTE, Mode.GT)) | np.isnan(bounds)
    columns = [
        branches.features,
        bounds,
        np.isin(branches.modes, (Mode.LT, Mode.GTE)),
        np.where(is_true_high, branches.if_false, branches.if_true),
        np.where(is_true_high, branches.if_true, branches.if_false),
        is_true_high == branches.nan_is_true,
    ]
    levels, count = [1] * len(bounds), len(bounds)
    searches = np.flatnonzero(branches.modes >= Mode.EQ).tolist()
    firsts, others = [], []
    for branch in searches:
        first, *rest = _search(branches, branch, dtype, count)
        firsts.append(first)
        others += rest
        count += len(rest)
        levels[branch] = (len(rest) + 1).bit_length()
    for i, added in enumerate(zip(*firsts, *others, strict=True)):
        columns[i] = np.concatenate([columns[i], added[len(firsts) :]]).astype(columns[i].dtype)
        columns[i][searches] = added[: len(firsts)]
    return _Tests(*columns), _depths(forest, levels)


def _search(branches: Branches, branch: int, dtype: str, free: int) -> list[tuple[Any, ...]]:
    """Return the rows of `_Tests` for one set. All but the first are numbered from `free`."""
    listed = branches.members.get(branch, branches.thresholds[branch : branch + 1])
    values = sorted({value for value in listed.astype(dtype).tolist() if not np.isnan(value)})
    outside, inside = branches.if_false[branch], branches.if_true[branch]
    is_nan_inside = bool(branches.nan_is_true[branch])
    if branches.modes[branch] == Mode.NEQ:
        outside, inside, is_nan_inside = inside, outside, False
    feature = branches.features[branch]
    if not values:
        return [(feature, np.nan, False, outside, inside, is_nan_inside)]
    # Each value has two bounds, so the even intervals are outside the set and the odd ones inside.
    nan_interval = int(is_nan_inside)
    rows: list[tuple[Any, ...]] = []

    def split(first: int, last: int) -> Any:
        if first == last:
            return inside if first % 2 else outside
        middle, position = (first + last) // 2, len(rows)
        rows.append(())
        low, high = split(first, middle), split(middle + 1, last)
        is_inclusive = middle % 2 == 0
        nan_is_high = nan_interval > middle
        rows[position] = (feature, values[middle // 2], is_inclusive, low, high, nan_is_high)
        return free + position - 1

    split(0, 2 * len(values))
    return rows


def _depths(forest: Forest, levels: list[int]) -> Array:
    if_true, if_false = forest.branches.if_true.tolist(), forest.branches.if_false.tolist()
    # Leaves are negative, so they find the zeros at the end.
    heights = levels + [0] * forest.leaf_count
    for branch in forest.order:
        heights[branch] += max(heights[if_true[branch]], heights[if_false[branch]])
    return np.array(heights, np.int64)[forest.roots]


def _nodes(tests: _Tests, roots: Array) -> tuple[Array, Missing]:
    """Lay out the roots, and then for each test a copy of its two children, the NaN's first."""
    flips = tests.nan_is_high
    missing: Missing = "low" if not flips.any() else "high" if flips.all() else "mixed"
    # A NaN fails any comparison, so where it goes high the test is whether `-x` is high.
    bounds = np.where(flips, -tests.bounds, tests.bounds)
    bounds = np.where(tests.is_inclusive != flips, bounds, _just_above(bounds))
    if missing == "high":
        bounds = -bounds
    pairs = np.where(flips, [tests.high, tests.low], [tests.low, tests.high])
    held = np.concatenate([roots, pairs.T.ravel()])
    integer = np.dtype(f"int{8 * bounds.itemsize}")
    nodes = np.zeros((len(held), FIELDS), integer)

    leaves = np.flatnonzero(held < 0)
    nodes[leaves, THRESHOLD] = np.array(np.nan, bounds.dtype).view(integer)
    nodes[leaves, NEXT] = leaves * FIELDS
    nodes[leaves, LEAF] = ~held[leaves]

    inner = np.flatnonzero(held >= 0)
    test = held[inner]
    nodes[inner, THRESHOLD] = bounds[test].view(integer)
    nodes[inner, FEATURE] = tests.features[test]
    nodes[inner, NEXT] = (len(roots) + 2 * test) * FIELDS
    nodes[inner, SIGN] = np.where(flips[test], np.iinfo(integer).min, 0)
    return nodes.ravel(), missing


def _just_above(bounds: Array) -> Array:
    """Return what `x` is at least whenever it is above a bound. A caller may flush subnormals."""
    with np.errstate(all="ignore"):
        above: Array = np.nextafter(bounds, np.array(np.inf, bounds.dtype))
    smallest = np.finfo(bounds.dtype).smallest_normal
    above[(above > 0) & (above < smallest)] = smallest
    above[bounds == np.inf] = np.nan
    return above


def _weights(forest: Forest, aggregate: Aggregate, dtype: str) -> tuple[Array, Array]:
    """Return each leaf's weights for a run of targets, and the first of that run."""
    votes, count = forest.votes, forest.leaf_count
    firsts = np.full(count, forest.target_count)
    np.minimum.at(firsts, votes.leaves, votes.targets)
    width = int((votes.targets - firsts[votes.leaves]).max(initial=0)) + 1
    firsts = np.minimum(firsts, forest.target_count - width)
    if (size := max(count * width, forest.target_count)) > limits.MAX_TABLE_ELEMENTS:
        found = f"its leaves and targets make a table of {size:,} weights"
        raise limits.past_limit(found, limits.MAX_TABLE_ELEMENTS, "split the ensemble")
    weights = np.full((count, width), IDENTITIES[aggregate], dtype)
    at = (votes.leaves, votes.targets - firsts[votes.leaves])
    with np.errstate(all="ignore"):
        _UFUNCS[aggregate].at(weights, at, votes.weights.astype(dtype) + 0)  # which is not -0.0
    return weights, firsts.astype(np.int32)
