"""Normalisations and softmax."""

from __future__ import annotations

from collections.abc import Sequence

from .....ir.graph import FLOATS, Tensor
from .....ir.operator import normalize_axes, normalize_axis, number, require_dtype
from .....ir.symbolic import Shape, product
from .....runtime.errors import Error
from ....ops import elementwise as e
from ....ops import normalization, reduction
from ....ops.movement import expand_dims, reshape
from ....ops.requirements import divided, require_broadcasts, require_rank
from ...common.operands import exactly, require_choice
from ..model import Operation
from ..registry import converter
from ..schema import NCHW


@converter("Softmax")
def softmax(x: Tensor, *, axis: Sequence[int]) -> Tensor:
    exactly(1, axis, "axis")
    return reduction.softmax(x, axis=normalize_axis(axis[0], x.rank))


@converter("LogSoftmax")
def log_softmax(x: Tensor, *, axis: int) -> Tensor:
    return reduction.log_softmax(x, normalize_axis(axis, x.rank))


@converter("FusedBatchNorm")
def fused_batch_norm(
    x: Tensor, scale: Tensor, offset: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float
) -> Tensor:
    require_rank(x, 1)
    scale, offset, mean, variance = _of_shape(x.shape[-1:], scale, offset, mean, variance)
    return normalization.batch_norm(x, scale, offset, mean, variance, epsilon)


@converter("BatchNorm")
def batch_norm(x: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float) -> Tensor:
    """Caffe's, which has no scale and no offset."""
    require_rank(x, 1)
    mean, variance = _of_shape(x.shape[-1:], mean, variance)
    return normalization.batch_norm(
        x, number(1, x.dtype), number(0, x.dtype), mean, variance, epsilon
    )


@converter("LayerNormFusion")
def layer_norm(
    x: Tensor,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    begin_norm_axis: int,
    begin_params_axis: int,
    epsilon: float,
) -> Tensor:
    require_dtype(x, FLOATS)
    axes = range(normalize_axis(begin_norm_axis, x.rank, "begin_norm_axis"), x.rank)
    if gamma is None:
        return reduction.standardize(x, axes, epsilon)
    shape = x.shape[normalize_axis(begin_params_axis, x.rank, "begin_params_axis") :]

    def aligned(values: Tensor) -> Tensor:
        if values.size == product(shape):
            return reshape(values, shape=shape)
        require_broadcasts(values, x.shape, "gamma or beta")
        return values

    return normalization.layer_norm(x, axes, aligned(gamma), beta and aligned(beta), epsilon)


@converter("InstanceNorm")
def instance_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float, operation: Operation
) -> Tensor:
    require_rank(x, 3)
    axis = _channel_axis(x, scale, operation)
    standard = reduction.standardize(x, [i for i in range(1, x.rank) if i != axis], epsilon)
    return _scaled(standard, axis, scale, bias)


@converter("GroupNormFusion")
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float, operation: Operation
) -> Tensor:
    require_rank(x, 3)
    axis = _channel_axis(x, scale, operation)
    if num_groups < 1:
        raise Error(f"num_groups is {num_groups}; it must be positive")
    each = divided(x.shape[axis], num_groups, "the number of channels")
    grouped = reshape(x, shape=(*x.shape[:axis], num_groups, each, *x.shape[axis + 1 :]))
    axes = [i for i in range(1, grouped.rank) if i != axis]
    standard = reshape(reduction.standardize(grouped, axes, epsilon), shape=x.shape)
    return _scaled(standard, axis, scale, bias)


def _channel_axis(x: Tensor, scale: Tensor, operation: Operation) -> int:
    """Converters have put these channels first or last. An image's format tag settles a tie."""
    fitting = [axis for axis in (1, x.rank - 1) if x.shape[axis] == scale.size]
    if len(fitting) == 1:
        return fitting[0]
    return 1 if x.rank != 4 or operation.inputs[0].format == NCHW else x.rank - 1


def _scaled(x: Tensor, axis: int, scale: Tensor, bias: Tensor) -> Tensor:
    vectors = _of_shape((x.shape[axis],), scale, bias)
    factor, term = (expand_dims(vector, range(1, x.rank - axis)) for vector in vectors)
    return e.add(e.multiply(x, factor), term)


def _of_shape(shape: Shape, *operands: Tensor) -> list[Tensor]:
    for operand in operands:
        require_dtype(operand, FLOATS, "a parameter")
    return [reshape(operand, shape=shape) for operand in operands]


@converter("L2NormalizeFusion")
def l2_normalize(x: Tensor, *, axis: Sequence[int], epsilon: float) -> Tensor:
    require_dtype(x, FLOATS)
    axes = tuple(sorted(normalize_axes(axis or range(x.rank), x.rank)))
    total = e.maximum(reduction.sum_of_squares(x, axes), number(epsilon, x.dtype))
    return e.quotient(x, e.sqrt(total))


@converter("LRN")
def lrn(
    x: Tensor, *, depth_radius: int, bias: float, alpha: float, beta: float, norm_region: str
) -> Tensor:
    require_choice(norm_region or "ACROSS_CHANNELS", ["ACROSS_CHANNELS"], "norm_region")
    return normalization.local_response(x, depth_radius, bias, alpha, beta)
