"""Normalisations. Statistics are taken in float32 at least."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

from ...ir import scalar
from ...ir.checks import require_at_most, require_equal
from ...ir.graph import FLOATS, Tensor
from ...ir.operator import Kind, compute, number, operator, reduce_axis
from ...ir.symbolic import Extent, minimum, product
from ...ir.te import Scalar
from . import elementwise as e
from .arithmetic import affine
from .movement import broadcast_to, concat, expand_dims, pad, reshape, transpose
from .reduction import accumulator_dtype, mean, standardize, widened
from .requirements import require_rank, require_shape

# Between a convolution and its norm lie a bias, an activation and a few sums.
_MAX_SEARCHED = 64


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
    standard = standardize_instances(widened(x), epsilon)
    if view := standard.made_by(reshape):  # so that it cancels the one that undoes the groups
        (image,), groups = view.inputs, x.shape[1]
        factors = (
            _for_each_channel(per_channel(y, standard, role), groups, image.shape[1])
            for y, role in ((scale, "scale"), (bias, "the bias"))
        )
        scaled = scale_channels(image, *(reshape(y, shape=(image.shape[1],)) for y in factors))
        return reshape(e.cast(scaled, dtype=x.dtype), shape=x.shape)
    return e.cast(scale_channels(standard, scale, bias), dtype=x.dtype)


def standardize_instances(x: Tensor, epsilon: float) -> Tensor:
    """Standardise over the axes after the second, which may be groups of a feature map's channels.

    If that map will be channels last, statistics are taken by channel first, and it stays so.
    """
    view = x.made_by(reshape)
    image = view.inputs[0] if view else x
    if image.rank < 3 or image.shape[0] != x.shape[0] or x.dtype != accumulator_dtype(x.dtype):
        return standardize(x, range(2, x.rank), epsilon)
    (batch, channels, *pixels), groups = image.shape, x.shape[1]
    if (
        x.dtype not in FLOATS
        or groups == 0
        or channels % groups != 0
        or not _follows_transpose(image)
    ):
        return standardize(x, range(2, x.rank), epsilon)

    def group_mean(y: Tensor) -> Tensor:
        means = mean(y, range(2, image.rank))
        if groups == channels:
            return means
        means = mean(reshape(means, shape=(batch, groups, channels // groups)), [2])
        each = _for_each_channel(means, groups, channels)
        return reshape(each, shape=(batch, channels, *(1,) * len(pixels)))

    centre = group_mean(image)
    # Spelled in two ways, the difference is computed twice, which is quicker than to store it.
    deviation = e.add(image, e.negative(centre))
    factor = inverse_root(group_mean(e.multiply(deviation, deviation)), epsilon)
    return reshape(e.multiply(e.subtract(image, centre), factor), shape=x.shape)


def _for_each_channel(values: Tensor, groups: Extent, channels: Extent) -> Tensor:
    rows = reshape(values, shape=(values.size // groups, groups, 1))
    return broadcast_to(rows, shape=(*rows.shape[:2], channels // groups))


def _follows_transpose(x: Tensor) -> bool:
    """Say whether this comes from a change to channels first, by work that suits any layout."""
    pending = [x]
    for tensor in islice(pending, _MAX_SEARCHED):
        if (node := tensor.node) is None:
            continue
        if node.operator is transpose and node.attributes["order"][1:2] == (x.rank - 1,):
            return True
        if node.operator.kind is Kind.ELEMENTWISE or node.operator is concat:
            pending += (y for y in node.inputs if y.rank == x.rank)
    return False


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
