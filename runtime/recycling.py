"""Reuses the memory of large results once their owner has let go of them.

New pages cost several times as much as filling them. A decoder, which gets its whole cache back at
each step, would spend a quarter of its time on them.
"""

from __future__ import annotations

import weakref
from collections import deque
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from .errors import Error
from .memory import Array, aligned_empty

# From here up, malloc may hand freed memory back to the system.
_MIN_BYTES = 128 * 1024
# More than this is too much to keep on the chance of another run.
_MAX_BYTES = 256 * 1024**2
# Room for a result that grows from run to run. Pages that nothing touches cost nothing.
_HEADROOM = 1.25
# A small result that is kept for long must not hold on to a far larger block.
_MAX_WASTE = 2
_BYTE = np.dtype(np.uint8)

# By the identity of a reference to its lease, that reference and the block.
_Lent: TypeAlias = dict[int, tuple[weakref.ref[Array], Array]]


class Recycler:
    """Keeps up to `count` blocks. One thread at a time may take, and any may give back."""

    def __init__(self, count: int) -> None:
        self._spare: deque[Array] = deque(maxlen=count)
        # Plain weak references, since `weakref.finalize` takes as long as the rest of `empty`.
        self._lent: _Lent = {}
        self._give_back = partial(_give_back, weakref.ref(self._spare), self._lent)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> Array:
        """Return an array of `size` bytes that starts on a cache line."""
        if not _MIN_BYTES <= size <= _MAX_BYTES:
            return aligned_empty(shape, dtype, size)
        try:
            block = self._take(size)
        except Error:  # it may yet fit without headroom
            return aligned_empty(shape, dtype, size)
        # Every view of the result keeps `lease` alive, since NumPy looks through no memoryview.
        lease = np.frombuffer(block.data, _BYTE)
        reference = weakref.ref(lease, self._give_back)
        self._lent[id(reference)] = reference, block
        return np.ndarray(shape, dtype, lease)

    def block(self, size: int) -> Array:
        """Return bytes, for a result whose shape is not known yet."""
        return self.empty((size,), _BYTE, size)

    def _take(self, size: int) -> Array:
        for _ in range(len(self._spare)):
            block = self._spare.popleft()
            if suits(block, size):
                return block
            self._spare.append(block)
        roomy = int(size * _HEADROOM)
        return aligned_empty((roomy,), _BYTE, roomy)


def suits(block: Array, size: int) -> bool:
    return size <= block.size <= _MAX_WASTE * size


def _give_back(owner: weakref.ref[deque[Array]], lent: _Lent, lease: weakref.ref[Array]) -> None:
    _, block = lent.pop(id(lease))
    if (spare := owner()) is not None:
        spare.append(block)
