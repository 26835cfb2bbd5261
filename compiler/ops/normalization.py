"""Normalisations. Each takes operands that are already in their accumulator's dtype."""

from __future__ import annotations

from ...ir import scalar
from ...ir.graph import Tensor
from ...ir.operator import Kind, compute, number, operator, reduce_axis
from ...ir.symbolic import Extent, minimum
from ...ir.te import Scalar
from . import elementwise as e
from .arithmetic import affine
from .movement import expand_dims, pad
from .requirements import require_shape


def inverse_root(x: Tensor, epsilon: float = 0) -> Tensor:
    return e.quotient(number(1, x.dtype), e.sqrt(affine(x, 1, epsilon)))


def per_channel(values: Tensor, x: Tensor, role: str, axes: int = 1) -> Tensor:
    """Line up values with the `axes` axes of `x` that follow the batch, in the dtype of `x`."""
    require_shape(values, x.shape[1 : 1 + axes], role)
    return e.cast(expand_dims(values, range(axes, x.rank - 1)), dtype=x.dtype)


def scale_channels(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    """Return `x * scale + bias` for channels on axis 1."""
    return e.add(e.multiply(x, per_channel(scale, x, "scale")), per_channel(bias, x, "the bias"))


def batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, centre: Tensor, variance: Tensor, epsilon: float
) -> Tensor:
    """One product and one sum for each element, which fold into the weights that made `x`."""
    factor = e.quotient(scale, e.sqrt(affine(variance, 1, epsilon)))
    return e.add(e.multiply(x, factor), e.subtract(bias, e.multiply(centre, factor)))


@operator(Kind.ANCHOR)
def sliding_sum(x: Tensor, *, length: Extent) -> Tensor:
    """Sum each run of `length` elements along the last axis."""

    def element(*at: Scalar) -> Scalar:
        k = reduce_axis(length)
        return scalar.reduce("sum", x[(*at[:-1], at[-1] + k.var)], [k])

    return compute((*x.shape[:-1], x.shape[-1] - length + 1), x.dtype, element)


def local_response(x: Tensor, radius: int, bias: float, alpha: float, beta: float) -> Tensor:
    """Return `x * (bias + alpha * s) ** -beta`, where `s` sums the squares of nearby channels."""
    margins = (*(0,) * (x.rank - 1), minimum(radius, x.shape[-1]))
    squares = pad(e.multiply(x, x), before=margins, after=margins, mode="constant", value=0)
    base = affine(sliding_sum(squares, length=2 * margins[-1] + 1), alpha, bias)
    return e.multiply(x, e.float_power(base, number(-beta, x.dtype)))
