"""What all the GPU schedules go by when they size their blocks."""

from __future__ import annotations

from ...ir.symbolic import Extent, Shape, estimate, product, substitute, symbols
from ...targets.gpu import Gpu
from .memory import QUAD

WARP = 32
# Sharing work out too finely costs little, and too coarsely leaves the device idle: so guess low.
_LIKELY_EXTENT = 16


def likely(value: Extent) -> int:
    """Return a plausible size for a dynamic extent, for choices that affect only speed."""
    return estimate(substitute(value, dict.fromkeys(symbols(value), _LIKELY_EXTENT)))


def runs(shape: Shape, gpu: Gpu, busy_threads: int) -> list[int]:
    """Return the neighbours that a thread may take: a quad first, if the device stays busy."""
    if not shape or shape[-1] % QUAD != 0:
        return [1]
    is_large = likely(product(shape)) >= QUAD * gpu.multiprocessors * busy_threads
    return [QUAD, 1] if is_large else [1, QUAD]
