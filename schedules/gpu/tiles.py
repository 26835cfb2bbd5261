"""How a GEMM is shared among blocks and threads, and which way is likely quickest."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from ...ir.symbolic import Extent
from ...targets.gpu import Gpu
from ..emit.values import item_bytes
from .memory import QUAD
from .sizes import WARP, likely

# One tensor-core instruction is 16 by 8 by 16, and a thread's 16-byte load feeds two of them.
MMA_ROWS, MMA_COLUMNS, MMA_K = 16, 8, 32


@dataclass(frozen=True)
class Gemm:
    batches: Extent
    rows: Extent
    columns: Extent
    k_size: Extent
    dtype: str  # of the accumulators

    @property
    def flops(self) -> Extent:
        return 2 * self.batches * self.rows * self.columns * self.k_size


@dataclass(frozen=True)
class Tile:
    """A block computes `rows` by `columns` results, taking `k_size` of K at a time.

    Its workers are threads, or warps on tensor cores. There are `down` by `across` of them for
    each of `slices` shares of that. `split_k` blocks share the whole of K.
    """

    rows: int
    columns: int
    k_size: int
    down: int
    across: int
    slices: int
    split_k: int
    on_tensor_cores: bool

    @property
    def threads(self) -> int:
        return self.down * self.across * self.slices * (WARP if self.on_tensor_cores else 1)

    @property
    def stride(self) -> int:
        """Words between rows in shared memory. Padding keeps a warp's reads in separate banks."""
        if self.on_tensor_cores:
            return self.k_size // 2 | 16
        return self.k_size + QUAD

    @property
    def right_elements_per_word(self) -> int:
        return 2 if self.on_tensor_cores else 1

    @property
    def operand_words(self) -> int:
        right = self.stride if self.on_tensor_cores else self.k_size
        return self.rows * self.stride + self.columns * right

    def __str__(self) -> str:
        unit = "warps" if self.on_tensor_cores else "threads"
        split = f" in {self.split_k} parts" if self.split_k > 1 else ""
        workers = f"{self.down}x{self.across}x{self.slices} {unit}"
        return f"{self.rows}x{self.columns}x{self.k_size} by {workers}{split}"


# Each quad that a thread fetches ahead takes four registers.
_MAX_FETCHED = 12

# The cost model has the usual figures of one A100 or H100 multiprocessor. It is not fitted.
# Multiply-adds and reads of shared memory in a cycle: for threads, whose reads are often the same
# word, and for tensor cores.
_RATES = {False: (128, 128), True: (1024, 64)}
_FETCH_RATE = 10  # elements a cycle, at its share of the L2 cache's bandwidth
_STAGING_RATE = 16  # accumulators a cycle, each written to shared memory and read back
_EPILOGUE_SLICES = 4  # finishing and storing a result costs as much as staging this many
_MEMORY_CYCLES = 500  # which each step waits for its fetch
_RESIDENT_THREADS = 512  # at 128 registers each
_LAUNCH_CYCLES = 4000  # two microseconds, for the kernel that adds up the split-K partials


def tiles(gemm: Gemm, gpu: Gpu, on_tensor_cores: bool) -> list[Tile]:
    """Return the tiles that fit the device, quickest first."""
    extents = gemm.batches, gemm.rows, gemm.columns, gemm.k_size
    batches, rows, columns, k_size = (max(likely(n), 1) for n in extents)
    ranked: list[tuple[float, int, Tile]] = []
    for tile in _shapes(gpu, item_bytes(gemm.dtype), on_tensor_cores):
        is_split_well = isinstance(gemm.k_size, int) and tile.k_size * tile.split_k < 2 * k_size
        if tile.split_k == 1 or is_split_well:
            ranked.append((cycles(tile, gpu, batches, rows, columns, k_size), len(ranked), tile))
    return [tile for *_, tile in sorted(ranked)]


@cache
def _shapes(gpu: Gpu, word_bytes: int, on_tensor_cores: bool) -> list[Tile]:
    def fits(tile: Tile) -> bool:
        fetched = (tile.rows + tile.columns // tile.right_elements_per_word) * tile.k_size // QUAD
        return (
            min(gpu.block_threads, 4 * WARP) <= tile.threads <= min(gpu.block_threads, 16 * WARP)
            and tile.operand_words * word_bytes <= gpu.shared_bytes
            and tile.slices * (tile.columns + QUAD) * band(tile) * word_bytes <= gpu.shared_bytes
            and fetched <= _MAX_FETCHED * tile.threads
        )

    return list(filter(fits, _tensor_shapes() if on_tensor_cores else _thread_shapes()))


def band(tile: Tile) -> int:
    """Return the fewest rows of accumulators that the workers can hand over at once."""
    return tile.down * (MMA_ROWS if tile.on_tensor_cores else 1)


# Powers of two throughout, so that a thread's place is shifts and masks. A register tile ends at 64
# accumulators, half of the registers that let two blocks of 256 threads share a multiprocessor.
_SPLIT_K = (1, 2, 4, 8, 16)


def _thread_shapes() -> Iterator[Tile]:
    for (height, width), down, across, slices, k_size, split_k in itertools.product(
        ((1, 4), (2, 4), (4, 4), (8, 4), (8, 8)),
        (1, 4, 8, 16),
        (2, 4, 8, 16),
        (1, 2, 4, 8, 16, 32, 64),
        (8, 16, 32, 64, 128, 256),
        _SPLIT_K,
    ):
        if QUAD * slices <= k_size:
            rows, columns = down * height, across * width
            yield Tile(rows, columns, k_size, down, across, slices, split_k, on_tensor_cores=False)


def _tensor_shapes() -> Iterator[Tile]:
    for (height, width), down, across, slices, k_size, split_k in itertools.product(
        ((16, 8), (16, 16), (16, 32), (32, 32), (32, 64)),
        (1, 2, 4),
        (1, 2, 4),
        (1, 2, 4, 8),
        (32, 64, 128, 256),
        _SPLIT_K,
    ):
        if MMA_K * slices <= k_size:
            rows, columns = down * height, across * width
            yield Tile(rows, columns, k_size, down, across, slices, split_k, on_tensor_cores=True)


def cycles(tile: Tile, gpu: Gpu, batches: int, rows: int, columns: int, k_size: int) -> float:
    """Estimate the time of the busiest multiprocessor, which has `each` blocks to run."""
    blocks = batches * -(-rows // tile.rows) * -(-columns // tile.columns) * tile.split_k
    steps = -(-k_size // (tile.k_size * tile.split_k))
    each = -(-blocks // gpu.multiprocessors)
    multiply_adds = tile.rows * tile.columns * tile.k_size
    reads = multiply_adds * (tile.down / tile.rows + tile.across / tile.columns)
    multiplying, reading = _RATES[tile.on_tensor_cores]
    fetches = (tile.rows + tile.columns) * tile.k_size
    work = multiply_adds / multiplying + reads / reading + fetches / _FETCH_RATE
    together = max(1, min(each, _RESIDENT_THREADS // tile.threads))
    step = -(-each // together) * _MEMORY_CYCLES + each * work
    leaving = each * tile.rows * tile.columns * (tile.slices + _EPILOGUE_SLICES) / _STAGING_RATE
    return steps * step + leaving + (_LAUNCH_CYCLES if tile.split_k > 1 else 0)
