"""Activation functions, and dropout."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from .....ir.graph import FLOATS, Tensor
from .....ir.operator import number
from ....ops import activations, arithmetic
from ....ops import elementwise as e
from ....ops.activations import below_zero, rounded_once
from ....ops.arithmetic import affine
from ....ops.guards import guard
from ....ops.movement import broadcast_to
from ....ops.reduction import widened
from ....ops.requirements import as_scalar, require_broadcasts
from ...common.operands import require_choice
from ...common.unsupported import unsupported
from ..registry import converter

converter("Elu")(activations.elu)
converter("HardSwish")(activations.hard_swish)
converter("Mish")(activations.mish)
converter("Softplus")(activations.softplus)
converter("Softsign")(activations.softsign)
converter("Relu")(e.relu)
converter("Sigmoid")(e.sigmoid)
converter("Tanh")(e.tanh)


@converter("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return activations.leaky_relu(x, slope=alpha)


@converter("PRelu")
def parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    require_broadcasts(slope, x.shape, "slope")
    return activations.prelu(x, slope)


@converter("ThresholdedRelu")
@rounded_once
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return e.where(e.less(number(alpha, x.dtype), x), x, number(0, x.dtype))


@converter("Selu")
@rounded_once
def selu(
    x: Tensor, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875
) -> Tensor:
    return affine(activations.elu(x, alpha=alpha), gamma, 0)


@converter("Celu")
@rounded_once
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return below_zero(x, affine(e.exp(e.quotient(x, number(alpha, x.dtype))), alpha, -alpha))


@converter("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    require_choice(approximate, ("none", "tanh"), "approximate")
    return arithmetic.gelu(x, approximate == "tanh")


@converter("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return activations.hard_sigmoid(x, slope=alpha, offset=beta)


@converter("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return activations.swish(x, slope=alpha)


@converter("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    wide = widened(x) if x.dtype in FLOATS else e.cast(x, dtype="float64")
    zero, low, high = (number(value, wide.dtype) for value in (0, -lambd, lambd))
    upper = e.where(e.less(high, wide), affine(wide, 1, -bias), zero)
    return e.cast(e.where(e.less(wide, low), affine(wide, 1, bias), upper), dtype=x.dtype)


_LARGEST_FLOAT = float(np.finfo(np.float32).max)


@converter("Clip")
@rounded_once
def clip_to_attributes(
    x: Tensor, *, min: float = -_LARGEST_FLOAT, max: float = _LARGEST_FLOAT
) -> Tensor:
    return arithmetic.clip(x, min, max)


@converter("Clip", since=11)
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    """A bound that is left out is the dtype's furthest finite number."""
    if x.dtype == "float16":  # which may be carried in float32, and be beyond its own range
        bounds = (bound and widened(bound) for bound in (low, high))
        return e.cast(clip(widened(x), *bounds), dtype=x.dtype)
    limits = ml_dtypes.finfo(x.dtype) if x.dtype in FLOATS else np.iinfo(x.dtype)  # type: ignore[no-untyped-call]
    x = e.maximum(x, as_scalar(low, "min") if low else number(limits.min, x.dtype))
    return e.minimum(x, as_scalar(high, "max") if high else number(limits.max, x.dtype))


@converter("Dropout")
def dropout_with_numeric_mask(x: Tensor, *, ratio: float = 0.5) -> tuple[Tensor, Tensor]:
    return x, broadcast_to(number(1, x.dtype), shape=x.shape)


@converter("Dropout", since=10)
def dropout_with_attribute(x: Tensor, *, ratio: float = 0.5) -> tuple[Tensor, Tensor]:
    return dropout(x)


@converter("Dropout", since=12)
def dropout(
    x: Tensor, ratio: Tensor | None = None, training_mode: Tensor | None = None, *, seed: int = 0
) -> tuple[Tensor, Tensor]:
    """Training is refused, unless it drops nothing: now if that can be told, or else by the run."""
    mask = broadcast_to(number(True, "bool"), shape=x.shape)
    mode = as_scalar(training_mode, "training_mode") if training_mode else number(False, "bool")
    share = as_scalar(ratio, "ratio") if ratio else number(0.5, "float32")
    if any(operand.data is not None and operand.data == 0 for operand in (mode, share)):
        return x, mask
    if mode.data is not None and share.data is not None:
        raise unsupported("training_mode is on; export the model for inference")
    drops = e.logical_and(mode, e.cast(share, dtype="bool"))
    message = ("training is not supported, but training_mode is on with a ratio of ",)
    return guard(x, drops, share, message=message), guard(mask, drops, share, message=message)
