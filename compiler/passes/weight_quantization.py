"""Narrows a matrix for the option `weights`, with scales that are chosen by their error."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...ir.problems import WeightFormat
from ..evaluate import evaluate
from ..ops.narrow import Array, NarrowMatrix

BLOCK = 32
_BITS = {"int4": 4, "int8": 8, "float16": 16, "bfloat16": 16}
# The code that a block's largest weight gets in each trial, before rounding. Clipping it harder, or
# refitting the scale by least squares, lowers the squared error further but shrinks the largest
# weights, which gave a language model a worse KL divergence than no search at all.
_TRIAL_LEVELS = {4: np.linspace(7.5, 8.2, 8, dtype="f"), 8: np.linspace(125, 128, 4, dtype="f")}
# Elements that are worked on together, so that the temporaries stay in L2.
_CHUNK = 1 << 15
# Below this a float16 scale has fewer than nine bits.
_MIN_HALF_SCALE = 2.0**-16
# If a matrix's largest weight is below this, most would be subnormal in float16.
_MIN_HALF_WEIGHT = 2.0**-12


def narrowed(matrix: NarrowMatrix, weights: str) -> NarrowMatrix:
    """A matrix keeps its form if it is narrow enough, or has values that `weights` cannot hold."""
    bits = _BITS[weights]
    if matrix.format.bits <= bits:
        if bits > 8 or matrix.format.allows_integer_activations:
            return matrix
        return replace(matrix, format=replace(matrix.format, allows_integer_activations=True))
    values = matrix.arrays[0] if matrix.format.bits > 8 else evaluate([matrix.decoded()])[0]
    with np.errstate(all="ignore"):
        if bits <= 8:
            result = _quantized(values, bits)
            return result if np.isfinite(result.arrays[1]).all() else matrix
        halves = values.astype(weights)
        largest = max(values.max(), -values.min())
        fits = weights == "bfloat16" or largest >= _MIN_HALF_WEIGHT
        fits = fits and np.isfinite(largest.astype(weights))
    return NarrowMatrix.of_floats(halves) if fits else matrix


def _quantized(values: Array, bits: int) -> NarrowMatrix:
    n, k = values.shape
    blocks, step = -(-k // BLOCK), max(_CHUNK // k, 16)
    packed, scales = (
        np.empty((n, blocks * BLOCK * bits // 8), np.uint8),
        np.empty((n, blocks), "f"),
    )

    def chunk(start: int) -> Array:
        """Return `[32, blocks]`, so that NumPy's loops run along many blocks."""
        rows = np.zeros((len(values[start : start + step]), blocks * BLOCK), np.float32)
        rows[:, :k] = values[start : start + step]
        return np.ascontiguousarray(rows.reshape(-1, BLOCK).T)

    for start in range(0, n, step):
        scales[start : start + step] = _best_scales(chunk(start), bits).reshape(-1, blocks)
    magnitudes = np.abs(scales[scales != 0])
    if magnitudes.size and np.median(magnitudes) >= _MIN_HALF_SCALE and magnitudes.max() < 2**15:
        scales = scales.astype(np.float16)
    for start in range(0, n, step):
        inverse = _inverse(scales[start : start + step].astype(np.float32).ravel())
        codes = (_levels(chunk(start), inverse, bits) + 2 ** (bits - 1)).astype(np.uint8)
        codes = codes[::2] | codes[1::2] << 4 if bits == 4 else codes
        packed[start : start + step] = codes.T.reshape(-1, packed.shape[1])
    format = WeightFormat((n, k), bits, BLOCK, allows_integer_activations=True)
    return NarrowMatrix.of_packed(packed, scales, None, format)


def _best_scales(blocks: Array, bits: int) -> Array:
    """Try several scales for each block, and return the one with the least squared error."""
    high, low = blocks.max(0), blocks.min(0)
    # Codes reach one further below zero, so the sign of the scale puts the largest weight there.
    unit = -np.where(high > -low, high, low)
    normalized = blocks * _inverse(unit)
    trials, errors = _TRIAL_LEVELS[bits], []
    for level in trials:
        gaps = _levels(normalized, level, bits) / level - normalized
        errors.append(np.einsum("ij,ij->j", gaps, gaps))
    scales: Array = unit / trials[np.argmin(errors, 0)]
    return scales


def _levels(blocks: Array, inverse: Array | np.float32, bits: int) -> Array:
    levels = blocks * inverse
    np.rint(levels, out=levels)
    return levels.clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1, out=levels)


def _inverse(x: Array) -> Array:
    """Return 0 where there is no finite inverse."""
    return np.where(np.abs(x) > np.finfo(np.float32).tiny, 1 / x, np.float32(0))
