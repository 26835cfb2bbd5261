"""Quantisation to 8 and 16 bits, and integer matmul and convolution."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from .....ir.checks import require_at_most
from .....ir.graph import FLOATS, Tensor
from .....ir.operator import normalize_axis, number
from .....ir.symbolic import ceil_div
from .....runtime.errors import Error
from ....ops import elementwise as e
from ....ops import qlinear, quantized
from ....ops.movement import expand_dims, narrow, pad, replaced, reshape
from ....ops.qlinear import Product, QuantizedTensor
from ....ops.reduction import reduce, widened
from ....ops.requirements import require_broadcasts, require_shape
from ....passes.narrow_weights import MIN_ELEMENTS
from ...common.weights import dequantized_blocks
from ..reading import read_dtype
from ..registry import converter
from .convolution import conv_filters, filter_window, from_core, to_core
from .linear import with_vectors


def along(x: Tensor, parameter: Tensor, axis: int, role: str) -> Tensor:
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
        offset = number(0, dtype) if zero is None else along(x, zero, axis, "the zero point")
        return operator(x, along(x, scale, axis, "the scale"), offset)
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
    if block_size > 0 and (weight := _narrow_weight(x, scale, zero, axis, block_size)):
        return e.cast(weight, dtype=dtype)
    scale = scale if dtype == scale.dtype else widened(scale)
    result = _apply(quantized.dequantize, x, scale, zero, x.dtype, axis, block_size)
    return e.cast(result, dtype=dtype)


def _narrow_weight(
    x: Tensor, scale: Tensor, zero: Tensor | None, axis: int, block: int
) -> Tensor | None:
    """Return float32, if the operands are well-formed constants that are worth keeping narrow."""
    if x.data is None or scale.data is None or (zero and zero.data is None):
        return None
    if x.dtype not in quantized.BYTES or x.data.size < MIN_ELEMENTS or scale.size == 1:
        return None
    axis = normalize_axis(axis, x.rank)
    counts = replaced(x.shape, axis, ceil_div(x.shape[axis], block))
    if scale.shape != counts or (zero and zero.shape != counts):
        return None
    return dequantized_blocks(x.data, scale.data, zero.data if zero else None, axis, block)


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
    """As `along`, but a parameter of a higher rank is lined up already."""
    if parameter.rank <= 1:
        return along(x, parameter, axis, role)
    require_broadcasts(parameter, x.shape, role)
    return parameter


def _single(parameter: Tensor, role: str) -> Tensor:
    if parameter.size != 1:
        raise Error(f"{role} is {parameter}; it must hold one number")
    return reshape(parameter, shape=())


def _quantized(x: Tensor, scale: Tensor, zero: Tensor) -> QuantizedTensor:
    return QuantizedTensor(x, e.cast(scale, dtype="float32"), zero)


def _requantized(total: QuantizedTensor, scale: Tensor, zero: Tensor) -> Tensor:
    scale = e.cast(_single(scale, "y_scale"), dtype="float32")
    return qlinear.requantize(total, scale, _single(zero, "y_zero_point"), "even")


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
    group: int = 1,
    **geometry: Any,
) -> Tensor:
    window = filter_window(x, weight, **geometry)
    zeros = _conv_zeros(x, x_zero, weight, weight_zero)
    filters = conv_filters(x, weight, window, group)
    return from_core(qlinear.convolve(window, group, to_core(x), filters, zeros))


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
    def accumulate(a: Tensor, b: Tensor) -> QuantizedTensor:
        rows, columns = _by_line(a, a_scale, -2, "a_scale"), _by_line(b, b_scale, -1, "b_scale")
        left = _quantized(a, rows, _zero(a, a_zero, -2, "a_zero_point"))
        right = _quantized(b, columns, _zero(b, b_zero, -1, "b_zero_point"))
        return Product(qlinear.matmul, left, right, b.rank - 1).accumulate()

    if min(a.rank, b.rank) == 1 and a_scale.size == b_scale.size == 1:
        # The vector's axis goes before the rescaling, since tuning records name that kernel.
        sums = with_vectors(lambda a, b: accumulate(a, b).stored, a, b)
        scales = (e.cast(reshape(x, shape=()), dtype="float32") for x in (a_scale, b_scale))
        total = QuantizedTensor(sums, e.multiply(*scales), number(0, sums.dtype))
        return _requantized(total, y_scale, y_zero)
    return with_vectors(lambda a, b: _requantized(accumulate(a, b), y_scale, y_zero), a, b)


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
    group: int = 1,
    **geometry: Any,
) -> Tensor:
    window = filter_window(x, weight, **geometry)
    x_zero, weight_zero = _conv_zeros(x, x_zero, weight, weight_zero)
    filters = conv_filters(x, weight, window, group)
    if bias is not None:
        require_shape(bias, filters.shape[:1], "B")
    left = _quantized(to_core(x), _single(x_scale, "x_scale"), x_zero)
    right = _quantized(filters, along(filters, weight_scale, 0, "w_scale"), weight_zero)
    total = Product(partial(qlinear.convolve, window, group), left, right, 0).accumulate(bias)
    return from_core(_requantized(total, y_scale, y_zero))


def _conv_zeros(
    x: Tensor, x_zero: Tensor | None, weight: Tensor, weight_zero: Tensor | None
) -> tuple[Tensor, Tensor]:
    left = number(0, x.dtype) if x_zero is None else _single(x_zero, "x_zero_point")
    if weight_zero is None:
        return left, number(0, weight.dtype)
    return left, along(weight, weight_zero, 0, "w_zero_point")
