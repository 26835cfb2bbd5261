"""The operators of the domain ai.onnx.ml that prepare features, and its linear models."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from .....ir.checks import require_equal
from .....ir.graph import FLOATS, Tensor, constant
from .....ir.operator import number
from .....runtime.errors import Error
from ....ops import elementwise as e
from ....ops.guards import fail_where, gather
from ....ops.linear import dot
from ....ops.movement import expand_dims, reshape, squeeze, take, transpose
from ....ops.ranking import arg_extreme
from ....ops.reduction import reduce, softmax, sum_of_squares
from ....ops.requirements import require_broadcasts, require_rank
from ...common.operands import require_choice
from ...common.unsupported import unsupported
from ..registry import converter

_POST_TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "NONE": lambda x: x,
    "LOGISTIC": e.sigmoid,
    "SOFTMAX": lambda x: softmax(x, axis=1),
}


def _single(x: Tensor) -> Tensor:
    return e.cast(x, dtype="float32")


def _rows(x: Tensor) -> Tensor:
    """One sample may come as a vector."""
    rows = expand_dims(x, [0]) if x.rank == 1 else x
    require_rank(rows, 2, exact=True)
    return rows


def _by_feature(values: Sequence[float], x: Tensor, name: str) -> Tensor:
    if not values:
        raise Error(f"the attribute {name} is missing; it must hold one number, or one a feature")
    result = constant(values, x.dtype)
    require_broadcasts(result, x.shape, name)
    return result


@converter("ai.onnx.ml.ArrayFeatureExtractor")
def extract_features(x: Tensor, indices: Tensor) -> Tensor:
    return gather(_rows(x) if x.rank < 2 else x, reshape(indices, shape=(indices.size,)), -1)


@converter("ai.onnx.ml.Binarizer")
def binarize(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    real = x if x.dtype in FLOATS else e.cast(x, dtype="float64")
    return e.cast(e.less(number(threshold, real.dtype), real), dtype=x.dtype)


@converter("ai.onnx.ml.Scaler")
def scale_features(
    x: Tensor, *, offset: Sequence[float] = (), scale: Sequence[float] = ()
) -> Tensor:
    real = x if x.dtype in FLOATS else _single(x)
    centred = e.subtract(real, _by_feature(offset, real, "offset"))
    return _single(e.multiply(centred, _by_feature(scale, real, "scale")))


@converter("ai.onnx.ml.Imputer")
def impute(
    x: Tensor,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    if x.dtype in FLOATS:
        old, new = (
            replaced_value_float,
            _by_feature(imputed_value_floats, x, "imputed_value_floats"),
        )
    else:
        old, new = (
            replaced_value_int64,
            _by_feature(imputed_value_int64s, x, "imputed_value_int64s"),
        )
    return e.where(e.is_nan(x) if math.isnan(old) else e.equal(x, number(old, x.dtype)), new, x)


@converter("ai.onnx.ml.Normalizer")
def normalize_rows(x: Tensor, *, norm: str = "MAX") -> Tensor:
    """A row whose divisor is 0 stays as it is."""
    require_choice(norm, ("MAX", "L1", "L2"), "norm")
    rows, axes = _rows(_single(x)), (1,)
    if norm == "MAX":
        size = reduce(rows, axes=axes, reducer="max")
    elif norm == "L1":
        size = reduce(e.absolute(rows), axes=axes, reducer="sum")
    else:
        size = e.sqrt(sum_of_squares(rows, axes))
    result = e.where(e.equal(size, number(0, "float32")), rows, e.quotient(rows, size))
    return reshape(result, shape=x.shape)


@converter("ai.onnx.ml.OneHotEncoder")
def encode_one_hot(x: Tensor, *, cats_int64s: Sequence[int] = (), zeros: int = 1) -> Tensor:
    if not cats_int64s:
        raise Error("the attribute cats_int64s is missing; it must list the categories")
    whole = expand_dims(e.cast(x, dtype="int64"), [-1])
    matches = e.equal(whole, constant(cats_int64s, "int64"))
    if not zeros:
        is_unknown = e.logical_not(reduce(matches, axes=(x.rank,), reducer="any"))
        matches = fail_where(is_unknown, matches, whole, "there is no category ", harmless=0)
    return _single(matches)


def _scores(
    x: Tensor, coefficients: Sequence[float], intercepts: Sequence[float], count: int
) -> Tensor:
    rows = _rows(_single(x))
    if count < 1 or len(coefficients) % count or len(intercepts) not in (0, count):
        found = f"it has {len(coefficients)} coefficients and {len(intercepts)} intercepts"
        raise Error(f"{found}; they must divide among {count} scores")
    features, given = len(coefficients) // count, rows.shape[1]
    require_equal(
        given, features, "the input has ", given, f" features; the model takes {features}"
    )
    weights = constant(coefficients, "float32")
    scores = dot(rows, transpose(reshape(weights, shape=(count, features)), order=(1, 0)))
    return e.add(scores, constant(intercepts, "float32")) if intercepts else scores


@converter("ai.onnx.ml.LinearRegressor")
def linear_regression(
    x: Tensor,
    *,
    coefficients: Sequence[float] = (),
    intercepts: Sequence[float] = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Tensor:
    # Runtimes disagree on whether a lone score is transformed.
    require_choice(post_transform, _POST_TRANSFORMS if targets > 1 else ["NONE"], "post_transform")
    return _POST_TRANSFORMS[post_transform](_scores(x, coefficients, intercepts, targets))


@converter("ai.onnx.ml.LinearClassifier")
def linear_classification(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    classlabels_ints: Sequence[int] = (),
    intercepts: Sequence[float] = (),
    multi_class: int = 0,  # it only says how the model was trained
    post_transform: str = "NONE",
) -> tuple[Tensor, Tensor]:
    require_choice(post_transform, _POST_TRANSFORMS, "post_transform")
    if len(classlabels_ints) < 2 or len(intercepts) != len(classlabels_ints):
        found = f"it has {len(classlabels_ints)} classes and {len(intercepts)} intercepts"
        raise unsupported(f"{found}; each of at least two classes must have its own")
    scores = _scores(x, coefficients, intercepts, len(intercepts))
    best = squeeze(arg_extreme(scores, 1, "int64", largest=True), [1])
    labels = take(constant(classlabels_ints, "int64"), best, axis=0)
    return labels, _POST_TRANSFORMS[post_transform](scores)
