"""Normalisations. Statistics are taken in float32 at least."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir import scalar
from ...ir.checks import require_at_most, require_equal
from ...ir.graph import Tensor
from ...ir.operator import Kind, compute, number, operator, reduce_axis
from ...ir.symbolic import Extent, minimum, product
from ...ir.te import Scalar
from . import elementwise as e
from .arithmetic import affine
from .movement import expand_dims, pad, reshape
from .reduction import mean, standardize, widened
from .requirements import require_rank, require_shape


def inverse_root(x: Tensor, epsilon: float = 0) -> Tensor:
    return e.quotient(number(1, x.dtype), e.sqrt(affine(x, 1, epsilon)))


def rsqrt(x: Tensor) -> Tensor:
    return e.cast(inverse_root(widened(x)), dtype=x.dtype)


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
    """A multiply and an add, which fold into the weights that made `x`. It widens nothing."""
    factor = e.quotient(scale, e.sqrt(affine(variance, 1, epsilon)))
    return e.add(e.multiply(x, factor), e.subtract(bias, e.multiply(centre, factor)))


def by_group(x: Tensor, groups: int) -> Tensor:
    """Return `[N, groups, everything else]`."""
    require_rank(x, 2)
    batch, channels, *image = x.shape
    message = (f"num_groups is {groups}; it must be positive and divide ", channels, " channels")
    require_equal(channels % groups if groups > 0 else 1, 0, *message)
    return reshape(x, shape=(batch, groups, channels // groups * product(image)))


def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    require_rank(x, 3)
    standard = standardize(widened(x), range(2, x.rank), epsilon)
    return e.cast(scale_channels(standard, scale, bias), dtype=x.dtype)


def layer_norm(
    x: Tensor, axes: Sequence[int], scale: Tensor, bias: Tensor | None, epsilon: float
) -> Tensor:
    wide = widened(x)
    y = e.multiply(standardize(wide, axes, epsilon), e.cast(scale, dtype=wide.dtype))
    return e.cast(e.add(y, e.cast(bias, dtype=wide.dtype)) if bias else y, dtype=x.dtype)


def rms_norm(x: Tensor, axes: Sequence[int], scale: Tensor, epsilon: float) -> Tensor:
    wide = widened(x)
    standard = e.multiply(wide, inverse_root(mean(e.multiply(wide, wide), axes), epsilon))
    return e.cast(e.multiply(standard, e.cast(scale, dtype=wide.dtype)), dtype=x.dtype)


@operator(Kind.ANCHOR)
def sliding_sum(x: Tensor, *, length: Extent) -> Tensor:
    """Sum each run of `length` elements along the last axis."""

    def element(*at: Scalar) -> Scalar:
        k = reduce_axis(length)
        return scalar.reduce("sum", x[(*at[:-1], at[-1] + k.var)], [k])

    return compute((*x.shape[:-1], x.shape[-1] - length + 1), x.dtype, element)


def local_response(x: Tensor, radius: int, bias: float, alpha: float, beta: float) -> Tensor:
    """Return `x * (bias + alpha * s) ** -beta`, where `s` sums the squares of nearby channels."""
    require_rank(x, 1)
    require_at_most(0, radius, f"the radius is {radius}; it must not be negative")
    dtype, x = x.dtype, widened(x)
    margins = (*(0,) * (x.rank - 1), minimum(radius, x.shape[-1]))
    squares = pad(e.multiply(x, x), before=margins, after=margins, mode="constant", value=0)
    base = affine(sliding_sum(squares, length=2 * margins[-1] + 1), alpha, bias)
    return e.cast(e.multiply(x, e.float_power(base, number(-beta, x.dtype))), dtype=dtype)
