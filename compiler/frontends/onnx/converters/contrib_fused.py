"""The activations, products and convolutions that ONNX Runtime's optimiser fuses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from .....ir.graph import FLOATS, Tensor
from .....runtime.errors import Error
from ....ops import elementwise as e
from ....ops.activations import swish
from ....ops.arithmetic import affine, gelu
from ....ops.broadcasting import stretched
from ....ops.movement import transpose
from ....ops.reduction import widened
from ....ops.requirements import require_rank, require_shape
from ...common.operands import require_choice
from ..contrib import WINDOW, contrib
from ..registry import OLDEST_OPSET, find_converter
from .convolution import conv
from .linear import gemm, matmul

# The standard operators that can be fused, each with its attributes in order.
_ACTIVATIONS = {
    "Clip": ("min", "max"),
    "Elu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "HardSwish": (),
    "LeakyRelu": ("alpha",),
    "Relu": (),
    "Selu": ("alpha", "gamma"),
    "Sigmoid": (),
    "Softplus": (),
    "Softsign": (),
    "Tanh": (),
    "ThresholdedRelu": ("alpha",),
}


def with_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    """Add any bias along the last axis, in float32 at least."""
    if bias is None:
        return widened(x)
    require_rank(x, 1)
    require_shape(bias, x.shape[-1:], "the bias")
    return e.add(widened(x), widened(bias))


@contrib("Gelu", "X:T", T=FLOATS)
@contrib("BiasGelu", "A:T B:T", T=FLOATS)
def bias_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return e.cast(gelu(with_bias(x, bias)), dtype=x.dtype)


@contrib("FastGelu", "X:T bias:T?", T=FLOATS)
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return e.cast(gelu(with_bias(x, bias), approximate=True), dtype=x.dtype)


@contrib("QuickGelu", "X:T", "alpha:FLOAT?", T=FLOATS)
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return swish(x, slope=alpha)


@contrib("TransposeMatMul", "A:T B:T", "alpha:FLOAT? transA:INT? transB:INT?", T=FLOATS)
@contrib(
    "FusedMatMul",
    "A:T B:T",
    "alpha:FLOAT? transA:INT? transB:INT? transBatchA:INT? transBatchB:INT?",
    T=FLOATS,
)
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
    trans_batch_a: int = 0,
    trans_batch_b: int = 0,
) -> Tensor:
    left = _transposed(widened(a), trans_a, trans_batch_a, "A")
    right = _transposed(widened(b), trans_b, trans_batch_b, "B")
    product = matmul(*stretched([left, right], kept=2))
    return e.cast(affine(product, alpha, 0), dtype=a.dtype)


def _transposed(x: Tensor, swaps: int, is_batch_inside: int, role: str) -> Tensor:
    order = list(range(x.rank))
    if is_batch_inside:
        require_rank(x, 3, f"with transBatch{role}, {role}")
        order = [*order[1:-1], 0, order[-1]]
    if swaps:
        order[-2:] = reversed(order[-2:])
    return transpose(x, order=tuple(order))


@contrib(
    "FusedGemm",
    "A:T B:T C:T?",
    "alpha:FLOAT? beta:FLOAT? transA:INT? transB:INT? activation:STRING? "
    "activation_alpha:FLOAT? activation_beta:FLOAT? activation_gamma:FLOAT?",
    T=FLOATS,
)
def fused_gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, activation: str = "", **attributes: Any
) -> Tensor:
    parameters = {
        name: attributes.pop(f"activation_{name}")
        for name in ("alpha", "beta", "gamma")
        if f"activation_{name}" in attributes
    }
    return _activated(gemm(a, b, c, **attributes), activation, parameters)


@contrib(
    "FusedConv",
    "X:T W:T B:T? Z:T?",
    f"{WINDOW} dilations:INTS? group:INT? kernel_shape:INTS? "
    "activation:STRING? activation_params:FLOATS?",
    T=FLOATS,
)
def fused_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Tensor:
    result = conv(x, weight, bias, **attributes)
    if residual is not None:
        require_shape(residual, result.shape, "Z")
        result = e.add(result, residual)
    names = _ACTIVATIONS.get(activation, ())
    if len(activation_params) < len(names):
        found = f"activation_params is {list(activation_params)}"
        raise Error(f"{found}; for {activation} it must hold {' and '.join(names)}")
    return _activated(result, activation, dict(zip(names, activation_params, strict=False)))


def _activated(x: Tensor, name: str, parameters: Mapping[str, float]) -> Tensor:
    if not name:
        return x
    require_choice(name, _ACTIVATIONS, "activation")
    convert = find_converter(name, OLDEST_OPSET)
    assert convert is not None
    attributes = {key: parameters[key] for key in _ACTIVATIONS[name] if key in parameters}
    (result,) = convert([x], attributes, 1)
    assert isinstance(result, Tensor)
    return result
