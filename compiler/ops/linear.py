"""Matmul and attention."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...ir import scalar
from ...ir.checks import require_equal, shape_text
from ...ir.graph import FLOATS, INTEGERS, Tensor
from ...ir.operator import (
    Kind,
    Operator,
    common_dtype,
    compute,
    number,
    operator,
    reduce_axis,
    require_dtype,
)
from ...ir.problems import Attention, Matmul
from ...ir.symbolic import broadcast_indices
from ...ir.te import Scalar, TensorRef
from ...runtime.errors import Error
from .elementwise import (
    add,
    broadcast_shapes,
    cast,
    exp,
    is_nan,
    maximum,
    multiply,
    quotient,
    subtract,
    where,
)
from .reduction import reduce, softmax, widened


@operator(Kind.ANCHOR, problem=Matmul)
def dot(a: Tensor, b: Tensor) -> Tensor:
    """The matmul of operands that are already in their accumulator's dtype."""
    dtype = common_dtype(a, b)
    require_dtype(a, (*INTEGERS, "float32", "float64"))
    if min(a.rank, b.rank) < 2:
        raise Error(f"the operands are {a} and {b}; each must have a rank of at least 2")
    depth = require_equal(
        a.shape[-1],
        b.shape[-2],
        *("cannot multiply ", *shape_text(a.shape), " by ", *shape_text(b.shape)),
        "; the columns of the first must match the rows of the second",
    )

    def element(*at: Scalar) -> Scalar:
        *batch, row, column = at
        k = reduce_axis(depth)
        left = a[(*broadcast_indices(a.shape[:-2], batch), row, k)]
        right = b[(*broadcast_indices(b.shape[:-2], batch), k, column)]
        return scalar.reduce("sum", scalar.multiply(left, right), [k])

    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return compute((*batch, a.shape[-2], b.shape[-1]), dtype, element)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for ranks of at least 2. The leading axes broadcast."""
    dtype = common_dtype(a, b)
    return cast(dot(widened(a), widened(b)), dtype=dtype)


@dataclass(frozen=True)
class ScoreStep:
    """An element-wise operator of `count` operands, of which the scores are at `position`."""

    operator: Operator[..., Any]
    position: int
    count: int


def _attention_problem(
    result: TensorRef,
    query: TensorRef,
    key: TensorRef,
    value: TensorRef,
    *operands: TensorRef,
    **options: Any,
) -> Attention:
    products, scores = result.tagged("products"), result.tagged("scores")
    zero_nans = options.get("zero_nans", False)
    sinks = operands[-1] if options.get("has_sinks") else None
    return Attention(result, query, key, value, products, scores, zero_nans, sinks)


@operator(Kind.ANCHOR, problem=_attention_problem)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *operands: Tensor,
    scale: float,
    steps: tuple[ScoreStep, ...] | None = None,
    zero_nans: bool = False,
    has_sinks: bool = False,
) -> Tensor:
    """`softmax(scores) @ value`, where the scores are `scale * query @ key` after `steps`.

    The steps take their other operands from `operands` in turn; by default they add them.
    With `zero_nans`, weights that are NaN count as 0. With `has_sinks`, the last operand is for
    each row one more score, which has no value.
    """
    require_dtype(query, FLOATS)
    if steps is None:
        steps = (ScoreStep(add, 0, 2),) * (len(operands) - has_sinks)
    scores = attention_scores(query, key, operands, scale, steps)
    return dot(attention_weights(scores, operands[-1] if has_sinks else None, zero_nans), value)


def attention_scores(
    query: Tensor, key: Tensor, operands: Sequence[Tensor], scale: float, steps: Sequence[ScoreStep]
) -> Tensor:
    """The first half of an attention's definition, with the tags that its schedules look for."""
    scores = multiply(_tagged(dot(query, key), "products"), number(scale, query.dtype))
    return _tagged(after_steps(scores, steps, operands), "scores")


def after_steps(scores: Tensor, steps: Sequence[ScoreStep], operands: Sequence[Tensor]) -> Tensor:
    rest = iter(operands)
    for step in steps:
        scores = step.operator(
            *(scores if i == step.position else next(rest) for i in range(step.count))
        )
    return scores


def attention_weights(scores: Tensor, sinks: Tensor | None, zero_nans: bool) -> Tensor:
    axis = scores.rank - 1
    if sinks is None:
        weights = softmax(scores, axis=axis)
    else:
        peak = maximum(reduce(scores, axes=(axis,), reducer="max"), sinks)
        powers = exp(subtract(scores, peak))
        total = add(reduce(powers, axes=(axis,), reducer="sum"), exp(subtract(sinks, peak)))
        weights = quotient(powers, total)
    if zero_nans:
        weights = where(is_nan(weights), number(0, weights.dtype), weights)
    return weights


def _tagged(x: Tensor, tag: str) -> Tensor:
    return compute(x.shape, x.dtype, lambda *at: x[at], tag)
