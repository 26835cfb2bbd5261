"""Weights that a file quantises by block."""

from __future__ import annotations

import numpy as np

from ....ir.graph import Tensor
from ....ir.problems import MIN_BLOCK
from ...ops.movement import reshape, transpose
from ...ops.narrow import Array, NarrowMatrix


def dequantized_blocks(
    codes: Array, scales: Array, zeros: Array | None, axis: int, block: int
) -> Tensor | None:
    """Return int8 or uint8 codes as float32 that passes can keep narrow, or None if they cannot.

    `scales` and `zeros` have the shape of `codes`, with an element for each block along `axis`.
    """
    block = min(block, codes.shape[axis] + -codes.shape[axis] % MIN_BLOCK)
    if not codes.size or codes.ndim < 2 or block % MIN_BLOCK:
        return None
    is_ragged = codes.shape[axis] % block != 0
    others = [i for i in range(codes.ndim) if i != axis]
    shape = tuple(codes.shape[i] for i in (*others, axis))
    # A table has a row for each index that looks it up, and a batch of one matrix is that matrix.
    rows = codes.size // shape[-1] if is_ragged or shape[0] == 1 else shape[0]

    def as_rows(x: Array) -> Array:
        return np.moveaxis(x, axis, -1).reshape(rows, -1)

    offsets = None if zeros is None else as_rows(zeros)
    matrix = NarrowMatrix.of_integers(as_rows(codes), as_rows(scales), offsets, block)
    order = tuple(np.argsort([*others, axis]).tolist())
    return transpose(reshape(matrix.decoded(), shape=shape), order=order)
