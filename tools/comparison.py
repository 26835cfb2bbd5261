"""How far an answer is from a reference."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from ..runtime.arrays import Array
from ..runtime.dtypes import is_float
from ..runtime.feeds import Feed

TOLERANCE = 1e-4
_RESEMBLANCE = 0.25  # 8-bit rounding costs a few percent, and a misread weight about 100


@dataclass(frozen=True)
class Comparison:
    name: str
    difference: float  # the largest, over the largest finite magnitude in the reference
    problem: str | None  # None if the answer is good
    allowance: str | None = None  # what it was held to, if that is wider than the tolerance
    allowed: float | None = None  # the largest difference that this allows


@dataclass(frozen=True)
class Step:
    """A node of a model, with the names of the values that it reads and writes."""

    name: str
    description: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    is_constant: bool


class Oracle(Protocol):
    """Another engine's answers, for the inputs `feed` of the model at `path`."""

    path: Path
    feed: Feed
    nudges_coarsely: bool  # by more than we round, so that its spread is an upper bound

    def steps(self, names: Sequence[str]) -> list[Step]:
        """Return the nodes that these values need, each after those that it reads."""

    def values(self, names: Sequence[str]) -> list[Array]: ...

    def other_values(self, names: Sequence[str]) -> Iterator[list[Array]]:
        """Yield answers that are as right: in another mode, or after rounding-sized changes."""

    def slack(self, names: Sequence[str], expected: Sequence[Array]) -> list[float]:
        """Return the differences that the model's format leaves open, in the values' own units."""

    def float_values(self, names: Sequence[str]) -> list[Array] | None:
        """Return the values without quantisation, if the engine's own kernels only approximate."""


@dataclass(frozen=True)
class Distance:
    largest: float
    rms: float

    @classmethod
    def between(cls, one: Array, other: Array) -> Distance:
        """Measure over the elements that are finite in both."""
        finite = np.isfinite(one) & np.isfinite(other)
        gaps = np.abs(one[finite].astype(np.float64) - other[finite].astype(np.float64))
        if not gaps.any():
            return cls(0.0, 0.0)
        largest = float(gaps.max())
        return cls(largest, largest * math.sqrt(np.square(gaps / largest).mean()))

    @classmethod
    def from_zero(cls, array: Array) -> Distance:
        return cls.between(array, np.zeros_like(array))


def resembles(one: Array, other: Array) -> bool:
    """Tell two roundings of one computation from two different computations."""
    if one.shape != other.shape:
        return False
    return Distance.between(one, other).rms <= _RESEMBLANCE * Distance.from_zero(other).rms


def compare(
    name: str, found: Array, expected: Array, tolerance: float = TOLERANCE, slack: float = 0.0
) -> Comparison:
    """Floats may differ by `tolerance`, and any numbers by `slack`. NaNs and infinities may not."""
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
    if slack and gaps.max() <= slack + tolerance * scale:
        return Comparison(name, difference, None)
    if not is_float(expected.dtype) and not slack:
        return Comparison(name, difference, _at(found, expected, int(unequal.argmax())))
    if difference <= tolerance and not slack:
        return Comparison(name, difference, None)
    return Comparison(name, difference, _at(found, expected, int(gaps.argmax())))


def _at(found: Array, expected: Array, position: int) -> str:
    index = tuple(map(int, np.unravel_index(position, found.shape)))
    return f"is {found[index]!s} at {list(index)}, but should be {expected[index]!s}"
