"""Matmul, and other linear algebra."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .....ir.builder import current_builder
from .....ir.graph import HALVES, INTEGERS, Tensor
from .....ir.operator import number
from ....ops import elementwise as e
from ....ops import linear
from ....ops.arithmetic import affine
from ....ops.broadcasting import stretched_to
from ....ops.determinant import determinant
from ....ops.einsum import einsum
from ....ops.gathering import positions
from ....ops.movement import expand_dims, squeeze, transpose
from ....ops.reduction import softmax, widened
from ....ops.requirements import require_rank
from ...common.unsupported import unsupported
from ..reading import read_dtype
from ..registry import converter


def with_vectors(multiply: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    """Apply a matmul, taking an operand of rank 1 as a row or a column."""
    require_rank(a, 1, "A")
    require_rank(b, 1, "B")
    if b.rank == 1:
        return squeeze(with_vectors(multiply, a, expand_dims(b, [1])), [-1])
    if a.rank == 1:
        return squeeze(multiply(expand_dims(a, [0]), b), [-2])
    return multiply(a, b)


@converter("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype in HALVES and (weights := _unrounded_weights(a)):
        return e.cast(matmul(weights, widened(b)), dtype=a.dtype)
    return with_vectors(linear.matmul, a, b)


def _unrounded_weights(x: Tensor) -> Tensor | None:
    """Return a softmax, masked or not, in float32, as the operator Attention keeps it."""
    mask = x.made_by(e.where)
    sides = mask.inputs[1:] if mask else (x,)
    if not any(side.made_by(softmax) for side in sides):
        return None
    wide = [
        softmax(widened(node.inputs[0]), **node.attributes)
        if (node := side.made_by(softmax))
        else widened(side)
        for side in sides
    ]
    return e.where(mask.inputs[0], *wide) if mask else wide[0]


@converter("Gemm")
def gemm_of_matrices(a: Tensor, b: Tensor, c: Tensor | None = None, **attributes: Any) -> Tensor:
    a = expand_dims(a, [0]) if a.rank == 1 else a  # as in ONNX Runtime
    if current_builder().open_ranks:  # more axes do no harm, unless a rank is being chosen
        require_rank(a, 2, "A", exact=True)
    return gemm(a, b, c, **attributes)


@converter("Gemm", since=29)
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Tensor:
    require_rank(b, 2, "B", exact=True)
    if a.dtype in INTEGERS and (alpha != 1 or beta not in (0, 1)):
        raise unsupported(f"alpha is {alpha} and beta is {beta}; with integers they must be 1")
    product = matmul(widened(_swapped(a) if trans_a else a), widened(_swapped(b) if trans_b else b))
    result = affine(product, alpha, 0)
    if c is not None and beta != 0:
        c = stretched_to(c, result.shape, "C")
        result = e.add(result, affine(widened(c), beta, 0))
    return e.cast(result, dtype=a.dtype)


@converter("Einsum")
def einstein_sum(*operands: Tensor, equation: str) -> Tensor:
    return einsum(equation, operands)


@converter("Det")
def det(x: Tensor) -> Tensor:
    return determinant(x)


@converter("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    require_rank(x, 2, exact=True)
    offsets = e.subtract(positions(x.shape, 1), positions(x.shape, 0))
    wanted = x.dtype if dtype is None else read_dtype(dtype, "the result")
    return e.cast(e.equal(offsets, number(k, "int64")), dtype=wanted)


def _swapped(x: Tensor) -> Tensor:
    axes = range(x.rank)
    return transpose(x, order=(*axes[:-2], *reversed(axes[-2:])))
