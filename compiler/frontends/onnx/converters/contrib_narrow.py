"""ONNX Runtime's operators on weights that are quantised by block, to 2, 4 or 8 bits."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from .....ir.checks import require_at_most, require_equal
from .....ir.graph import Tensor, constant
from .....ir.operator import normalize_axis, number
from .....ir.problems import MIN_BLOCK, WeightFormat
from .....ir.symbolic import ceil_div
from .....runtime.errors import Error
from ....ops import elementwise as e
from ....ops import guards
from ....ops.bitwise import bitwise_and, shift
from ....ops.linear import matmul
from ....ops.movement import arange, expand_dims, narrow, replaced, reshape, take, transpose
from ....ops.narrow import Array, NarrowMatrix, unpacked
from ....ops.reduction import widened
from ....ops.requirements import require_rank, require_shape
from ...common.operands import require_choice
from ..contrib import contrib
from .contrib_fused import with_bias
from .linear import with_vectors
from .quantized import dequantize_linear

_INT8_ACCURACY = 4  # the `accuracy_level` that allows 8-bit activations


def _fields(x: Tensor, bits: int, count: int) -> Tensor:
    """Split the bytes along the last axis, lowest bits first, and keep the first `count` codes."""
    if x.data is not None:
        return constant(unpacked(x.data, bits)[..., :count])
    moved = shift(expand_dims(x, [x.rank]), constant(range(0, 8, bits), "uint8"), left=False)
    codes = bitwise_and(moved, number(2**bits - 1, "uint8"))
    shape = (*x.shape[:-1], x.shape[-1] * 8 // bits)
    return narrow(reshape(codes, shape=shape), x.rank - 1, 0, count)


def _as_rows(x: Tensor, rows: int, length: int, role: str) -> Tensor:
    """Older exporters wrote these operands flat."""
    require_equal(x.size, rows * length, f"{role} is {x}; it must hold {rows} rows of {length}")
    return reshape(x, shape=(rows, length))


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
            return self.by_group(
                e.quotient(arange(length=format.shape[1]), number(format.block, "int64"))
            )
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
        codes = np.zeros_like(unpacked(self.packed.data, bits))
        codes[:, : len(order)] = unpacked(self.packed.data, bits)[:, order]
        parts = [codes[:, i :: 8 // bits] << i * bits for i in range(8 // bits)]
        return replace(self, packed=constant(np.bitwise_or.reduce(parts)))


def _times_transpose(a: Tensor, weight: Tensor) -> Tensor:
    return with_vectors(matmul, widened(a), transpose(weight, order=(1, 0)))


@contrib(
    "MatMulNBits",
    "A:T B:uint8 scales:T zero_points:Z? g_idx:int32? bias:T?",
    "K:INT N:INT block_size:INT bits:INT? accuracy_level:INT? weight_prepacked:INT?",
    T=("float32", "float16", "bfloat16"),
    Z=("uint8", "float32", "float16", "bfloat16"),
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
    product = _grouped_product(a, blocks, groups) if groups else None
    return e.cast(with_bias(product or _times_transpose(a, blocks.decoded()), bias), dtype=a.dtype)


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
    T=("uint8",),
    I=("int32", "int64"),
    S=("float32", "float16", "bfloat16"),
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
    table = _packed_table(x, scales, zeros, bits, block_size, axis)
    rows = guards.gather(table, indices, normalize_axis(gather_axis, x.rank, "gather_axis"))
    return e.cast(rows, dtype=scales.dtype)


def _packed_table(
    x: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, block: int, axis: int
) -> Tensor:
    """Return as float32 a table whose codes and zeros are packed along their last axis."""
    if not isinstance(x.size, int):
        raise Error(f"data is {x}; its shape must be fixed")
    *outer, length = (int(extent) for extent in x.shape)  # type: ignore[arg-type]
    shape = (*outer, length * 8 // bits)
    counts = replaced(shape, axis, -(-shape[axis] // block))
    require_shape(scales, counts, "scales")
    if zeros:
        require_shape(zeros, (*counts[:-1], ceil_div(counts[-1] * bits, 8)), "zero_points")
        zeros = _fields(zeros, bits, counts[-1])
    if x.rank == 2 and axis == 1 and x.size:
        return _Blocks(x, scales, zeros, WeightFormat((shape[0], shape[1]), bits, block)).decoded()
    zeros = zeros or number(2 ** (bits - 1), "uint8", counts)
    codes = _fields(x, bits, shape[-1])
    return dequantize_linear(codes, widened(scales), zeros, axis=axis, block_size=block)
