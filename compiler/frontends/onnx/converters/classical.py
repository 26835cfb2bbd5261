"""The operators of the domain ai.onnx.ml that prepare features, and its linear models."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .....ir.checks import require_equal
from .....ir.graph import FLOATS, Tensor, constant
from .....ir.operator import number
from .....runtime.errors import Error
from ....ops import elementwise as e
from ....ops.classification import find_sorted
from ....ops.guards import fail_where, gather
from ....ops.linear import dot
from ....ops.movement import expand_dims, reshape, take, transpose
from ....ops.reduction import reduce, sum_of_squares
from ....ops.requirements import require_broadcasts
from ...common.operands import require_choice
from ...common.unsupported import unsupported
from ..registry import converter
from ..scores import POST_TRANSFORMS, as_float32, as_rows, best_label, require_features


def _by_feature(values: Sequence[float], x: Tensor, name: str) -> Tensor:
    if not values:
        raise Error(f"the attribute {name} is missing; it must hold one number, or one a feature")
    result = constant(values, x.dtype)
    require_broadcasts(result, x.shape, name)
    return result


@converter("ai.onnx.ml.ArrayFeatureExtractor")
def extract_features(x: Tensor, indices: Tensor) -> Tensor:
    return gather(as_rows(x) if x.rank < 2 else x, reshape(indices, shape=(indices.size,)), -1)


@converter("ai.onnx.ml.Binarizer")
def binarize(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    real = x if x.dtype in FLOATS else e.cast(x, dtype="float64")
    return e.cast(e.less(number(threshold, real.dtype), real), dtype=x.dtype)


@converter("ai.onnx.ml.Scaler")
def scale_features(
    x: Tensor, *, offset: Sequence[float] = (), scale: Sequence[float] = ()
) -> Tensor:
    real = x if x.dtype in FLOATS else as_float32(x)
    centred = e.subtract(real, _by_feature(offset, real, "offset"))
    return as_float32(e.multiply(centred, _by_feature(scale, real, "scale")))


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
    rows, axes = as_rows(as_float32(x)), (1,)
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
    return as_float32(matches)


@converter("ai.onnx.ml.LabelEncoder")
def encode_labels(
    x: Tensor,
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "",  # converters may write it beside numbers
    default_tensor: Tensor | None = None,
    keys_floats: Sequence[float] = (),
    keys_int64s: Sequence[int] = (),
    keys_tensor: Tensor | None = None,
    values_floats: Sequence[float] = (),
    values_int64s: Sequence[int] = (),
    values_tensor: Tensor | None = None,
) -> Tensor:
    """A key that is NaN matches any NaN. Of equal keys the first counts, as in ONNX Runtime."""
    keys = _listed(keys_tensor, keys_floats, keys_int64s)
    values = _listed(values_tensor, values_floats, values_int64s)
    if not len(keys) or len(keys) != len(values):
        found = f"it has {len(keys)} keys and {len(values)} values"
        raise Error(f"{found}; it must have as many of each, and at least one")
    if keys.dtype != x.dtype:
        raise Error(f"its keys are {keys.dtype} and the input is {x.dtype}; they must be the same")
    is_float = values.dtype.name in FLOATS
    default = _listed(default_tensor, [default_float] if is_float else [], [default_int64])
    if len(default) != 1:
        raise Error(f"default_tensor has {len(default)} elements; it must have one")
    keys, firsts = np.unique(keys, return_index=True)  # a NaN comes last
    flat = reshape(x, shape=(x.size,))
    positions = find_sorted(flat, constant(keys))
    if np.isnan(keys[-1]):
        positions = e.where(e.is_nan(flat), number(len(keys) - 1, "int64"), positions)
    table = constant(np.append(values[firsts], default.astype(values.dtype)))
    return reshape(take(table, positions, axis=0), shape=x.shape)


def _listed(tensor: Tensor | None, floats: Sequence[float], ints: Sequence[int]) -> NDArray[Any]:
    if tensor is not None and tensor.data is not None:
        return tensor.data.ravel()
    return np.array(floats, np.float32) if floats else np.array(ints, np.int64)


@converter("ai.onnx.ml.ZipMap")
def zip_map(
    x: Tensor, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[bytes] = ()
) -> Tensor:
    """Each map is a row, whose keys `class_labels.py` finds."""
    rows, count = as_rows(x), len(classlabels_strings or classlabels_int64s)
    columns = rows.shape[1]
    require_equal(columns, count, "the input has ", columns, f" columns for {count} labels")
    return rows


def _scores(
    x: Tensor, coefficients: Sequence[float], intercepts: Sequence[float], count: int
) -> Tensor:
    rows = as_rows(as_float32(x))
    if count < 1 or len(coefficients) % count or len(intercepts) not in (0, count):
        found = f"it has {len(coefficients)} coefficients and {len(intercepts)} intercepts"
        raise Error(f"{found}; they must divide among {count} scores")
    features = len(coefficients) // count
    require_features(rows, features)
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
    require_choice(post_transform, POST_TRANSFORMS if targets > 1 else ["NONE"], "post_transform")
    return POST_TRANSFORMS[post_transform](_scores(x, coefficients, intercepts, targets))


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
    require_choice(post_transform, POST_TRANSFORMS, "post_transform")
    if len(classlabels_ints) < 2 or len(intercepts) != len(classlabels_ints):
        found = f"it has {len(classlabels_ints)} classes and {len(intercepts)} intercepts"
        raise unsupported(f"{found}; each of at least two classes must have its own")
    scores = _scores(x, coefficients, intercepts, len(intercepts))
    return best_label(scores, classlabels_ints), POST_TRANSFORMS[post_transform](scores)
