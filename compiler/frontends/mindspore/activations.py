"""The activations that take no parameter, and so may also be fused into a node."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from ....ir.graph import Tensor
from ....ir.operator import number
from ...ops import activations
from ...ops import elementwise as e
from ...ops.arithmetic import affine, clip
from ..common.unsupported import unsupported
from .schema import Activation

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _sign(x: Tensor) -> Tensor:
    zero, one = number(0, x.dtype), number(1, x.dtype)
    return e.where(e.less(zero, x), one, activations.below_zero(x, e.negative(one)))


_PLAIN: Mapping[int, Callable[[Tensor], Tensor]] = {
    Activation.NO_ACTIVATION: lambda x: x,
    Activation.LINEAR: lambda x: x,
    Activation.ABS: e.absolute,
    Activation.HSIGMOID: activations.hard_sigmoid,
    Activation.HSWISH: activations.hard_swish,
    Activation.RELU: e.relu,
    Activation.RELU1: lambda x: clip(x, -1, 1),
    Activation.RELU6: lambda x: e.minimum(e.relu(x), number(6, x.dtype)),
    Activation.SELU: lambda x: affine(activations.elu(x, alpha=_SELU_ALPHA), _SELU_SCALE, 0),
    Activation.SIGMOID: e.sigmoid,
    Activation.SIGN: _sign,
    Activation.SOFTPLUS: activations.softplus,
    Activation.SOFTSIGN: activations.softsign,
    Activation.SWISH: activations.swish,
    Activation.TANH: e.tanh,
}


def activated(x: Tensor, activation: int) -> Tensor:
    if activation not in _PLAIN:
        names = {member.value: member.name for member in Activation}
        found = f"the activation is {names.get(activation, f'number {activation}')}"
        raise unsupported(f"{found}; here it must be one of {', '.join(names[n] for n in _PLAIN)}")
    return _PLAIN[activation](x)
