"""Convolutions and matmuls: on floats, on 8-bit weights alone, or wholly on integers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from .....ir.checks import require_equal, shape_text
from .....ir.graph import INTEGERS, Tensor, constant
from .....ir.operator import require_dtype
from .....ir.symbolic import ceil_div, maximum
from .....runtime.errors import Error
from ....ops import elementwise as e
from ....ops import qlinear
from ....ops.conv_transpose import convolve_transposed
from ....ops.movement import reshape, transpose
from ....ops.qlinear import Multiply, Product, QuantizedTensor, Zeros
from ....ops.quantized import BYTES
from ....ops.requirements import require_rank
from ...common.indices import extents
from ...common.operands import exactly
from ...common.unsupported import unsupported
from .. import int16
from ..model import Entry, Quantization
from ..registry import Takes, converter
from ..values import Value, from_accumulators, from_real
from .images import SAME, padded, window_of


@converter("CONV_2D", takes=Takes.VALUES)
def conv_2d(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    padding: int,
    stride_h: int,
    stride_w: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
    fused_activation_function: int,
    outputs: Sequence[Entry],
) -> Value:
    _, *size, depth = _filter_shape(x, weight)
    channels = x.tensor.shape[-1]
    groups = max(channels // depth, 1) if isinstance(channels, int) else 1
    window = window_of(size, (stride_h, stride_w), (dilation_h_factor, dilation_w_factor))
    multiply = partial(qlinear.convolve, padded(x.tensor, window, padding), groups)
    return _product(multiply, x, weight, 0, bias, outputs[0], fused_activation_function)


@converter("DEPTHWISE_CONV_2D", takes=Takes.VALUES)
def depthwise_conv_2d(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    padding: int,
    stride_h: int,
    stride_w: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
    fused_activation_function: int,
    outputs: Sequence[Entry],
) -> Value:
    """As in LiteRT, the shapes decide the multiplier: old converters wrote wrong options."""
    one, *size, filters = _filter_shape(x, weight)
    if one != 1:
        raise Error(f"the filter is {weight.tensor}; its first extent must be 1")
    channels = x.tensor.shape[-1]
    window = window_of(size, (stride_h, stride_w), (dilation_h_factor, dilation_w_factor))
    groups = channels if isinstance(channels, int) else filters
    multiply = partial(qlinear.convolve, padded(x.tensor, window, padding), groups)
    weight = _transposed(weight, (3, 1, 2, 0))
    return _product(multiply, x, weight, 0, bias, outputs[0], fused_activation_function)


@converter("TRANSPOSE_CONV", takes=Takes.VALUES)
def transpose_conv(
    shape: Value,
    weight: Value,
    x: Value,
    bias: Value | None = None,
    *,
    padding: int,
    stride_h: int,
    stride_w: int,
    fused_activation_function: int,
    outputs: Sequence[Entry],
) -> Value:
    filters, *size, _ = _filter_shape(x, weight)
    wanted = exactly(4, extents(shape.tensor, "the output shape"), "the output shape")
    window = window_of(size, (stride_h, stride_w))
    found = ("the output shape is ", *shape_text(wanted))
    require_equal(wanted[0], x.tensor.shape[0], *found, "; its batch must be the input's")
    require_equal(wanted[3], filters, *found, f"; it must have the filter's {filters} channels")
    before, after = [], []
    for old, new, k, step in zip(
        x.tensor.shape[1:], wanted[1:], size, window.strides, strict=False
    ):
        # What the convolution that this one undoes would add to the output.
        surplus = (ceil_div(new, step) - 1) * step + k - new if padding == SAME else 0
        before.append(maximum(surplus, 0) // 2)
        after.append((old - 1) * step + k - new - before[-1])
    window = replace(window, before=tuple(before), after=tuple(after))

    def multiply(image: Tensor, taps: Tensor, zeros: Zeros) -> Tensor:
        return convolve_transposed(image, taps, window, 1, zeros)

    return _product(multiply, x, weight, 0, bias, outputs[0], fused_activation_function)


@converter("FULLY_CONNECTED", takes=Takes.VALUES)
def fully_connected(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    weights_format: int = 0,
    keep_num_dims: bool = False,
    fused_activation_function: int = 0,
    outputs: Sequence[Entry],
) -> Value:
    if weights_format:
        raise unsupported("the weights are shuffled; convert the model with the default format")
    require_rank(weight.tensor, 2, "the weight", exact=True)

    def multiply(a: Tensor, b: Tensor, zeros: Zeros) -> Tensor:
        k = b.shape[0]
        if keep_num_dims and a.rank > 1:
            return qlinear.matmul(a, b, zeros)
        y = qlinear.matmul(reshape(a, shape=(a.size // k if k != 0 else 0, k)), b, zeros)
        return reshape(y, shape=y.shape[1:]) if keep_num_dims else y

    weight = _transposed(weight, (1, 0))
    return _product(multiply, x, weight, 1, bias, outputs[0], fused_activation_function)


@converter("BATCH_MATMUL", takes=Takes.VALUES)
def batch_matmul(
    a: Value, b: Value, *, adj_x: bool = False, adj_y: bool = False, outputs: Sequence[Entry]
) -> Value:
    def matrices(x: Value, is_transposed: bool) -> Value:
        require_rank(x.tensor, 2)
        *batch, rows, columns = range(x.tensor.rank)
        return _transposed(x, (*batch, columns, rows)) if is_transposed else x

    a, b = matrices(a, adj_x), matrices(b, adj_y)
    return _product(qlinear.matmul, a, b, b.tensor.rank - 1, None, outputs[0], 0)


def _filter_shape(x: Value, weight: Value) -> list[int]:
    require_rank(x.tensor, 4, exact=True)
    require_rank(weight.tensor, 4, "the filter", exact=True)
    fixed = [n for n in weight.tensor.shape if isinstance(n, int) and n > 0]
    if len(fixed) < 4:
        raise unsupported(f"the filter is {weight.tensor}; its extents must be fixed and positive")
    return fixed


def _transposed(x: Value, order: tuple[int, ...]) -> Value:
    quant = x.quant
    if quant and quant.per_channel:
        scale, zero = (
            p.reshape((1,) * (len(order) - p.ndim) + p.shape).transpose(order) if p.ndim else p
            for p in (quant.scale, quant.zero)
        )
        quant = Quantization(scale, zero)
    twin = x.twin and transpose(x.twin, order=order)
    return Value(transpose(x.tensor, order=order), quant, twin)


def _product(
    multiply: Multiply,
    x: Value,
    weight: Value,
    axis: int,
    bias: Value | None,
    output: Entry,
    activation: int,
) -> Value:
    """Return `act(x * weight + bias)`. The result's channels lie along `axis` of `weight`."""
    channels = weight.tensor.shape[axis]

    def by_channel(term: Tensor) -> Tensor:
        found = (f"the bias is {term}; it must have an element for each of ", channels, " channels")
        require_equal(term.size, channels, *found)
        return reshape(term, shape=(channels,))

    def finish(total: Tensor, term: Tensor | None) -> Value:
        return from_real(e.add(total, by_channel(term)) if term else total, output, activation)

    if not (x.quant and weight.quant):
        return finish(multiply(x.real, weight.real, None), bias.real if bias else None)
    along = (1,) * (weight.tensor.rank - weight.quant.scale.ndim) + weight.quant.scale.shape
    if x.quant.per_channel or weight.quant.scale.size != along[axis]:
        raise unsupported(
            "a scale differs along an axis that is summed; give the input one scale, and the "
            "weight one, or one for each output channel"
        )
    # A bias counts in steps of the two scales' product, whatever the file says of it.
    term = bias.tensor if bias else None
    if term:
        require_dtype(term, INTEGERS, "the bias of a quantised product")
    scale = constant(weight.quant.scale.reshape(-1, *(1,) * (len(along) - 1 - axis)))
    right = QuantizedTensor(weight.tensor, scale, constant(weight.quant.zero, weight.tensor.dtype))
    if int16.is_symmetric(x, output) and weight.dtype == "int8":
        parts = [Product(multiply, half, right, axis) for half in int16.bytes_of(x)]
        if all(part.fits() for part in parts):
            return int16.product(parts, term and by_channel(term), output, activation)
    if not all(dtype in BYTES for dtype in (x.tensor.dtype, weight.tensor.dtype)):
        # These sums may overflow int32, and float32 is far finer than their last step.
        scales = constant(x.quant.scale * weight.quant.scale.reshape(-1))
        term = term and e.multiply(e.cast(term, dtype="float32"), scales)
        return finish(multiply(x.real, weight.real, None), term)
    left = QuantizedTensor(x.levels, constant(x.quant.scale), x.zero)
    product = Product(multiply, left, right, axis)
    if output.dtype == "int32":
        product.require_fit()
        return finish(product.accumulate().stored, term and e.cast(term, dtype="int32"))
    return from_accumulators(product.accumulate(term and by_channel(term)), output, activation)
