"""How far an answer is from a reference."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ...runtime.arrays import Array

TOLERANCE = 1e-4


@dataclass(frozen=True)
class Comparison:
    name: str
    difference: float  # the largest, over the largest finite magnitude in the reference
    problem: str | None  # None if the answer is good


def compare(name: str, found: Array, expected: Array, tolerance: float = TOLERANCE) -> Comparison:
    """Floats may differ by `tolerance`. Integers, NaNs and infinities must be the same."""
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        forms = [f"{array.dtype} {list(array.shape)}" for array in (found, expected)]
        return Comparison(name, math.inf, f"is {forms[0]}, but should be {forms[1]}")
    finite = np.isfinite(found) & np.isfinite(expected)
    unequal = (found != expected) & ~(np.isnan(found) & np.isnan(expected))
    if (special := unequal & ~finite).any():
        return Comparison(name, math.inf, _at(found, expected, int(special.argmax())))
    if not unequal.any():
        return Comparison(name, 0.0, None)
    reference = np.where(finite, expected, 0).astype(np.float64)
    gaps = np.abs(np.where(finite, found, 0) - reference)
    scale = float(np.abs(reference).max())
    difference = float(gaps.max()) / scale if scale else math.inf
    if expected.dtype.kind != "f":
        return Comparison(name, difference, _at(found, expected, int(unequal.argmax())))
    problem = None if difference <= tolerance else _at(found, expected, int(gaps.argmax()))
    return Comparison(name, difference, problem)


def _at(found: Array, expected: Array, position: int) -> str:
    index = tuple(map(int, np.unravel_index(position, found.shape)))
    return f"is {found[index]!s} at {list(index)}, but should be {expected[index]!s}"
