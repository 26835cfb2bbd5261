"""Keeps the weights of matmuls and lookups as narrow as the model has them, ahead of folding."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...ir.graph import HALVES, Node, Tensor
from ...ir.operator import Kind
from ...ir.problems import WeightFormat
from ..ops import elementwise as e
from ..ops.linear import dot
from ..ops.movement import reshape, take, transpose
from ..ops.narrow import Array, NarrowMatrix, decode, narrow_dot, narrow_rows
from ..ops.quantized import BYTES, dequantize

# Anything smaller lies in the L1 cache as float32, and would only pay for decoding.
MIN_ELEMENTS = 4096
# Rows are padded to this, so that integer activations come in whole groups.
_ROW_MULTIPLE = 32


def keep_weights_narrow(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
    if node.operator is dot and inputs[0].dtype == "float32" and not _is_qdq(*inputs):
        weight = inputs[1]
        if found := _matrix(weight, is_transposed=True):
            product = narrow_dot(inputs[0], *found.tensors(), format=found.format)
            return reshape(product, shape=node.output.shape)
    is_lookup = node.operator is take and node.attributes["axis"] == 0 and inputs[0].rank == 2
    if is_lookup and inputs[0].data is None and (found := _matrix(inputs[0], is_transposed=False)):
        rows = narrow_rows(inputs[1], *found.tensors(), format=found.format)
        return e.cast(rows, dtype=node.output.dtype)
    return None


def _is_qdq(*operands: Tensor) -> bool:
    """Those become an exact integer matmul."""
    sources = []
    for x in operands:
        while x.node and x.node.operator.kind is Kind.VIEW and x.node.inputs:
            x = x.node.inputs[0]
        sources.append(x.made_by(dequantize))
    return all(sources)


def _matrix(x: Tensor, is_transposed: bool) -> NarrowMatrix | None:
    """Return the narrow form of `x`, or of its transpose, looking through views and widening."""
    if not isinstance(x.size, int) or x.size < MIN_ELEMENTS or x.dtype == "float64":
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
        elif operator is not e.cast or x.dtype != "float32" or source.dtype not in HALVES:
            return None
        x = source
    if _is_matrix(x) and x.data is not None and x.dtype in HALVES:
        return NarrowMatrix.of_floats(_oriented(x.data, is_transposed))
    return None


def _is_matrix(x: Tensor) -> bool:
    return x.rank >= 2 and set(x.shape[:-2]) <= {1}


def _oriented(array: Array, is_transposed: bool) -> Array:
    matrix = array.reshape((1, 1, *array.shape)[-2:])
    return matrix.T if is_transposed else matrix


def _of_integers(node: Node, is_transposed: bool) -> NarrowMatrix | None:
    """With one scale for the tensor or for each of its N channels, a row is a single block."""
    arrays = [_widened_constant(x) for x in node.inputs]
    known = [_oriented(array, is_transposed) for array in arrays if array is not None]
    if len(known) < 3 or node.inputs[0].dtype not in BYTES or node.output.dtype != "float32":
        return None
    stored, scale, zero = known
    n, k = stored.shape
    if scale.shape[1] > 1 or zero.shape[1] > 1 or stored.size != node.output.size:
        return None
    bias = 128 if stored.dtype == np.int8 else 0
    codes, zeros = (x.view(np.uint8) ^ np.uint8(bias) for x in (stored, zero))
    scales, zeros = (np.broadcast_to(x, (n, 1)) for x in (scale, zeros))
    format = WeightFormat((n, k), 8, k + -k % _ROW_MULTIPLE)
    return NarrowMatrix.of_codes(codes, scales, zeros, format)


def _widened_constant(x: Tensor) -> Array | None:
    cast = x.made_by(e.cast)
    return cast.inputs[0].data if cast and cast.inputs[0].dtype == "float16" else x.data
