"""Keeps the weights of matmuls and lookups as narrow as the model has them, ahead of folding."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...ir.graph import HALVES, Graph, Node, Tensor
from ...ir.operator import Kind
from ...ir.problems import MIN_BLOCK
from ..ops import elementwise as e
from ..ops.linear import dot
from ..ops.movement import reshape, take, transpose
from ..ops.narrow import Array, NarrowMatrix, decode, fits_four_bits, narrow_dot, narrow_rows
from ..ops.quantized import BYTES, dequantize
from .rewriting import Rule, repeat, rewrite

# Anything smaller lies in the L1 cache as float32, and would only pay for decoding.
MIN_ELEMENTS = 4096
# Rows are padded to this, so that integer activations come in whole groups, unless that adds
# too large a share.
_ROW_MULTIPLE = 32
_MOST_PADDING = 1 / 16
# Shorter rows of a table would grow by too much, with their padding and a scale for each.
_MIN_TABLE_ROW = 64


def keep_weights_narrow(graph: Graph) -> Graph:
    return rewrite(rewrite(graph, _look_up_dequantized(graph)), _keep_narrow)


def _look_up_dequantized(graph: Graph) -> Rule:
    """A table that is also dequantised whole, for a tied head, is read in that form by both."""

    def rule(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
        lookup = inputs[0].made_by(take) if node.operator is dequantize else None
        if lookup is None or not all(x.data is not None and x.rank == 0 for x in inputs[1:]):
            return None
        table, indices = lookup.inputs
        if table.data is None or table not in graph.readers:
            return None
        if not any(reader.operator is dequantize for reader in graph.readers[table]):
            return None
        return take(dequantize(table, *inputs[1:]), indices, **lookup.attributes)

    return rule


def _keep_narrow(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
    is_product = node.operator is dot and inputs[0].dtype == "float32" and not _is_qdq(*inputs)
    if is_product and (found := _matrix(inputs[1], is_transposed=True)):
        product = narrow_dot(inputs[0], *found.tensors(), format=found.format)
        return reshape(product, shape=node.output.shape)
    if node.operator is take and inputs[1].data is None and _is_large(inputs[0]):
        return _rows(inputs[0], inputs[1], node.attributes["axis"])
    return None


def _is_large(x: Tensor) -> bool:
    return isinstance(x.size, int) and x.size >= MIN_ELEMENTS


def _is_qdq(*operands: Tensor) -> bool:
    """Those become an exact integer matmul."""
    return all(_behind_views(x).made_by(dequantize) for x in operands)


def _behind_views(x: Tensor) -> Tensor:
    while x.node and x.node.operator.kind is Kind.VIEW and x.node.inputs:
        x = x.node.inputs[0]
    return x


def _rows(table: Tensor, indices: Tensor, axis: int) -> Tensor | None:
    """Return a lookup that widens only what it reads, or None if there is nothing to save."""
    if (cast := table.made_by(e.cast)) and cast.inputs[0].data is None:
        rows = _rows(cast.inputs[0], indices, axis)
        return rows and e.cast(rows, dtype=table.dtype)
    if found := _table(table, axis):
        rows = e.cast(
            narrow_rows(indices, *found.tensors(), format=found.format), dtype=table.dtype
        )
        return transpose(rows, order=(indices.rank, *range(indices.rank))) if axis else rows
    if table.node is None or not table.node.inputs:
        return None
    node, source = table.node, table.node.inputs[0]
    if node.operator is reshape and axis == 0 and source.shape[:1] == table.shape[:1]:
        rows = _rows(source, indices, axis)
        return rows and reshape(rows, shape=(*indices.shape, *table.shape[1:]))
    is_widening = node.operator is dequantize or (cast and source.dtype in (*HALVES, *BYTES))
    arrays = [_widened_constant(x) for x in node.inputs]
    if not is_widening or source.shape != table.shape or any(x is None for x in arrays):
        return None

    def taken(x: Tensor) -> Tensor:
        x = reshape(x, shape=(1,) * (table.rank - x.rank) + x.shape)
        if x.shape[axis] == table.shape[axis]:
            return _rows(x, indices, axis) or take(x, indices, axis=axis)
        return reshape(x, shape=(*x.shape[:axis], *(1,) * indices.rank, *x.shape[axis + 1 :]))

    result: Tensor = repeat(node, [taken(x) for x in node.inputs])
    return result


def _table(x: Tensor, axis: int) -> NarrowMatrix | None:
    """Return the narrow matrix whose rows lie along `axis` of `x`."""
    if x.rank != 2:
        return None
    length = x.shape[1 - axis]
    is_short = isinstance(length, int) and length < _MIN_TABLE_ROW
    if x.data is None:
        return None if is_short and x.made_by(dequantize) else _matrix(x, is_transposed=axis == 1)
    if is_short or x.dtype not in BYTES or not _is_large(x) or not fits_four_bits(x.data):
        return None
    codes = _oriented(x.data, is_transposed=axis == 1)
    return _by_row(codes, np.ones((1, 1), np.float16), np.zeros((1, 1), codes.dtype))


def _matrix(x: Tensor, is_transposed: bool) -> NarrowMatrix | None:
    """Return the narrow form of `x`, or of its transpose, looking through views and widening."""
    if not _is_large(x) or x.dtype == "float64":
        return None
    while _is_matrix(x) and x.node:
        source, operator = x.node.inputs[0] if x.node.inputs else x, x.node.operator
        if operator is decode:
            return None if is_transposed else NarrowMatrix.read_by(x.node, x.node.inputs)
        if operator is dequantize:
            return _of_integers(x.node, is_transposed)
        if operator is transpose:
            is_transposed ^= x.node.attributes["order"][-1] != x.rank - 1
        elif operator is reshape and source.shape[-2:] == x.shape[-2:]:
            pass
        elif operator is e.cast and x.dtype in HALVES and _is_decoded(source):
            pass  # a product of halves may as well have the weights unrounded
        elif operator is not e.cast or x.dtype != "float32" or source.dtype not in HALVES:
            return None
        x = source
    if _is_matrix(x) and x.data is not None and x.dtype in HALVES:
        return NarrowMatrix.of_floats(_oriented(x.data, is_transposed))
    return None


def _is_decoded(x: Tensor) -> bool:
    return _behind_views(x).made_by(decode) is not None


def _is_matrix(x: Tensor) -> bool:
    return x.rank >= 2 and set(x.shape[:-2]) <= {1}


def _oriented(array: Array, is_transposed: bool) -> Array:
    matrix = array.reshape((1, 1, *array.shape)[-2:])
    return matrix.T if is_transposed else matrix


def _of_integers(node: Node, is_transposed: bool) -> NarrowMatrix | None:
    arrays = [_widened_constant(x) for x in node.inputs]
    known = [_oriented(array, is_transposed) for array in arrays if array is not None]
    if len(known) < 3 or node.inputs[0].dtype not in BYTES or node.output.dtype == "float64":
        return None
    codes, scale, zero = known
    if scale.shape[1] > 1 or zero.shape[1] > 1 or codes.size != node.output.size:
        return None
    return _by_row(codes, scale, zero)


def _by_row(codes: Array, scale: Array, zero: Array) -> NarrowMatrix:
    """With one scale for the tensor or for each of its N channels, a row is a single block."""
    n, k = codes.shape
    scales, zeros = (np.broadcast_to(x, (n, 1)) for x in (scale, zero))
    padding = -k % _ROW_MULTIPLE
    if padding > k * _MOST_PADDING:
        padding = -k % MIN_BLOCK
    return NarrowMatrix.of_integers(codes, scales, zeros, k + padding)


def _widened_constant(x: Tensor) -> Array | None:
    cast = x.made_by(e.cast)
    return cast.inputs[0].data if cast and cast.inputs[0].dtype == "float16" else x.data
