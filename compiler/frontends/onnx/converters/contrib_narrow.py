"""ONNX Runtime's operators on weights that are quantised by block, to 2, 4 or 8 bits."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto

from .....ir.checks import require_at_most, require_equal
from .....ir.graph import Tensor, constant
from .....ir.operator import normalize_axis, number
from .....ir.problems import MIN_BLOCK, WeightFormat
from .....ir.symbolic import Extent, ceil_div
from .....runtime.errors import Error
from ....ops import elementwise as e
from ....ops import guards
from ....ops.bitwise import bitwise_and, shift
from ....ops.linear import matmul
from ....ops.movement import (
    arange,
    broadcast_to,
    expand_dims,
    narrow,
    replaced,
    reshape,
    take,
    transpose,
)
from ....ops.narrow import Array, NarrowMatrix, unpacked
from ....ops.quantized import BYTES
from ....ops.reduction import widened
from ....ops.requirements import require_rank, require_shape
from ...common.operands import require_choice
from ..contrib import contrib
from ..four_bits import has_four_bits
from .contrib_fused import with_bias
from .linear import with_vectors
from .quantized import dequantize_linear

_INT8_ACCURACY = 4  # the `accuracy_level` that allows 8-bit activations
_FLOATS = ("float32", "float16", "bfloat16")
_FP4 = tuple(sign * size / 12 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3))
# Quantiles of a normal distribution, from the QLoRA paper.
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_CODEBOOKS = {0: _FP4, 1: _NF4}  # by `quant_type`


def _fields(x: Tensor, bits: int, count: Extent) -> Tensor:
    """Split the bytes along the last axis, lowest bits first, and keep the first `count` codes."""
    if x.data is not None:
        return narrow(constant(unpacked(x.data, bits)), x.rank - 1, 0, count)
    moved = shift(expand_dims(x, [x.rank]), constant(range(0, 8, bits), "uint8"), left=False)
    codes = bitwise_and(moved, number(2**bits - 1, "uint8"))
    shape = (*x.shape[:-1], x.shape[-1] * (8 // bits))
    return narrow(reshape(codes, shape=shape), x.rank - 1, 0, count)


def _as_rows(x: Tensor, rows: int, length: int, role: str) -> Tensor:
    """Older exporters wrote these operands flat."""
    require_equal(x.size, rows * length, f"{role} is {x}; it must hold {rows} rows of {length}")
    return reshape(x, shape=(rows, length))


def _block_numbers(length: int, block: int) -> Tensor:
    return e.quotient(arange(length=length), number(block, "int64"))


def _require_positive(**attributes: int) -> None:
    for name, value in attributes.items():
        require_at_most(1, value, f"{name} is {value}; it must be positive")


@dataclass(frozen=True)
class _Blocks:
    """A matrix whose rows are packed into bytes, with a scale and a zero for each block."""

    packed: Tensor
    scales: Tensor
    zeros: Tensor | None
    format: WeightFormat

    def decoded(self) -> Tensor:
        """Return float32 `[N, K]`, which stays narrow if the operands are constants."""
        packed, scales, format = self.packed.data, self.scales.data, self.format
        zeros = self.zeros.data if self.zeros else None
        is_variable = packed is None or scales is None or (self.zeros and zeros is None)
        if is_variable or format.block % MIN_BLOCK:
            return self.by_group(_block_numbers(format.shape[1], format.block))
        assert packed is not None and scales is not None
        if format.bits > 2:
            return NarrowMatrix.of_packed(packed, scales, zeros, format).decoded()
        # Stored in 4 bits. Where the zero is the middle code, it still is.
        wider = replace(format, bits=4)
        codes = unpacked(packed, 2) + (wider.midpoint - format.midpoint if zeros is None else 0)
        return NarrowMatrix.of_codes(codes, scales, zeros, wider).decoded()

    def by_group(self, groups: Tensor) -> Tensor:
        """Return float32 `[N, K]`, given which scale and zero each column has."""
        codes = _fields(self.packed, self.format.bits, self.format.shape[1])
        zeros = number(self.format.midpoint, "float32")
        if self.zeros:
            zeros = guards.gather(e.cast(self.zeros, dtype="float32"), groups, 1)
        steps = e.subtract(e.cast(codes, dtype="float32"), zeros)
        return e.multiply(steps, guards.gather(widened(self.scales), groups, 1))

    def with_columns(self, order: Array) -> _Blocks:
        assert self.packed.data is not None
        bits = self.format.bits
        codes = unpacked(self.packed.data, bits)
        codes = codes[:, np.pad(order, (0, codes.shape[1] - len(order)))]
        parts = [codes[:, i :: 8 // bits] << i * bits for i in range(8 // bits)]
        return replace(self, packed=constant(np.bitwise_or.reduce(parts)))


def _times_transpose(a: Tensor, weight: Tensor) -> Tensor:
    return with_vectors(matmul, widened(a), transpose(weight, order=(1, 0)))


@contrib(
    "MatMulNBits",
    "A:T B:uint8 scales:T zero_points:Z? g_idx:int32? bias:T?",
    "K:INT N:INT block_size:INT bits:INT? accuracy_level:INT? weight_prepacked:INT?",
    T=_FLOATS,
    Z=("uint8", *_FLOATS),
)
def matmul_nbits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    k: int,
    n: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    require_choice(bits, (2, 4, 8), "bits")
    require_choice(weight_prepacked, (0,), "weight_prepacked")
    _require_positive(K=k, N=n, block_size=block_size)
    if block_size * bits % 8:
        raise Error(f"block_size is {block_size}; codes of {bits} bits must fill whole bytes")
    require_rank(a, 1, "A")
    require_shape(a, (*a.shape[:-1], k), "A")
    count = -(-k // block_size)
    if zeros and zeros.dtype == "uint8":
        zeros = _fields(_as_rows(zeros, n, -(-count * bits // 8), "zero_points"), bits, count)
    blocks = _Blocks(
        _as_rows(b, n, count * block_size * bits // 8, "B"),
        _as_rows(scales, n, count, "scales"),
        _as_rows(zeros, n, count, "zero_points") if zeros else None,
        WeightFormat(
            (n, k), bits, block_size, allows_integer_activations=accuracy_level == _INT8_ACCURACY
        ),
    )
    y = _grouped_product(a, blocks, groups) if groups else _times_transpose(a, blocks.decoded())
    return e.cast(with_bias(y, bias), dtype=a.dtype)


def _grouped_product(a: Tensor, blocks: _Blocks, groups: Tensor) -> Tensor:
    """GPTQ quantises columns out of order. Sorted by group, they are ordinary blocks again."""
    k, block = blocks.format.shape[1], blocks.format.block
    if groups.shape != (k + -k % block,):
        require_shape(groups, (k,), "g_idx")
    groups = narrow(groups, 0, 0, k)
    if groups.data is not None and blocks.packed.data is not None:
        order, in_order = np.argsort(groups.data, kind="stable"), np.arange(k) // block
        if np.array_equal(groups.data, in_order):
            return _times_transpose(a, blocks.decoded())
        if np.array_equal(groups.data[order], in_order):
            sorted_a = take(a, constant(order), axis=a.rank - 1)
            return _times_transpose(sorted_a, blocks.with_columns(order).decoded())
    return _times_transpose(a, blocks.by_group(groups))


@contrib(
    "GatherBlockQuantized",
    "data:T indices:I scales:S zero_points:T?",
    "bits:INT? block_size:INT? gather_axis:INT? quantize_axis:INT?",
    T=BYTES,
    I=("int32", "int64"),
    S=_FLOATS,
)
def gather_block_quantized(
    x: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """An index out of range is an error, as for Gather, where ONNX Runtime gives zeros."""
    require_choice(bits, (2, 4, 8), "bits")
    _require_positive(block_size=block_size)
    axis = normalize_axis(quantize_axis, x.rank, "quantize_axis")
    if has_four_bits(x) != has_four_bits(zeros or x) or (
        x.dtype == "int8" and not has_four_bits(x)
    ):
        raise Error("data and zero_points must both be int4, both uint4 or both uint8")
    if has_four_bits(x):
        table = dequantize_linear(
            x, scales, zeros, axis=axis, block_size=block_size, output_dtype=TensorProto.FLOAT
        )
    else:
        table = _packed_table(x, scales, zeros, bits, block_size, axis)
    rows = guards.gather(table, indices, normalize_axis(gather_axis, x.rank, "gather_axis"))
    return e.cast(rows, dtype=scales.dtype)


def _packed_table(
    x: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, block: int, axis: int
) -> Tensor:
    """Return as float32 a table whose codes and zeros are packed along their last axis."""
    shape = (*x.shape[:-1], x.shape[-1] * (8 // bits))
    counts = replaced(shape, axis, ceil_div(shape[axis], block))
    require_shape(scales, counts, "scales")
    if zeros:
        require_shape(zeros, (*counts[:-1], ceil_div(counts[-1] * bits, 8)), "zero_points")
        zeros = _fields(zeros, bits, counts[-1])
    if x.data is not None and x.data.size and (x.rank, axis) == (2, 1):
        n, k = len(x.data), x.data.shape[1] * 8 // bits
        format = WeightFormat((n, k), bits, min(block, k + -k % MIN_BLOCK))
        return _Blocks(x, scales, zeros, format).decoded()
    zeros = zeros or broadcast_to(number(2 ** (bits - 1), "uint8"), shape=counts)
    codes = _fields(x, bits, shape[-1])
    return dequantize_linear(
        codes, scales, zeros, axis=axis, block_size=block, output_dtype=TensorProto.FLOAT
    )


@contrib(
    "MatMulBnb4",
    "A:T B:uint8 absmax:T",
    "K:INT N:INT block_size:INT quant_type:INT training_mode:INT? transB:INT?",
    T=_FLOATS,
)
def matmul_bnb4(
    a: Tensor,
    b: Tensor,
    absmax: Tensor,
    *,
    k: int,
    n: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    trans_b: int = 1,
) -> Tensor:
    """The matrix is quantised flat, so a block may run across rows. High nibbles come first."""
    require_choice(quant_type, _CODEBOOKS, "quant_type")
    _require_positive(K=k, N=n, block_size=block_size)
    b = _as_rows(b, -(-n * k // 2), 1, "B")
    scales = reshape(_as_rows(absmax, -(-n * k // block_size), 1, "absmax"), shape=(absmax.size,))
    codebook, block = _CODEBOOKS[quant_type], math.gcd(k, block_size)
    if b.data is not None and scales.data is not None and block % MIN_BLOCK == 0:
        packed = (b.data >> 4 | b.data << 4).reshape(n, -1)
        by_row = scales.data[np.arange(0, n * k, block) // block_size].reshape(n, -1)
        format = WeightFormat((n, k), 4, block, codebook)
        weight = NarrowMatrix.of_packed(packed, by_row, None, format).decoded()
    else:
        pairs = bitwise_and(shift(b, constant([4, 0], "uint8"), left=False), number(15, "uint8"))
        codes = narrow(reshape(pairs, shape=(pairs.size,)), 0, 0, n * k)
        levels = take(constant(codebook, "float32"), e.cast(codes, dtype="int64"), axis=0)
        factors = take(widened(scales), _block_numbers(n * k, block_size), axis=0)
        weight = reshape(e.multiply(levels, factors), shape=(n, k))
    product = _times_transpose(a, weight) if trans_b else with_vectors(matmul, widened(a), weight)
    return e.cast(product, dtype=a.dtype)
