"""How a matrix product is shared among blocks and threads, and which way is likely quickest."""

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
MMA_ROWS, MMA_COLUMNS, MMA_DEPTH = 16, 8, 32


@dataclass(frozen=True)
class Product:
    batches: Extent
    rows: Extent
    columns: Extent
    depth: Extent
    dtype: str  # of the sums

    @property
    def flops(self) -> Extent:
        return 2 * self.batches * self.rows * self.columns * self.depth


@dataclass(frozen=True)
class Tile:
    """A block computes `rows` by `columns` results, taking `depth` terms at a time.

    Its workers are threads, or warps on tensor cores. There are `down` by `across` of them for
    each of `slices` shares of the depth. `parts` blocks share the whole depth.
    """

    rows: int
    columns: int
    depth: int
    down: int
    across: int
    slices: int
    parts: int
    on_tensor_cores: bool

    @property
    def threads(self) -> int:
        return self.down * self.across * self.slices * (WARP if self.on_tensor_cores else 1)

    @property
    def stride(self) -> int:
        """Words between rows in shared memory. Padding keeps a warp's reads in separate banks."""
        if self.on_tensor_cores:
            return self.depth // 2 | 16
        return self.depth + QUAD

    @property
    def operand_words(self) -> int:
        right = self.stride if self.on_tensor_cores else self.depth
        return self.rows * self.stride + self.columns * right

    def __str__(self) -> str:
        unit = "warps" if self.on_tensor_cores else "threads"
        split = f" in {self.parts} parts" if self.parts > 1 else ""
        workers = f"{self.down}x{self.across}x{self.slices} {unit}"
        return f"{self.rows}x{self.columns}x{self.depth} by {workers}{split}"


# Each quad that a thread fetches ahead takes four registers.
_MAX_FETCHED = 12

# The cost model has the usual figures of one A100 or H100 multiprocessor. It is not fitted.
# Multiply-adds and reads of shared memory in a cycle: for threads, whose reads are often the same
# word, and for tensor cores.
_RATES = {False: (128, 128), True: (1024, 64)}
_FETCH_RATE = 10  # elements a cycle, at its share of the L2 cache's bandwidth
_STAGING_RATE = 16  # sums a cycle, each written to shared memory and read back
_EPILOGUE_SLICES = 4  # finishing and storing a result costs as much as staging this many sums
_MEMORY_CYCLES = 500  # which each step waits for its fetch
_RESIDENT_THREADS = 512  # at 128 registers each
_LAUNCH_CYCLES = 4000  # two microseconds, for the kernel that adds up the parts


def tiles(product: Product, gpu: Gpu, on_tensor_cores: bool) -> list[Tile]:
    """Return the tiles that fit the device, quickest first."""
    extents = product.batches, product.rows, product.columns, product.depth
    batches, rows, columns, depth = (max(likely(n), 1) for n in extents)
    ranked: list[tuple[float, int, Tile]] = []
    for tile in _shapes(gpu, item_bytes(product.dtype), on_tensor_cores):
        is_split_well = isinstance(product.depth, int) and tile.depth * tile.parts < 2 * depth
        if tile.parts == 1 or is_split_well:
            ranked.append((cycles(tile, gpu, batches, rows, columns, depth), len(ranked), tile))
    return [tile for *_, tile in sorted(ranked)]


@cache
def _shapes(gpu: Gpu, word_bytes: int, on_tensor_cores: bool) -> list[Tile]:
    def fits(tile: Tile) -> bool:
        fetched = (tile.rows + tile.columns // (1 + on_tensor_cores)) * tile.depth // QUAD
        return (
            4 * WARP <= tile.threads <= min(gpu.block_threads, 16 * WARP)
            and tile.operand_words * word_bytes <= gpu.shared_bytes
            and tile.slices * (tile.columns + QUAD) * band(tile) * word_bytes <= gpu.shared_bytes
            and fetched <= _MAX_FETCHED * tile.threads
        )

    return list(filter(fits, _tensor_shapes() if on_tensor_cores else _thread_shapes()))


def band(tile: Tile) -> int:
    """Return the fewest rows of sums that the workers can hand over at once."""
    return tile.down * (MMA_ROWS if tile.on_tensor_cores else 1)


# Powers of two throughout, so that a thread's place is shifts and masks. A register tile ends at 64
# sums, half of the registers that let two blocks of 256 threads share a multiprocessor.
_PARTS = (1, 2, 4, 8, 16)


def _thread_shapes() -> Iterator[Tile]:
    for (height, width), down, across, slices, depth, parts in itertools.product(
        ((1, 4), (2, 4), (4, 4), (8, 4), (8, 8)),
        (1, 4, 8, 16),
        (2, 4, 8, 16),
        (1, 2, 4, 8, 16, 32, 64),
        (8, 16, 32, 64, 128, 256),
        _PARTS,
    ):
        if QUAD * slices <= depth:
            yield Tile(down * height, across * width, depth, down, across, slices, parts, False)


def _tensor_shapes() -> Iterator[Tile]:
    for (height, width), down, across, slices, depth, parts in itertools.product(
        ((16, 8), (16, 16), (16, 32), (32, 32), (32, 64)),
        (1, 2, 4),
        (1, 2, 4),
        (1, 2, 4, 8),
        (32, 64, 128, 256),
        _PARTS,
    ):
        if MMA_DEPTH * slices <= depth:
            yield Tile(down * height, across * width, depth, down, across, slices, parts, True)


def cycles(tile: Tile, gpu: Gpu, batches: int, rows: int, columns: int, depth: int) -> float:
    """Estimate the time of the busiest multiprocessor, which has `each` blocks to run."""
    blocks = batches * -(-rows // tile.rows) * -(-columns // tile.columns) * tile.parts
    steps = -(-depth // (tile.depth * tile.parts))
    each = -(-blocks // gpu.multiprocessors)
    terms = tile.rows * tile.columns * tile.depth
    reads = terms * (tile.down / tile.rows + tile.across / tile.columns)
    multiplying, reading = _RATES[tile.on_tensor_cores]
    fetches = (tile.rows + tile.columns) * tile.depth
    work = terms / multiplying + reads / reading + fetches / _FETCH_RATE
    together = max(1, min(each, _RESIDENT_THREADS // tile.threads))
    step = -(-each // together) * _MEMORY_CYCLES + each * work
    leaving = each * tile.rows * tile.columns * (tile.slices + _EPILOGUE_SLICES) / _STAGING_RATE
    return steps * step + leaving + _LAUNCH_CYCLES * (tile.parts > 1)
