"""Support vector machines, laid out as LIBSVM has them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, combinations

import numpy as np

from .....ir import limits
from .....ir.graph import Tensor, constant
from .....ir.operator import number
from .....runtime.errors import Error
from ....ops import elementwise as e
from ....ops.classification import couple_pairs
from ....ops.linear import dot
from ....ops.movement import expand_dims, squeeze, take
from ....ops.reduction import reduce, sum_of_squares
from ...common.operands import require_choice
from ..registry import converter
from ..scores import (
    as_float32,
    as_rows,
    best_label,
    both_classes,
    either_label,
    require_features,
    transformed,
)

_KERNELS = ("LINEAR", "POLY", "RBF", "SIGMOID")
_LEAST_PROBABILITY = 1e-7


def _float(value: float) -> Tensor:
    return number(value, "float32")


def _require_length(values: Sequence[float], length: int, name: str) -> None:
    if len(values) != length:
        raise Error(f"{name} has {len(values)} elements; it must have {length}")


def _kernel(
    x: Tensor,
    vectors: Sequence[float],
    count: int,
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
) -> Tensor:
    """Return the kernel function of each row with each of `count` vectors."""
    require_choice(kernel_type, _KERNELS, "kernel_type")
    if not vectors or len(vectors) % count:
        raise Error(f"its vectors have {len(vectors)} elements; they must divide among {count}")
    parameters = kernel_params or (0, 0, 0)
    _require_length(parameters, 3, "kernel_params")
    gamma, offset, degree = parameters
    rows = as_rows(as_float32(x))
    require_features(rows, len(vectors) // count)
    columns = constant(np.array(vectors, np.float32).reshape(count, -1).T.copy())
    if kernel_type == "RBF":
        # As a matmul, the distance would lose its digits to features that are far from 0.
        distances = sum_of_squares(e.subtract(expand_dims(rows, [2]), columns), (1,))
        return e.exp(e.multiply(squeeze(distances, [1]), _float(-gamma)))
    products = dot(rows, columns)
    if kernel_type == "LINEAR":
        return products
    shifted = e.add(e.multiply(products, _float(gamma)), _float(offset))
    if kernel_type == "SIGMOID":
        return e.tanh(shifted)
    if degree in (2, 3):
        square = e.multiply(shifted, shifted)
        return square if degree == 2 else e.multiply(square, shifted)
    return e.float_power(shifted, _float(degree))


@converter("ai.onnx.ml.SVMRegressor")
def support_vector_regression(
    x: Tensor,
    *,
    coefficients: Sequence[float] = (),
    kernel_params: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",  # ONNX Runtime applies none
    rho: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
) -> Tensor:
    _require_length(rho, 1, "rho")
    if n_supports > 0:
        _require_length(coefficients, n_supports, "coefficients")
        kernels = _kernel(x, support_vectors, n_supports, kernel_type, kernel_params)
        score = dot(kernels, constant(np.array(coefficients, np.float32)[:, None]))
    else:
        score = _kernel(x, coefficients, 1)
    score = e.add(score, _float(rho[0]))
    return e.where(e.less(_float(0), score), _float(1), _float(-1)) if one_class else score


@converter("ai.onnx.ml.SVMClassifier")
def support_vector_classification(
    x: Tensor,
    *,
    classlabels_ints: Sequence[int] = (),
    coefficients: Sequence[float] = (),
    kernel_params: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    rho: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
) -> tuple[Tensor, Tensor]:
    labels, classes = classlabels_ints, len(classlabels_ints)
    if classes < 2:
        raise Error(f"it has {classes} class labels; it must have at least two")
    if not any(vectors_per_class):
        label, scores = _one_against_rest(x, coefficients, rho, labels)
        return label, transformed(scores, post_transform)
    _require_length(vectors_per_class, classes, "vectors_per_class")
    if min(vectors_per_class) < 0:
        raise Error(f"vectors_per_class holds {min(vectors_per_class)}; none may be negative")
    _require_length(rho, classes * (classes - 1) // 2, "rho")
    kernels = _kernel(x, support_vectors, sum(vectors_per_class), kernel_type, kernel_params)
    decisions = dot(kernels, _pair_coefficients(coefficients, vectors_per_class))
    decisions = e.add(decisions, constant(rho, "float32"))
    label = best_label(_votes(decisions, classes), labels)
    if prob_a or prob_b:
        probabilities = _probabilities(decisions, prob_a, prob_b, classes)
        return label, transformed(probabilities, post_transform)
    if classes == 2:
        return label, both_classes(decisions, post_transform, post_transform != "NONE")
    return label, transformed(decisions, post_transform)


def _one_against_rest(
    x: Tensor, coefficients: Sequence[float], rho: Sequence[float], labels: Sequence[int]
) -> tuple[Tensor, Tensor]:
    if not rho:
        raise Error("the attribute rho is missing; it must hold the intercept")
    scores = e.add(_kernel(x, coefficients, len(labels)), _float(rho[0]))
    label = best_label(scores, labels)
    if len(labels) > 2:
        return label, scores
    # ONNX Runtime takes the second of two classes whenever either score is high.
    best = reduce(scores, axes=(1,), reducer="max")
    is_high = e.less_equal(_float(0.5), best) if min(coefficients) >= 0 else e.less(_float(0), best)
    is_second = e.equal(expand_dims(label, [1]), number(labels[1], "int64"))
    return either_label(e.logical_or(is_high, is_second), labels), scores


def _pair_coefficients(coefficients: Sequence[float], counts: Sequence[int]) -> Tensor:
    """Return `[vectors, pairs]`. The file has, for each vector, a number for each other class."""
    classes, vectors = len(counts), sum(counts)
    _require_length(coefficients, (classes - 1) * vectors, "coefficients")
    pairs = classes * (classes - 1) // 2
    if (size := pairs * max(vectors, classes)) > limits.MAX_TABLE_ELEMENTS:
        found = f"its pairs of classes make a table of {size:,} coefficients"
        raise limits.past_limit(found, limits.MAX_TABLE_ELEMENTS, "use fewer classes")
    listed = np.array(coefficients, np.float32).reshape(classes - 1, vectors)
    spans = [slice(end - n, end) for end, n in zip(accumulate(counts), counts, strict=True)]
    table = np.zeros((vectors, pairs), np.float32)
    for pair, (first, second) in enumerate(combinations(range(classes), 2)):
        table[spans[first], pair] = listed[second - 1, spans[first]]
        table[spans[second], pair] = listed[first, spans[second]]
    return constant(table)


def _by_classes(values: Tensor, classes: int) -> Tensor:
    """Return `[rows, K, K]`, with each pair's value on both sides of the diagonal."""
    pairs = np.zeros((classes, classes), np.int64)
    pairs[np.triu_indices(classes, 1)] = np.arange(classes * (classes - 1) // 2)
    return take(values, constant(pairs + pairs.T), axis=1)


def _against_each(first_wins: Tensor, classes: int) -> Tensor:
    """Return `[rows, K, K]`: each class's share of its pair with each other, and 0 with itself."""
    is_second = np.tri(classes, k=-1, dtype=np.float32)
    signed = e.multiply(_by_classes(first_wins, classes), constant(is_second.T - is_second))
    return e.add(signed, constant(is_second))


def _votes(decisions: Tensor, classes: int) -> Tensor:
    wins = _against_each(as_float32(e.less(_float(0), decisions)), classes)
    return squeeze(reduce(wins, axes=(2,), reducer="sum"), [2])


def _probabilities(
    decisions: Tensor, slopes: Sequence[float], offsets: Sequence[float], classes: int
) -> Tensor:
    """Platt's sigmoid gives a probability for each pair, and the pairs are then coupled."""
    for name, values in ("prob_a", slopes), ("prob_b", offsets):
        _require_length(values, classes * (classes - 1) // 2, name)
    scaled = e.multiply(decisions, constant(slopes, "float32"))
    first = e.sigmoid(e.negative(e.add(scaled, constant(offsets, "float32"))))
    first = e.minimum(e.maximum(first, _float(_LEAST_PROBABILITY)), _float(1 - _LEAST_PROBABILITY))
    wins = _against_each(first, classes)
    losses = e.subtract(constant(1 - np.eye(classes), "float32"), wins)
    is_diagonal = constant(np.eye(classes, dtype=bool))
    off_diagonal = e.negative(e.multiply(wins, losses))
    return couple_pairs(e.where(is_diagonal, sum_of_squares(losses, (2,)), off_diagonal))
