"""Normalisations and softmax."""

from __future__ import annotations

from typing import Annotated

from .....ir.graph import Tensor
from .....ir.operator import normalize_axes, normalize_axis, number
from .....ir.symbolic import Shape
from .....runtime.errors import Error
from ....ops import elementwise as e
from ....ops import normalization, reduction
from ....ops.normalization import inverse_root
from ....ops.reduction import widened
from ....ops.requirements import require_rank, require_shape
from ..enums import NormRegion, Op
from ..operands import Floats, Operand, tensor
from ..parameters import Activation, Float, Int, IntList, OutputQuant, Parameter, at_least, one_of
from ..products import activate
from ..quantization import requantized
from ..registry import Family, builds

Epsilon = Annotated[float, Parameter("float32", at_least(0))]


class Norms(Family):
    @builds(Op.BATCH_NORM, quantized=requantized)
    def batch_norm(
        self,
        x: Floats,
        scale: Floats,
        offset: Floats,
        mean: Floats,
        variance: Floats,
        *,
        epsilon: Epsilon = 0.0001,
        quant: OutputQuant = None,
    ) -> Tensor:
        """Return `(x - mean) / sqrt(variance + epsilon) * scale + offset`.

        The four vectors have an element for each position of the last axis.
        """
        data = tensor(x)
        require_rank(data, 1, "input x")
        scales, offsets, centres, variances = _of_shape(
            data.shape[-1:], scale=scale, offset=offset, mean=mean, variance=variance
        )
        y = normalization.batch_norm(widened(data), scales, offsets, centres, variances, epsilon)
        return e.cast(y, dtype=data.dtype)

    @builds(Op.INSTANCE_NORM, quantized=requantized)
    def instance_norm(
        self,
        x: Floats,
        scale: Floats,
        bias: Floats,
        *,
        epsilon: Epsilon = 0.0,
        quant: OutputQuant = None,
    ) -> Tensor:
        """Return `(x - mean) / sqrt(variance + epsilon) * scale + bias`, over axes 2 and up.

        `x` is `[N, C, ...]`, with its channels first, and `scale` and `bias` are `[C]`.
        """
        return normalization.instance_norm(tensor(x), tensor(scale), tensor(bias), epsilon)

    @builds(Op.LAYER_NORM, quantized=requantized)
    def layer_norm(
        self,
        x: Floats,
        gamma: Floats,
        beta: Floats,
        *,
        begin_norm_axis: Annotated[int, Parameter("int64", at_least(1))] = 1,
        epsilon: Epsilon = 1e-07,
        begin_param_axis: Int = 1,
        quant: OutputQuant = None,
    ) -> Tensor:
        """Return `(x - mean) / sqrt(variance + epsilon) * gamma + beta`.

        The statistics are over the axes from `begin_norm_axis` on, and `gamma` and `beta` have the
        shape of those axes. `begin_param_axis` must be an axis, and has no effect.
        """
        data = tensor(x)
        if begin_norm_axis >= data.rank:
            found = f"parameter begin_norm_axis is {begin_norm_axis} for {data}"
            raise Error(f"{found}; it must be at least 1 and less than the rank")
        normalize_axis(begin_param_axis, data.rank, "parameter begin_param_axis")
        factor, term = _of_shape(data.shape[begin_norm_axis:], gamma=gamma, beta=beta)
        axes = range(begin_norm_axis, data.rank)
        return normalization.layer_norm(data, axes, factor, term, epsilon)

    @builds(Op.L2_NORMALIZE, quantized=requantized)
    def l2_normalize(
        self,
        x: Floats,
        *,
        axis: IntList | None = None,
        epsilon: Epsilon = 1e-06,
        activation_type: Activation = 0,
        quant: OutputQuant = None,
    ) -> Tensor:
        """Return `act(x / sqrt(maximum(sum(x * x, axis), epsilon)))`.

        Without `axis`, the sum is over all axes.
        """
        wide = widened(tensor(x))
        axes = tuple(sorted(normalize_axes(axis or range(wide.rank), wide.rank)))
        total = e.maximum(reduction.sum_of_squares(wide, axes), number(epsilon, wide.dtype))
        y = e.multiply(wide, inverse_root(total))
        return e.cast(activate(y, activation_type), dtype=tensor(x).dtype)

    @builds(Op.LRN, quantized=requantized)
    def lrn(
        self,
        x: Floats,
        *,
        depth_radius: Annotated[int, Parameter("int64", at_least(0))] = 0,
        bias: Float = 0.0,
        alpha: Float = 0.0,
        beta: Float = 0.0,
        norm_region: Annotated[int, Parameter("int32", one_of(*NormRegion))] = 0,
        quant: OutputQuant = None,
    ) -> Tensor:
        """Return `x * (bias + alpha * s) ** -beta`.

        `s` is the sum of the squares within `depth_radius` positions along the last axis. `alpha`
        is not divided by their number.
        """
        return normalization.local_response(tensor(x), depth_radius, bias, alpha, beta)

    @builds(Op.SOFTMAX, quantized=requantized)
    def softmax(self, x: Floats, *, axis: Int = -1, quant: OutputQuant = None) -> Tensor:
        """Return `exp(x) / sum(exp(x), axis)`, without overflow."""
        return reduction.softmax(tensor(x), axis=normalize_axis(axis, tensor(x).rank))

    @builds(Op.LOG_SOFTMAX, quantized=requantized)
    def log_softmax(self, x: Floats, *, axis: Int = 0, quant: OutputQuant = None) -> Tensor:
        """Return `x - log(sum(exp(x), axis))`, without overflow. The default axis is the first."""
        return reduction.log_softmax(tensor(x), normalize_axis(axis, tensor(x).rank))


def _of_shape(shape: Shape, **operands: Operand) -> list[Tensor]:
    """Return operands that must all have this shape, in their accumulator's dtype."""
    for name, operand in operands.items():
        require_shape(tensor(operand), shape, f"input {name}")
    return [widened(tensor(operand)) for operand in operands.values()]
