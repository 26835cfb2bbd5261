"""Tree ensembles: the classifier and the regressor, and TreeEnsemble, which replaces them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .....ir.graph import Tensor, constant
from .....ir.operator import number
from .....runtime.errors import Error
from ....ops import elementwise as e
from ....ops.movement import concat, narrow
from ....ops.tree_tables import Array, Forest, forest_totals
from ....ops.trees import Aggregate
from ...common.operands import require_choice
from ...common.unsupported import unsupported
from ..forests import attribute_array, read_by_ids, read_by_positions
from ..registry import converter
from ..scores import (
    POST_TRANSFORMS,
    as_float32,
    as_rows,
    best_label,
    both_classes,
    either_label,
    transformed,
)

# In the order of TreeEnsemble's numbers.
_AGGREGATES: dict[str, Aggregate] = {"AVERAGE": "sum", "SUM": "sum", "MIN": "min", "MAX": "max"}


def _totals(x: Tensor, forest: Forest, aggregate_function: str) -> Tensor:
    require_choice(aggregate_function, _AGGREGATES, "aggregate_function")
    is_double = "float64" in (x.dtype, forest.branches.thresholds.dtype.name)
    rows = e.cast(as_rows(x), dtype="float64" if is_double else "float32")
    totals = forest_totals(rows, forest, _AGGREGATES[aggregate_function])
    if aggregate_function == "AVERAGE":
        return e.quotient(totals, number(len(forest.roots), totals.dtype))
    return totals


def _base_values(attributes: Mapping[str, Any], counts: Sequence[int]) -> Array:
    base = attribute_array(attributes, "base_values", "float32")
    if len(base) not in (0, *counts):
        raise Error(f"base_values has {len(base)} elements; it must have none, or {counts[-1]}")
    return base


def _plus(totals: Tensor, base: Array) -> Tensor:
    return e.add(totals, constant(base, totals.dtype)) if len(base) else totals


def _require_targets(count: int) -> None:
    if count < 1:
        raise Error(f"n_targets is {count}; it must be at least 1")


@converter("ai.onnx.ml.TreeEnsemble")
def tree_ensemble(
    x: Tensor,
    *,
    aggregate_function: int = 1,
    n_targets: int = 0,
    post_transform: int = 0,
    **trees: Any,
) -> Tensor:
    _require_targets(n_targets)
    aggregates, transforms = dict(enumerate(_AGGREGATES)), dict(enumerate(POST_TRANSFORMS))
    require_choice(aggregate_function, aggregates, "aggregate_function")
    require_choice(post_transform, transforms, "post_transform")
    totals = _totals(x, read_by_positions(trees, n_targets), aggregates[aggregate_function])
    return e.cast(transformed(totals, transforms[post_transform]), dtype=x.dtype)


@converter("ai.onnx.ml.TreeEnsembleRegressor")
def tree_regression(
    x: Tensor,
    *,
    aggregate_function: str = "SUM",
    n_targets: int = 0,
    post_transform: str = "NONE",
    **trees: Any,
) -> Tensor:
    _require_targets(n_targets)
    totals = _totals(x, read_by_ids(trees, "target", n_targets), aggregate_function)
    return as_float32(transformed(_plus(totals, _base_values(trees, [n_targets])), post_transform))


@converter("ai.onnx.ml.TreeEnsembleClassifier")
def tree_classification(
    x: Tensor, *, classlabels_int64s: Sequence[int] = (), post_transform: str = "NONE", **trees: Any
) -> tuple[Tensor, Tensor]:
    labels = classlabels_int64s
    if not labels:
        raise unsupported("classlabels_int64s is missing; only the main graph may have strings")
    if len(labels) == 2:
        label, scores = _binary(x, trees, labels, post_transform)
        return label, as_float32(scores)
    forest, base = read_by_ids(trees, "class", len(labels)), _base_values(trees, [len(labels)])
    scores = ranked = _plus(_totals(x, forest, "SUM"), base)
    if not len(base) and (forest.votes.weights < 0).any():
        # A class without a vote cannot win. Its total is -0.0, whose reciprocal shows the sign.
        lowest = number(-math.inf, scores.dtype)
        has_no_vote = e.equal(e.quotient(number(1, scores.dtype), scores), lowest)
        ranked = e.where(has_no_vote, lowest, scores)
    return best_label(ranked, labels), as_float32(transformed(scores, post_transform))


def _binary(
    x: Tensor, trees: Mapping[str, Any], labels: Sequence[int], post_transform: str
) -> tuple[Tensor, Tensor]:
    """ONNX leaves two classes open. These are ONNX Runtime's rules, which converters write for."""
    voted = np.unique(attribute_array(trees, "class_ids")).tolist()
    is_first_only = voted == [0]
    forest = read_by_ids(trees, "class", 1 if is_first_only else 2)
    totals, base = _totals(x, forest, "SUM"), _base_values(trees, [1, 2])
    is_probability = len(voted) == 1 and bool((forest.votes.weights >= 0).all())
    first = narrow(totals, 1, 0, 1)
    zeros = e.multiply(first, number(0, totals.dtype))
    if is_first_only:
        deciding = _plus(first, base[:1])
        if len(base) == 2:
            scores = transformed(concat(deciding, zeros, axis=1), post_transform)
        else:
            scores = both_classes(deciding, post_transform, is_probability)
    else:
        if len(base) == 2:
            deciding = _plus(first, base[1:])
            other = e.negative(deciding)
        else:
            deciding, other = narrow(totals, 1, 1, 1), _plus(first, base)
        pair = concat(other if 0 in voted else zeros, deciding, axis=1)
        scores = transformed(pair, post_transform)
    is_second = e.less(number(0.5 if is_probability else 0, totals.dtype), deciding)
    return either_label(is_second, labels if len(voted) == 1 else (0, 1)), scores
