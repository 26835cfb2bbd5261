"""Matrix products and attention."""

from __future__ import annotations

from ...runtime.errors import Error
from ...schedules.expressions import Scalar
from ...schedules.problems import Attention, Matmul
from ..checks import require_equal, shape_text
from ..graph import FLOATS, INTEGERS, Tensor
from . import scalar
from .definition import Kind, common_dtype, compute, number, operator, reduce_axis, require_dtype
from .elementwise import add, broadcast_indices, broadcast_shapes, cast, multiply
from .reduction import softmax, widened


@operator(Kind.ANCHOR, problem=Matmul)
def dot(a: Tensor, b: Tensor) -> Tensor:
    """The matrix product of operands that are already in their accumulator's dtype."""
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


@operator(Kind.ANCHOR, problem=Attention)
def attention(query: Tensor, key: Tensor, value: Tensor, *bias: Tensor, scale: float) -> Tensor:
    """`softmax(scale * query @ key + bias) @ value`, with at most one bias."""
    require_dtype(query, FLOATS)
    scores = multiply(dot(query, key), number(scale, query.dtype))
    if bias:
        scores = add(scores, *bias)
    return dot(softmax(scores, axis=scores.rank - 1), value)
