"""Quantisation to 8 and 16 bits, and integer products."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

from .....ir.checks import require_at_most
from .....ir.graph import FLOATS, Tensor
from .....ir.operator import normalize_axis, number
from .....ir.problems import Window
from .....ir.symbolic import ceil_div
from .....runtime.errors import Error
from ....ops import elementwise as e
from ....ops import quantized
from ....ops.movement import expand_dims, narrow, pad, replaced, reshape
from ....ops.reduction import reduce, widened
from ....ops.requirements import require_broadcasts, require_shape
from ..reading import read_dtype
from ..registry import converter
from .convolution import conv_filters, filter_window, from_core, to_core
from .linear import with_vectors


def _along(x: Tensor, parameter: Tensor, axis: int, role: str) -> Tensor:
    """Line up one number, or one for each position along `axis`, with `x`."""
    if parameter.size == 1 and parameter.rank <= 1:
        return reshape(parameter, shape=())
    axis = normalize_axis(axis, x.rank)
    require_shape(parameter, (x.shape[axis],), role)
    return reshape(parameter, shape=(*parameter.shape, *(1,) * (x.rank - 1 - axis)))


def _apply(
    operator: Callable[[Tensor, Tensor, Tensor], Tensor],
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    dtype: str,
    axis: int,
    block_size: int,
) -> Tensor:
    """Apply an operator with parameters by tensor, by axis or by block. `dtype` is the zero's."""
    if not block_size or scale.size == 1:
        offset = number(0, dtype) if zero is None else _along(x, zero, axis, "the zero point")
        return operator(x, _along(x, scale, axis, "the scale"), offset)
    require_at_most(1, block_size, f"block_size is {block_size}; it must not be negative")
    axis = normalize_axis(axis, x.rank)
    extent, nothing = x.shape[axis], (0,) * x.rank
    count = ceil_div(extent, block_size)

    def by_block(parameter: Tensor, role: str) -> Tensor:
        require_shape(parameter, replaced(x.shape, axis, count), role)
        return expand_dims(parameter, [axis + 1])

    spare = replaced(nothing, axis, -extent % block_size)
    whole = pad(x, before=nothing, after=spare, mode="constant", value=0)
    blocks = reshape(whole, shape=(*x.shape[:axis], count, block_size, *x.shape[axis + 1 :]))
    offset = number(0, dtype) if zero is None else by_block(zero, "the zero point")
    result = operator(blocks, by_block(scale, "the scale"), offset)
    return narrow(reshape(result, shape=whole.shape), axis, 0, extent)


@converter("QuantizeLinear")
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,  # bears only on 8-bit floats, which are refused
) -> Tensor:
    dtype = read_dtype(output_dtype, "output_dtype") if output_dtype else "uint8"
    if zero is not None and output_dtype and zero.dtype != dtype:
        raise Error(f"output_dtype is {dtype} and the zero point is {zero.dtype}; they must agree")
    divided_in = read_dtype(precision, "precision") if precision else scale.dtype
    if divided_in not in FLOATS:
        divided_in = "float64"  # which holds every int32
    x, scale = (e.cast(operand, dtype=divided_in) for operand in (x, scale))
    return _apply(quantized.quantize, x, scale, zero, dtype, axis, block_size)


@converter("DequantizeLinear")
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = read_dtype(output_dtype, "output_dtype") if output_dtype else scale.dtype
    scale = scale if dtype == scale.dtype else widened(scale)
    result = _apply(quantized.dequantize, x, scale, zero, x.dtype, axis, block_size)
    return e.cast(result, dtype=dtype)


@converter("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    zero, levels = number(0, x.dtype), number(255, x.dtype)

    def extreme(reducer: Literal["min", "max"]) -> Tensor:
        # By rows first, which threads can share.
        rows = reduce(x, axes=tuple(range(x.rank))[-1:], reducer=reducer)
        return reshape(reduce(rows, axes=tuple(range(x.rank)), reducer=reducer), shape=())

    low, high = e.minimum(extreme("min"), zero), e.maximum(extreme("max"), zero)
    # A tensor of zeros gets a scale of 1, as in ONNX Runtime.
    scale = e.where(
        e.equal(low, high), number(1, x.dtype), e.quotient(e.subtract(high, low), levels)
    )
    offset = quantized.quantize(e.negative(low), scale, number(0, "uint8"))
    return quantized.quantize(x, scale, offset), scale, offset


def _zero(x: Tensor, zero: Tensor | None, axis: int, role: str) -> Tensor:
    if zero is None:
        return number(0, x.dtype)
    return _by_line(x, zero, axis, role)


def _by_line(x: Tensor, parameter: Tensor, axis: int, role: str) -> Tensor:
    """As `_along`, but a parameter of a higher rank is lined up already."""
    if parameter.rank <= 1:
        return _along(x, parameter, axis, role)
    require_broadcasts(parameter, x.shape, role)
    return parameter


def _single(parameter: Tensor, role: str) -> Tensor:
    if parameter.size != 1:
        raise Error(f"{role} is {parameter}; it must hold one number")
    return reshape(parameter, shape=())


def _requantized(sums: Tensor, left: Tensor, right: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """The three scales are combined first, as in ONNX Runtime."""
    sums, left, right, scale = (
        e.cast(x, dtype="float32") for x in (sums, left, right, _single(scale, "y_scale"))
    )
    steps = e.multiply(sums, e.quotient(e.multiply(left, right), scale))
    return quantized.quantize(steps, number(1, "float32"), _single(zero, "y_zero_point"))


@converter("MatMulInteger")
def matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    def multiply(a: Tensor, b: Tensor) -> Tensor:
        left, right = _zero(a, a_zero, -2, "a_zero_point"), _zero(b, b_zero, -1, "b_zero_point")
        return quantized.integer_matmul(a, left, b, right)

    return with_vectors(multiply, a, b)


@converter("ConvInteger")
def conv_integer(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    window = filter_window(x, weight, kernel_shape, strides, dilations, pads, auto_pad)
    return from_core(_convolved(x, x_zero, weight, weight_zero, window, group))


@converter("QLinearMatMul")
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    sums = matmul_integer(a, b, a_zero, b_zero)
    if min(a.rank, b.rank) == 1:
        left, right = _single(a_scale, "a_scale"), _single(b_scale, "b_scale")
    else:
        left, right = _by_line(a, a_scale, -2, "a_scale"), _by_line(b, b_scale, -1, "b_scale")
    return _requantized(sums, left, right, y_scale, y_zero)


@converter("QLinearConv")
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    window = filter_window(x, weight, kernel_shape, strides, dilations, pads, auto_pad)
    sums = _convolved(x, x_zero, weight, weight_zero, window, group)
    if bias is not None:
        require_shape(bias, sums.shape[-1:], "B")
        sums = e.add(sums, bias)
    left, right = _single(x_scale, "x_scale"), _along(sums, weight_scale, -1, "w_scale")
    return from_core(_requantized(sums, left, right, y_scale, y_zero))


def _convolved(
    x: Tensor,
    x_zero: Tensor | None,
    weight: Tensor,
    weight_zero: Tensor | None,
    window: Window,
    group: int,
) -> Tensor:
    """Return the sums, channels last."""
    left = number(0, x.dtype) if x_zero is None else _single(x_zero, "x_zero_point")
    right = number(0, weight.dtype)
    if weight_zero is not None:
        right = _along(weight, weight_zero, 0, "w_zero_point")
    return quantized.integer_convolve(
        to_core(x), left, conv_filters(x, weight, window, group), right, window, group
    )
