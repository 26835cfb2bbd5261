"""Changes of the size of rounding, which show how far a model magnifies it."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..runtime.arrays import Array
from ..runtime.feeds import Feed

# Relative sizes. A sum of many float32 terms is off by a few units in the last place.
_SIZES = {"float16": 2.0**-10, "float32": 2.0**-21, "float64": 2.0**-50}
# A quantised model changes only when a value crosses to the next level. A sum's error is relative
# to its terms and not to itself, so this is wider, to reach the small values that may cross.
_COARSE = 2.0**-18
_ROUND_BITS = 6
_PAIRS = 3


class Nudge:
    """Moves each float up or down at random. The opposite `sign` moves each the other way."""

    def __init__(self, seed: int, sign: int, coarse: bool) -> None:
        self._generator = np.random.default_rng(seed)
        self._sign = sign
        self.seed = 2 * seed + (sign < 0)
        self._coarse = coarse

    def array(self, array: Array) -> Array:
        size = _SIZES.get(array.dtype.name)
        if size is None:
            return array
        step = self._sign * (max(size, _COARSE) if self._coarse else size)
        up = self._generator.integers(0, 2, array.shape, dtype=bool)
        with np.errstate(all="ignore"):
            moved = array * np.where(up, array.dtype.type(1 + step), array.dtype.type(1 - step))
            # Such numbers as 2 and 0.5 are exact: exponents, sizes and masks.
            is_round = np.ldexp(np.frexp(array)[0], _ROUND_BITS) % 1 == 0
        return np.where(is_round | ~np.isfinite(moved), array, moved)

    def feed(self, feed: Feed) -> Feed:
        return {name: self.array(array) for name, array in feed.items()}


def nudges(coarse: bool) -> Iterator[Nudge]:
    """Yield opposite pairs, so that a value that is about to round the other way does in one."""
    return (Nudge(seed, sign, coarse) for seed in range(_PAIRS) for sign in (1, -1))
