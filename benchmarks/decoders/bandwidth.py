"""Measures how fast this machine reads memory, which bounds generation."""

from __future__ import annotations

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_size_t, c_void_p

import numpy as np

from .native import load_c_file

_BYTES = 768 * 2**20  # far more than a cache holds
_STREAMS = (1, 2, 4, 8)  # one stream does not keep a core's prefetchers busy
_PASSES = 5


def measure_bandwidth(threads: int) -> float:
    """Return the bytes a second with the best number of streams for each thread."""
    read = load_c_file("read_memory.c").read_memory
    read.argtypes = [c_void_p, c_size_t, c_size_t]
    # Streams a power of two apart would share their cache sets.
    share = _BYTES // threads // 4096 * 4096 + 4608
    parts = [np.ones(share, np.uint8) for _ in range(threads)]

    with ThreadPoolExecutor(threads) as pool:

        def seconds(streams: int) -> float:
            start = time.perf_counter()
            for reading in [pool.submit(read, part.ctypes.data, share, streams) for part in parts]:
                reading.result()
            return time.perf_counter() - start

        medians = [statistics.median(seconds(n) for _ in range(_PASSES)) for n in _STREAMS]
    return share * threads / min(medians)
