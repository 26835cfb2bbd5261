"""Holds answers to the tolerance, or else to how well the reference itself knows them."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..runtime.arrays import Array
from .comparison import Comparison, Distance, Oracle, compare, resembles

STEP = "quantised rounding"
FLOAT = "the reference's distance from the float answer"
SPREAD = "the reference's own spread"

# Our error is one more sample of the reference's. The largest of many errors varies more from
# sample to sample than their root mean square does, and shows a small fault less.
_LARGEST_FACTOR = 3
_RMS_FACTOR = 2
# Where the spread is an upper bound, the factor rises from this one only as far as the runs vary.
_STEADY_FACTOR, _VARIATION_WEIGHT = 1.3, 4
# Two distances from the float answer are alike, but for the sampling error of a few elements.
_NEAR_FACTOR, _NEAR_SAMPLING = 1.1, 3


def judge(
    oracle: Oracle,
    names: Sequence[str],
    found: Sequence[Array],
    expected: Sequence[Array],
    tolerance: float,
    widen: bool,
) -> list[Comparison]:
    """Compare values. The oracle runs again only while one of them fails.

    The format's own slack is always allowed, and the other allowances if `widen`.
    """
    cases = [_Case(*row, tolerance) for row in zip(names, found, expected, strict=True)]
    if _failing(cases):
        for case, slack in zip(cases, oracle.slack(names, expected), strict=True):
            case.allow_slack(slack)
    if widen and _failing(cases):
        for case, exact in zip(cases, oracle.float_values(names) or (), strict=False):
            case.allow_float_distance(exact)
    if widen and _failing(cases):
        for answers in oracle.other_values(names):
            for case, other in zip(cases, answers, strict=True):
                case.add_answer(other)
                case.allow_spread(_STEADY_FACTOR if oracle.nudges_coarsely else _RMS_FACTOR)
            if not _failing(cases):
                break
        if oracle.nudges_coarsely:
            for case in cases:
                case.allow_spread(case.rms_factor())
    return [case.result for case in cases]


def _failing(cases: Sequence[_Case]) -> bool:
    return any(case.result.problem for case in cases)


@dataclass
class _Case:
    name: str
    found: Array
    expected: Array
    tolerance: float
    result: Comparison = field(init=False)
    gaps: list[Distance] = field(default_factory=list)  # of the other answers from `expected`

    def __post_init__(self) -> None:
        self.result = compare(self.name, self.found, self.expected, self.tolerance)

    def allow_slack(self, slack: float) -> None:
        if self.result.problem and slack:
            self.result = compare(self.name, self.found, self.expected, self.tolerance, slack)
            self._note(STEP, slack + self.tolerance * self._scale)

    def allow_float_distance(self, exact: Array) -> None:
        """Pass an answer that is as near to the float one as the reference is."""
        if not self.result.problem or not _same_form(self.found, self.expected):
            return
        if not resembles(exact, self.expected):
            return
        ours, theirs = (Distance.between(x, exact) for x in (self.found, self.expected))
        rms_factor = _NEAR_FACTOR + _NEAR_SAMPLING / math.sqrt(exact.size)
        largest = _LARGEST_FACTOR * theirs.largest
        if ours.largest <= largest and ours.rms <= rms_factor * theirs.rms:
            self.result = replace(self.result, problem=None)
            self._note(FLOAT, largest + theirs.largest)

    def add_answer(self, other: Array) -> None:
        if not self.result.problem:
            return
        if other.shape == self.expected.shape:
            self.gaps.append(Distance.between(other, self.expected))
        if _same_form(other, self.found) and not _same_form(self.expected, self.found):
            # Rounding has changed an extent, or whether 0 is divided by 0.
            self.expected = other
            self.result = compare(self.name, self.found, other, self.tolerance)

    def rms_factor(self) -> float:
        errors = [gap.rms for gap in self.gaps]
        variation = 1 - statistics.median(errors) / max(errors) if any(errors) else 0
        return min(max(1 + _VARIATION_WEIGHT * variation, _STEADY_FACTOR), _RMS_FACTOR)

    def allow_spread(self, rms_factor: float) -> None:
        if not self.result.problem or not self.gaps:
            return
        theirs = Distance(max(x.largest for x in self.gaps), max(x.rms for x in self.gaps))
        least, largest = self.tolerance * self._scale, _LARGEST_FACTOR * theirs.largest
        if largest <= least or not _same_form(self.found, self.expected):
            return
        ours = Distance.between(self.found, self.expected)
        problem = compare(self.name, self.found, self.expected, 0.0, largest).problem
        if not problem and ours.rms > max(rms_factor * theirs.rms, least):
            ratio = ours.rms / theirs.rms
            problem = f"has a root mean square error of {ratio:.1f} times the reference's own"
        if not problem or self._relative(largest) >= (self.result.allowed or 0):
            self.result = replace(self.result, problem=problem)
            self._note(SPREAD, largest)

    def _note(self, allowance: str, largest: float) -> None:
        self.result = replace(self.result, allowance=allowance, allowed=self._relative(largest))

    def _relative(self, gap: float) -> float:
        scale = self._scale
        return gap / scale if scale else math.inf

    @property
    def _scale(self) -> float:
        return Distance.from_zero(self.expected).largest


def _same_form(one: Array, other: Array) -> bool:
    """Return whether the types, the shapes and the places of NaNs and infinities are the same."""
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    special = ~(np.isfinite(one) & np.isfinite(other))
    return np.array_equal(one[special].astype(float), other[special].astype(float), equal_nan=True)
