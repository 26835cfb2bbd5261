"""Turns a parameter's `Condition`, which is a Python function, into intervals that C can test.

The intervals are of ordinals: an integer is its own, and a float32's is its place among all the
float32s, with NaNs beyond the infinities and both zeros at 0.
"""

from __future__ import annotations

import functools
import math
import struct
from itertools import pairwise

import numpy as np

from ...compiler.frontends.nnrt.parameters import Condition
from ...runtime.errors import InternalError

# A condition is sampled at and beside these, and is taken to change at most once between two
# samples. Build checks every parameter again, with the function itself.
_LANDMARKS = (*range(-64, 65), *(sign << bit for sign in (1, -1) for bit in range(7, 64)))


@functools.cache
def accepted_intervals(condition: Condition, dtype: str) -> tuple[tuple[int, int], ...]:
    """Return the ordinals for which the condition holds, as inclusive pairs."""

    def holds(ordinal: int) -> bool:
        return bool(condition.holds(_float_at(ordinal) if dtype == "float32" else ordinal))

    samples = _samples(dtype)
    edges = [samples[0]] if holds(samples[0]) else []
    for low, high in pairwise(samples):
        if holds(low) == holds(high):
            continue
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if holds(middle) == holds(low) else (low, middle)
        edges.append(high if holds(high) else low)
    if holds(samples[-1]):
        edges.append(samples[-1])
    return tuple(zip(edges[::2], edges[1::2], strict=True))


def _samples(dtype: str) -> list[int]:
    landmarks = _LANDMARKS
    if dtype == "float32":
        low, high = -(2**31 - 1), 2**31 - 1
        landmarks = tuple(map(_ordinal_of, (*_LANDMARKS, math.inf, -math.inf)))
    elif dtype == "bool":
        low, high = 0, 1
    elif dtype in ("int8", "int32", "int64"):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    else:
        raise InternalError(f"parameters.c cannot read a parameter of {dtype}")
    near = {landmark + step for landmark in landmarks for step in (-1, 0, 1)}
    return sorted(ordinal for ordinal in {low, high, *near} if low <= ordinal <= high)


def _ordinal_of(number: float) -> int:
    magnitude: int = struct.unpack("<i", struct.pack("<f", abs(number)))[0]
    return -magnitude if number < 0 else magnitude


def _float_at(ordinal: int) -> float:
    return math.copysign(struct.unpack("<f", struct.pack("<i", abs(ordinal)))[0], ordinal)
