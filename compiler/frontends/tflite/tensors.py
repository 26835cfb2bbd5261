"""Decoding a stored tensor: its type, its quantisation and its elements, dense or sparse."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....ir.graph import NUMPY_DTYPES
from ....ir.limits import check_rank
from ..common.sparse import zeros_for
from .buffers import Buffers
from .flatbuffer import Slots, enum_names, schema, tables, union, vector
from .model import Blocks, Entry, Quantization, damaged

# Wider integers are indices, or biases, whose scale follows from those of their product.
_QUANTIZED = ("int8", "uint8", "int16")
# Newer than the `tflite` package: a kind of QuantizationDetails, and the positions of its fields.
_BLOCKWISE = 2
_SCALES, _ZERO_POINTS, _BLOCK_SIZE, _BLOCK_SHAPE = range(4)


def read_entry(tensor: Any, index: int, name: str, buffers: Buffers) -> Entry:
    role = f'tensor "{name}"'
    kind = enum_names("TensorType").get(tensor.Type(), f"type {tensor.Type()}").lower()
    stored = buffers.of(tensor, role)
    sizes, signature = (vector(tensor, field).tolist() for field in ("Shape", "ShapeSignature"))
    check_rank(len(sizes), role)
    extents = signature if len(signature) == len(sizes) and not stored.size else sizes
    shape = tuple(None if n < 0 else n for n in extents)
    dtype = "int8" if kind == "int4" and stored.size else kind
    parameters = tensor.Quantization()
    if dtype not in NUMPY_DTYPES:
        obstacle = f"{role} is {dtype}; the supported dtypes are {', '.join(NUMPY_DTYPES)}"
        return Entry(index, name, dtype, shape, obstacle=obstacle)
    if parameters and parameters.DetailsType() not in (0, _BLOCKWISE):
        obstacle = f"{role} is quantised in a custom way; quantise it by channel or by block"
        return Entry(index, name, dtype, shape, obstacle=obstacle)
    quant = int32_quant = None
    if parameters and dtype in _QUANTIZED:
        quant = _quantization(parameters, dtype, sizes, role)
    elif parameters and dtype == "int32" and parameters.ScaleLength() == 1 and not stored.size:
        int32_quant = _quantization(parameters, dtype, sizes, role)
    data = None
    if stored.size:
        if None in shape:
            raise damaged(f"{role} is a constant of the shape {sizes}")
        data = _elements(stored, kind, sizes, tensor.Sparsity(), role)
    elif 0 in shape and None not in shape:
        data = np.zeros(sizes, dtype)
    return Entry(
        index, name, dtype, shape, quant, data, tensor.IsVariable(), int32_quant=int32_quant
    )


def with_blocks(entry: Entry, tensor: Any, entries: Sequence[Entry]) -> Entry:
    """Give a weight that is quantised by block its scales, which are another of `entries`."""
    parameters, role = tensor.Quantization(), f'tensor "{entry.name}"'
    if entry.obstacle or not parameters or parameters.DetailsType() != _BLOCKWISE:
        return entry
    if (table := parameters.Details()) is None:
        raise damaged(f"{role} is quantised by block, and has no scales")
    details, data = Slots(table), entry.data
    size = details.number(_BLOCK_SIZE, "Int32")
    is_weight = data is not None and data.ndim > 0 and entry.dtype in ("int8", "uint8")
    if data is None or not is_weight or entry.is_state or (details.has(_BLOCK_SHAPE) and size < 1):
        remedy = "only a weight of 4 or 8 bits may be, with a block_size along its last axis"
        return replace(entry, obstacle=f"{role} is quantised by block; {remedy}")
    if size < 1:
        raise damaged(f"{role} has blocks of {size} elements")
    counts = (*data.shape[:-1], -(-data.shape[-1] // size))

    def by_block(field: int, kinds: str, what: str) -> NDArray[Any]:
        index = details.number(field, "Int32")
        array = entries[index].data if 0 <= index < len(entries) else None
        if array is None or array.size != math.prod(counts) or array.dtype.kind not in kinds:
            raise damaged(f"{role} lacks {what} for each of its {list(counts)} blocks")
        return array.reshape(counts)

    scales, zeros = by_block(_SCALES, "f", "a scale"), None
    if details.has(_ZERO_POINTS) and details.number(_ZERO_POINTS, "Int32") >= 0:
        zeros = by_block(_ZERO_POINTS, "iuf", "a zero point")
        zeros = zeros if zeros.dtype == data.dtype else zeros.astype(np.float32)
    return replace(entry, quant=None, blocks=Blocks(size, scales, zeros))


def _quantization(stored: Any, dtype: str, shape: Sequence[int], role: str) -> Quantization | None:
    scale, zero = vector(stored, "Scale"), vector(stored, "ZeroPoint").astype(np.int64)
    if not scale.any():
        return None
    limits = np.iinfo(dtype)
    if not np.all((scale >= 0) & np.isfinite(scale)):
        raise damaged(f"{role} has a scale that is negative or not finite")
    if zero.size not in (0, 1, scale.size) or np.any((zero < limits.min) | (zero > limits.max)):
        raise damaged(f"{role} has zero points that do not suit its {scale.size} scales or {dtype}")
    along: tuple[int, ...] = ()
    if scale.size > 1:
        axis = stored.QuantizedDimension()
        if not 0 <= axis < len(shape) or shape[axis] != scale.size:
            raise damaged(f"{role} has {scale.size} scales for axis {axis} of {list(shape)}")
        along = (scale.size, *(1,) * (len(shape) - 1 - axis))
    is_shared = len(set(zero.tolist())) <= 1
    zero = np.asarray(zero[:1].sum()) if is_shared else zero.reshape(along)
    return Quantization(scale.reshape(along), zero)


def _elements(
    stored: NDArray[np.uint8], kind: str, shape: Sequence[int], sparsity: Any, role: str
) -> NDArray[Any]:
    places = _sparse_places(sparsity, shape, 2 * stored.size, role) if sparsity else None
    count = math.prod(shape) if places is None else len(places)
    needed = -(-count // 2) if kind == "int4" else count * np.dtype(kind).itemsize
    if stored.size < needed:
        raise damaged(f"{role} ({kind}{list(shape)}) has {stored.size} bytes and needs {needed}")
    stored = stored[:needed]
    if kind == "int4":
        values = np.stack([stored << 4, stored], -1).view(np.int8).reshape(-1)[:count]
        values >>= 4
    else:
        values = stored != 0 if kind == "bool" else np.require(stored.view(kind), None, "A")
    if places is None:
        return np.asarray(values.reshape(shape))
    dense = zeros_for(values, shape, role)
    dense.reshape(-1)[places] = values
    return dense


def _sparse_places(sparsity: Any, shape: Sequence[int], most: int, role: str) -> NDArray[np.intp]:
    """Return the row-major place of each stored element, of which there are at `most` so many.

    The format is a tree with a level for each axis, and then one within each axis of a block.
    """
    order, blocked = (vector(sparsity, field).tolist() for field in ("TraversalOrder", "BlockMap"))
    levels = tables(sparsity, "DimMetadata")
    wrong = damaged(f"{role} is sparse, and its indices do not fit its shape {list(shape)}")
    if sorted(order) != list(range(len(shape) + len(blocked))) or len(levels) != len(order):
        raise wrong
    # Each path through the dense levels ends in an element, or in a segment of a sparse level.
    most += sum(len(_index_list(level, "ArraySegments")) for level in levels)
    paths = np.zeros((1, 0), np.int64)
    for level in levels:
        if level.Format() == schema().DimensionType.DENSE:
            if not 0 <= max(len(paths), 1) * level.DenseSize() <= most:
                raise wrong
            counts = np.full(len(paths), level.DenseSize())
            indices = np.tile(np.arange(level.DenseSize()), len(paths))
        else:
            ends, indices = (_index_list(level, name) for name in ("ArraySegments", "ArrayIndices"))
            counts = np.diff(ends)
            if len(counts) != len(paths) or counts.sum() != len(indices) or np.any(counts < 0):
                raise wrong
        paths = np.column_stack([np.repeat(paths, counts, axis=0), indices])
    at = [paths[:, order.index(axis)] for axis in range(len(shape))]
    for block, axis in enumerate(blocked, len(shape)):
        depth = order.index(block)
        at[axis] = at[axis] * levels[depth].DenseSize() + paths[:, depth]
    if any(np.any((i < 0) | (i >= n)) for i, n in zip(at, shape, strict=True)):
        raise wrong
    return np.asarray(np.ravel_multi_index(at, shape))


def _index_list(level: Any, field: str) -> NDArray[np.int64]:
    table = union(level, field, "SparseIndexVector")
    return vector(table, "Values").astype(np.int64) if table else np.empty(0, np.int64)
