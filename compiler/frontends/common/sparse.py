"""A sparse weight is compiled as a dense one, which a small file can make any size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....ir import limits
from ....runtime.errors import Error, ReturnCode

# Pruning keeps at least one weight in a hundred.
_MAX_ZEROS_PER_VALUE = 1000


def zeros_for(values: NDArray[Any], shape: Sequence[int], role: str) -> NDArray[Any]:
    """Return the array that `values` are to be scattered into."""
    # NumPy refuses an empty array too, if its other extents are vast.
    size = math.prod(filter(None, shape)) * values.itemsize
    found = f"{role} is sparse, with the shape {list(shape)}, which takes {size:,} bytes"
    if size > (most := limits.FOLDED_BYTES + _MAX_ZEROS_PER_VALUE * values.nbytes):
        raise limits.past_limit(found, most, "store it densely, or make it smaller")
    try:
        return np.zeros(shape, values.dtype)
    except MemoryError:
        raise Error(f"{found}; free that much memory", ReturnCode.MEMORY_ERROR) from None
