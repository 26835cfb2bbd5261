"""Allocates arrays, and refuses those that this process could not fill."""

from __future__ import annotations

import ctypes
import math
import os
import sys
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .errors import Error, ReturnCode
from .resource_limits import memory_limits

Array: TypeAlias = NDArray[Any]

# `ADDRESSES[id(array) >> 3]` is `array.ctypes.data`, at a twentieth of the cost. The address is the
# first field after the object's header, which NumPy's ABI fixes: PyArray_DATA reads it there too.
ADDRESSES = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_size_t))

# Vector stores that straddle cache lines cost more than aligning does (0.6 us) from about here.
ALIGN_FROM_BYTES = 4096
_CACHE_LINE = 64
# Reading the limits takes about as long as touching a megabyte, so only large requests do.
_CHECKED_FROM_BYTES = 64 * 1024**2


def byte_count(shape: tuple[int, ...], dtype: np.dtype[Any], name: str) -> int:
    """Return the size of an output. NumPy refuses too large a shape, even if an extent is 0."""
    size = math.prod(shape) * dtype.itemsize
    if not size and math.prod(filter(None, shape)) * dtype.itemsize > sys.maxsize:
        raise Error(f'output "{name}" has shape {list(shape)}, which is too large for NumPy')
    return size


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> Array:
    """Return an array of `size` bytes that starts on a cache line."""
    try:
        # Linux grants more memory than it has, and kills the process that touches it.
        if size >= _CHECKED_FROM_BYTES and size > _ceiling():
            raise MemoryError
        memory = np.empty(size + _CACHE_LINE, np.uint8)
    except (MemoryError, ValueError):
        message = f"cannot allocate {size} bytes for an array of shape {list(shape)}"
        raise Error(message, ReturnCode.MEMORY_ERROR) from None
    return np.ndarray(shape, dtype, memory, -ADDRESSES[id(memory) >> 3] % _CACHE_LINE)


def _ceiling() -> int:
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    try:
        swap = int(Path("/proc/meminfo").read_text().partition("SwapTotal:")[2].split()[0]) * 1024
    except (OSError, IndexError):
        return sys.maxsize
    return min([installed, *memory_limits()]) + swap
