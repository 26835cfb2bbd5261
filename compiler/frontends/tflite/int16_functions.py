"""The logistic function and tanh at every int16, with results in Q0.15.

LiteRT's integer LSTM approximates them in 16-bit fixed point, and is up to a dozen steps off. So
these tables are made by the same method: a Taylor series for exp, and Newton's for the reciprocal.
"""

from __future__ import annotations

import math
from functools import cache
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Integers: TypeAlias = NDArray[np.int64]

LOWEST, ONE = -(2**15), 2**15 - 1
_ARGUMENTS = np.arange(LOWEST, ONE + 1)
_ONE_IN_Q2 = 2**13


@cache
def logistic_table() -> NDArray[np.int16]:
    """The argument has 3 integer bits."""
    positive = _doubled(_reciprocal(_exp(-np.abs(_ARGUMENTS), 3)), 1)
    table = np.where(_ARGUMENTS > 0, positive, ONE - positive)
    return np.where(_ARGUMENTS == 0, 2**14, table).astype(np.int16)


@cache
def tanh_table(integer_bits: int) -> NDArray[np.int16]:
    ratio = _reciprocal(_exp(-np.abs(_ARGUMENTS), integer_bits + 1))
    table: Integers = np.sign(_ARGUMENTS) * _doubled(ratio - _ONE_IN_Q2, 2)
    return table.astype(np.int16)


def _exp(x: Integers, integer_bits: int) -> Integers:
    """For `x` up to 0: a series within a quarter, times a factor for each higher bit."""
    fraction_bits = 15 - integer_bits
    quarter = 2 ** (fraction_bits - 2)
    near = x % quarter - quarter
    result = _exp_near_zero(_doubled(near, integer_bits))
    for power in range(-2, min(integer_bits, 5)):
        has_bit = (near - x) & 2 ** (fraction_bits + power) != 0
        result = np.where(has_bit, _times(result, _fixed(math.exp(-(2.0**power)))), result)
    result = np.where(x < -32 * 2**fraction_bits, 0, result)
    return np.where(x == 0, ONE, result)


def _exp_near_zero(x: Integers) -> Integers:
    """From -1/4 to 0, by four terms around -1/8."""
    centre, offset = _fixed(math.exp(-1 / 8)), x + _fixed(1 / 8)
    square = _times(offset, offset)
    higher = _halved(_times(square, square), 2) + _times(square, offset)
    tail = _halved(_times(higher, _fixed(1 / 3)) + square, 1)
    return np.minimum(centre + _times(offset + tail, centre), ONE)


def _reciprocal(x: Integers) -> Integers:
    """Return `2 / (1 + x)` in Q2.13, for `x` from 0 to 1."""
    half = (x + ONE + 1) // 2
    guess = _fixed(48 / 17 / 4) + _times(half, _fixed(-32 / 17 / 4))
    for _ in range(3):
        guess = guess + _doubled(_times(guess, _ONE_IN_Q2 - _times(half, guess)), 2)
    return guess


def _fixed(value: float) -> int:
    return round(value * 2**15)


def _times(a: Integers, b: Integers | int) -> Integers:
    return (a * b + 2**14) >> 15


def _halved(x: Integers, times: int) -> Integers:
    return (x + (1 << (times - 1)) - (x < 0)) >> times


def _doubled(x: Integers, times: int) -> Integers:
    return (x << times).clip(LOWEST, ONE)
