"""What all the GPU schedules go by when they size their blocks."""

from __future__ import annotations

from ..symbolic import Extent, estimate, substitute, symbols

WARP = 32
# Sharing work out too finely costs little, and too coarsely leaves the device idle: so guess low.
_LIKELY_EXTENT = 16


def likely(value: Extent) -> int:
    """Return a plausible size for a dynamic extent, for choices that affect only speed."""
    return estimate(substitute(value, dict.fromkeys(symbols(value), _LIKELY_EXTENT)))
