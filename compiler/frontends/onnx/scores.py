"""What the models of the domain ai.onnx.ml share: rows of features in, scores and labels out."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ....ir.checks import require_equal
from ....ir.graph import Tensor, constant
from ....ir.operator import number
from ...ops import elementwise as e
from ...ops.movement import expand_dims, reshape, squeeze, take
from ...ops.ranking import arg_extreme
from ...ops.reduction import reduce, softmax
from ...ops.requirements import require_rank
from ..common.operands import require_choice
from ..common.unsupported import unsupported

_NEARLY_ZERO = 1e-7
_WINITZKI = 0.147


def as_float32(x: Tensor) -> Tensor:
    return e.cast(x, dtype="float32")


def as_rows(x: Tensor) -> Tensor:
    """One sample may come as a vector."""
    rows = expand_dims(x, [0]) if x.rank == 1 else x
    require_rank(rows, 2, exact=True)
    return rows


def require_features(rows: Tensor, features: int) -> None:
    given = rows.shape[1]
    require_equal(
        given, features, "the input has ", given, f" features; the model takes {features}"
    )


def _softmax_of_nonzero(x: Tensor) -> Tensor:
    powers = e.exp(e.subtract(x, reduce(x, axes=(1,), reducer="max")))
    is_zero = e.less_equal(e.absolute(x), number(_NEARLY_ZERO, x.dtype))
    kept = e.where(is_zero, number(0, x.dtype), powers)
    return e.quotient(kept, reduce(kept, axes=(1,), reducer="sum"))


def _probit(x: Tensor) -> Tensor:
    """By Winitzki's approximation of the inverse of erf, which both of ONNX's runtimes use."""

    def times(tensor: Tensor, factor: float) -> Tensor:
        return e.multiply(tensor, number(factor, x.dtype))

    one = number(1, x.dtype)
    centred = e.subtract(times(x, 2), one)
    log = e.log(e.multiply(e.subtract(one, centred), e.add(one, centred)))
    middle = e.add(times(log, 0.5), number(2 / (math.pi * _WINITZKI), x.dtype))
    root = e.sqrt(e.subtract(e.multiply(middle, middle), times(log, 1 / _WINITZKI)))
    size = times(e.sqrt(e.subtract(root, middle)), math.sqrt(2))
    return e.where(e.less(centred, number(0, x.dtype)), e.negative(size), size)


# In the order of TreeEnsemble's numbers.
POST_TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "NONE": lambda x: x,
    "SOFTMAX": lambda x: softmax(x, axis=1),
    "LOGISTIC": e.sigmoid,
    "SOFTMAX_ZERO": _softmax_of_nonzero,
    "PROBIT": _probit,
}


def transformed(scores: Tensor, post_transform: str) -> Tensor:
    """As in ONNX Runtime, only PROBIT changes a lone score."""
    require_choice(post_transform, POST_TRANSFORMS, "post_transform")
    if scores.shape[1] == 1 and post_transform != "PROBIT":
        return scores
    return POST_TRANSFORMS[post_transform](scores)


def both_classes(score: Tensor, post_transform: str, is_probability: bool) -> Tensor:
    """Return the scores of two classes from the column of the second, as ONNX Runtime does."""
    require_choice(post_transform, POST_TRANSFORMS, "post_transform")
    if post_transform == "PROBIT":
        raise unsupported("PROBIT is not defined for two classes with one score; export with NONE")
    signed = e.multiply(score, constant([-1, 1], score.dtype))
    if post_transform == "LOGISTIC":
        return e.sigmoid(signed)
    return e.add(signed, constant([1, 0], score.dtype)) if is_probability else signed


def best_label(scores: Tensor, labels: Sequence[int]) -> Tensor:
    """Return the label of each row's first highest score."""
    best = squeeze(arg_extreme(scores, 1, "int64", largest=True), [1])
    return take(constant(labels, "int64"), best, axis=0)


def either_label(is_second: Tensor, labels: Sequence[int]) -> Tensor:
    """Return one of two labels for each row of a column of bools."""
    first, second = (number(label, "int64") for label in labels)
    return e.where(reshape(is_second, shape=is_second.shape[:1]), second, first)
