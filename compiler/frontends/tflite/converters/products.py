"""Convolutions and matrix products: on floats, on 8-bit weights alone, or wholly on integers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np

from .....ir.checks import require_equal, shape_text
from .....ir.graph import INTEGERS, Tensor, constant
from .....ir.operator import require_dtype
from .....ir.problems import Window
from .....ir.symbolic import ceil_div, maximum
from .....runtime.errors import Error
from ....ops import elementwise as e
from ....ops.conv_transpose import convolve_transposed
from ....ops.convolution import convolve
from ....ops.linear import matmul
from ....ops.movement import reshape, transpose
from ....ops.quantized import BYTES, integer_convolve, integer_matmul
from ....ops.requirements import require_rank
from ..model import Entry, Quantization, unsupported
from ..operands import exactly, extents
from ..registry import Takes, converter
from ..values import Value, from_real, from_steps
from .images import SAME, padded, window_of

# Given two tensors and, if they are 8-bit, their zero points.
Multiply: TypeAlias = Callable[[Tensor, Tensor, tuple[Tensor, Tensor] | None], Tensor]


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
    multiply = partial(_convolve, padded(x.tensor, window, padding), groups)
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
    multiply = partial(_convolve, padded(x.tensor, window, padding), groups)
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

    def multiply(image: Tensor, taps: Tensor, zeros: tuple[Tensor, Tensor] | None) -> Tensor:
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

    def multiply(a: Tensor, b: Tensor, zeros: tuple[Tensor, Tensor] | None) -> Tensor:
        depth = b.shape[0]
        if keep_num_dims and a.rank > 1:
            return _multiply(a, b, zeros)
        y = _multiply(reshape(a, shape=(a.size // depth if depth != 0 else 0, depth)), b, zeros)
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

    last = b.tensor.rank - 1
    return _product(_multiply, matrices(a, adj_x), matrices(b, adj_y), last, None, outputs[0], 0)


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


def _convolve(
    window: Window, groups: int, x: Tensor, weight: Tensor, zeros: tuple[Tensor, Tensor] | None
) -> Tensor:
    if zeros:
        return integer_convolve(x, zeros[0], weight, zeros[1], window, groups)
    return convolve(x, weight, window, groups)


def _multiply(a: Tensor, b: Tensor, zeros: tuple[Tensor, Tensor] | None) -> Tensor:
    return integer_matmul(a, zeros[0], b, zeros[1]) if zeros else matmul(a, b)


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

    def biased(total: Tensor, term: Tensor | None) -> Tensor:
        if term is None:
            return total
        channels = total.shape[-1]
        found = (f"the bias is {term}; it must have an element for each of ", channels, " channels")
        require_equal(term.size, channels, *found)
        return e.add(total, reshape(term, shape=(channels,)))

    if not (x.quant and weight.quant):
        total = multiply(x.real, weight.real, None)
        return from_real(biased(total, bias.real if bias else None), output, activation)
    along = (1,) * (weight.tensor.rank - weight.quant.scale.ndim) + weight.quant.scale.shape
    if x.quant.per_channel or weight.quant.scale.size != along[axis]:
        raise unsupported(
            "a scale differs along an axis that is summed; give the input one scale, and the "
            "weight one, or one for each output channel"
        )
    # A bias counts in these steps, whatever the file says of it.
    scales = x.quant.scale * weight.quant.scale.reshape(-1)
    if bias:
        require_dtype(bias.tensor, INTEGERS, "the bias of a quantised product")
    if not all(dtype in BYTES for dtype in (x.tensor.dtype, weight.tensor.dtype)):
        # Sums of 16-bit numbers overflow int32, and float32 is far finer than their last step.
        term = e.multiply(e.cast(bias.tensor, dtype="float32"), constant(scales)) if bias else None
        return from_real(biased(multiply(x.real, weight.real, None), term), output, activation)
    zeros = (x.zero, constant(weight.quant.zero, weight.tensor.dtype))
    sums = multiply(x.levels, weight.tensor, zeros)
    sums = biased(sums, e.cast(bias.tensor, dtype="int32") if bias else None)
    if output.dtype == "int32":
        return from_real(sums, output, activation)
    total = e.cast(sums, dtype="float32")
    if output.quant is None:
        return from_real(e.multiply(total, constant(scales)), output, activation)
    with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
        factors = constant(scales / output.quant.scale)
    return from_steps(e.multiply(total, factors), output, activation)
