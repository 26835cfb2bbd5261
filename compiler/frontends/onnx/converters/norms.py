"""Normalisations and softmax."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import TensorProto

from .....ir.graph import FLOATS, Tensor
from .....ir.operator import normalize_axes, normalize_axis, number
from .....ir.symbolic import product
from ....ops import elementwise as e
from ....ops import reduction
from ....ops.arithmetic import affine
from ....ops.broadcasting import stretched_to
from ....ops.gathering import positions
from ....ops.movement import expand_dims, reshape
from ....ops.normalization import (
    batch_norm,
    by_group,
    instance_norm,
    inverse_root,
    layer_norm,
    per_channel,
    rms_norm,
    scale_channels,
    standardize_instances,
)
from ....ops.ranking import arg_extreme
from ....ops.reduction import mean, reduce, widened
from ....ops.requirements import require_rank
from ...common.operands import require_choice
from ...common.unsupported import unsupported
from ..contrib import declare
from ..registry import converter


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    """Return `x` in the precision that its statistics need, or in its own if that is higher."""
    require_choice(stash_type, (TensorProto.FLOAT, TensorProto.DOUBLE), "stash_type")
    return widened(x) if stash_type == TensorProto.FLOAT else e.cast(x, dtype="float64")


@converter("BatchNormalization")
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    centre: Tensor,
    variance: Tensor,
    *,
    output_count: int,
    epsilon: float = 1e-5,
    momentum: float = 0.9,  # bears only on training
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    # Before opset 14, it is the outputs of running statistics that ask for training.
    if training_mode or output_count > 1:
        raise unsupported("it is in training mode; export the model for inference")
    require_rank(x, 1)
    wide = widened(x if x.rank > 1 else expand_dims(x, [1]))
    named = {"scale": scale, "the bias": bias, "the mean": centre, "the variance": variance}
    scale, bias, centre, variance = (
        per_channel(values, wide, role, 1 if spatial else wide.rank - 1)
        for role, values in named.items()
    )
    result = batch_norm(wide, scale, bias, centre, variance, epsilon)
    return reshape(e.cast(result, dtype=x.dtype), shape=x.shape)


@converter("InstanceNormalization")
def instance_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    return instance_norm(x, scale, bias, epsilon)


@converter("GroupNormalization")
def group_normalization_scaled_by_group(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5
) -> Tensor:
    return reshape(instance_norm(by_group(x, num_groups), scale, bias, epsilon), shape=x.shape)


@converter("GroupNormalization", since=21)
def group_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = TensorProto.FLOAT,
) -> Tensor:
    standard = standardize_instances(by_group(_stashed(x, stash_type), num_groups), epsilon)
    return e.cast(scale_channels(reshape(standard, shape=x.shape), scale, bias), dtype=x.dtype)


@converter("LayerNormalization")
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    output_count: int,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = TensorProto.FLOAT,
) -> list[Tensor]:
    wide, axes = _stashed(x, stash_type), range(normalize_axis(axis, x.rank), x.rank)
    scale = stretched_to(scale, x.shape, "Scale")
    bias = bias and stretched_to(bias, x.shape, "B")
    results = [e.cast(layer_norm(wide, axes, scale, bias, epsilon), dtype=x.dtype)]
    if output_count > 1:
        centre = mean(wide, axes)
        centred = e.subtract(wide, centre)
        inverse = inverse_root(mean(e.multiply(centred, centred), axes), epsilon)
        dtype = "float32" if stash_type == TensorProto.FLOAT else "float64"
        results += [e.cast(centre, dtype=dtype), e.cast(inverse, dtype=dtype)]
    return results


# ONNX Runtime has these in the standard domain, in every opset.
_NORM_ATTRIBUTES = "axis:INT? epsilon:FLOAT? stash_type:INT?"
declare("LayerNormalization", "X:T Scale:V B:V?", _NORM_ATTRIBUTES, 3, T=FLOATS, V=FLOATS)
declare("SimplifiedLayerNormalization", "X:T scale:V", _NORM_ATTRIBUTES, 2, T=FLOATS, V=FLOATS)


@converter("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = TensorProto.FLOAT,
) -> list[Tensor]:
    result = rms_normalization(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    wide, axes = _stashed(x, stash_type), range(normalize_axis(axis, x.rank), x.rank)
    return [result, inverse_root(mean(e.multiply(wide, wide), axes), epsilon)]


@converter("RMSNormalization")
def rms_normalization(
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = TensorProto.FLOAT,
) -> Tensor:
    wide, axes = _stashed(x, stash_type), range(normalize_axis(axis, x.rank), x.rank)
    scale = stretched_to(scale, x.shape, "scale")
    return e.cast(rms_norm(wide, axes, scale, epsilon), dtype=scale.dtype)


@converter("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    """A row of zeros stays as it is."""
    require_choice(p, (1, 2), "p")
    wide, axes = widened(x), (normalize_axis(axis, x.rank),)
    total = reduce(e.absolute(wide) if p == 1 else e.multiply(wide, wide), axes=axes, reducer="sum")
    norm, zero = total if p == 1 else e.sqrt(total), number(0, wide.dtype)
    return e.cast(e.where(e.equal(norm, zero), zero, e.quotient(wide, norm)), dtype=x.dtype)


@converter("MeanVarianceNormalization")
def mean_variance_normalization(
    x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    wide, over = widened(x), normalize_axes(axes or range(x.rank), x.rank, "axes")
    centred = e.subtract(wide, mean(wide, over))
    spread = e.sqrt(mean(e.multiply(centred, centred), over))
    return e.cast(e.quotient(centred, affine(spread, 1, epsilon)), dtype=x.dtype)


@converter("Softmax", since=13)
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return reduction.softmax(x, axis=normalize_axis(axis, x.rank))


@converter("LogSoftmax", since=13)
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return reduction.log_softmax(x, normalize_axis(axis, x.rank))


@converter("Hardmax", since=13)
def hardmax(x: Tensor, *, axis: int = -1) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    if x.size == 0:
        return x
    first = arg_extreme(x, axis, "int64", largest=True)
    return e.cast(e.equal(positions(x.shape, axis), first), dtype=x.dtype)


def _joined_from(x: Tensor, axis: int) -> Tensor:
    """Before opset 13, a softmax takes all the axes from `axis` onward as one."""
    axis = normalize_axis(axis, x.rank)
    return reshape(x, shape=(*x.shape[:axis], product(x.shape[axis:])))


@converter("Softmax")
def softmax_from_axis(x: Tensor, *, axis: int = 1) -> Tensor:
    return reshape(softmax(_joined_from(x, axis)), shape=x.shape)


@converter("Hardmax")
def hardmax_from_axis(x: Tensor, *, axis: int = 1) -> Tensor:
    return reshape(hardmax(_joined_from(x, axis)), shape=x.shape)


@converter("LogSoftmax")
def log_softmax_from_axis(x: Tensor, *, axis: int = 1) -> Tensor:
    return reshape(log_softmax(_joined_from(x, axis)), shape=x.shape)
