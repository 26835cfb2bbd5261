"""Random numbers. Each is a hash of its position and of a key that is new in every run."""

from __future__ import annotations

import math

import numpy as np
from tvm import tirx

from ...ir.graph import Tensor
from ...ir.operator import Kind, Operator, number
from ...ir.symbolic import Shape, product
from ...ir.te import DRAW, Scalar, int64
from . import elementwise as e
from .arithmetic import affine
from .bitwise import bitwise_xor, shift
from .movement import arange, reshape
from .procedures import Array, Procedure, procedure

# These are SplitMix64's: the step between counters, and the rounds of its hash.
_STEP = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_LAST_SHIFT = 31


def _draw(*, is_seeded: bool) -> Tensor:
    """A number that is new each time that it is computed. runtime/csrc/draws.c says which."""

    def write(p: Procedure, task: Scalar, y: Array) -> None:
        y[()] = tirx.call_extern("uint64", DRAW, int64(int(is_seeded)))

    return procedure([], [Tensor("uint64", ())], 1, write)[0]


draw = Operator("draw", Kind.OPAQUE, _draw, is_random=True)


def _word(value: int) -> Tensor:
    return number(value, "uint64")


def _hashed(x: Tensor) -> Tensor:
    for amount, factor in _ROUNDS:
        x = e.multiply(bitwise_xor(x, shift(x, _word(amount), left=False)), _word(factor))
    return bitwise_xor(x, shift(x, _word(_LAST_SHIFT), left=False))


def uniform(shape: Shape, dtype: str, seed: float | None) -> Tensor:
    """Return float32 or float64 numbers from 0 up to, but never, 1."""
    key = _hashed(draw(is_seeded=seed is not None))
    if seed is not None:
        key = _hashed(e.add(key, _word(int(np.float64(seed).view(np.uint64)))))
    counters = e.cast(reshape(arange(length=product(shape)), shape=shape), dtype="uint64")
    bits = _hashed(e.add(e.multiply(counters, _word(_STEP)), key))
    digits = np.finfo(dtype).nmant + 1
    whole = e.cast(shift(bits, _word(64 - digits), left=False), dtype=dtype.replace("float", "int"))
    return affine(e.cast(whole, dtype=dtype), 2.0**-digits, 0)


def normal(shape: Shape, dtype: str, seed: float | None) -> Tensor:
    """Return float32 or float64 numbers of mean 0 and variance 1, by Box and Muller's method."""
    radius = e.sqrt(affine(e.log(affine(uniform(shape, dtype, seed), -1, 1)), -2, 0))
    return e.multiply(radius, e.cos(affine(uniform(shape, dtype, seed), math.tau, 0)))
