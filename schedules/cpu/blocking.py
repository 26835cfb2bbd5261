"""How a product is cut into tasks that suit the caches."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ...targets.cpu import Cpu
from ..symbolic import Extent, ceil_div, estimate
from .arithmetic import Arithmetic
from .tiles import Tile, register_tiles
from .values import item_bytes

# Fewer tasks than this leave threads idle while the last ones finish.
_FEWEST_TASKS = 16
# A panel that is used for this many rows arrives from memory in less time than they take.
_ROWS_TO_HIDE_MEMORY = 48
# Even rows of 4,096 floats then take only 4 MB of the cache that the cores share.
_ROWS_IN_SHARED_CACHE = 256


@dataclass(frozen=True)
class Product:
    """`batches` results of `rows` by `columns`, each element a sum of `depth` terms."""

    batches: Extent
    rows: Extent
    columns: Extent
    depth: Extent
    arithmetic: Arithmetic
    is_one_segment: bool
    row_bytes: Extent  # how much of the left operand each further row brings into the cache

    @property
    def dtype(self) -> str:
        return self.arithmetic.dtype

    @property
    def steps(self) -> Extent:
        return self.arithmetic.steps(self.depth)

    @property
    def flops(self) -> Extent:
        return 2 * self.batches * self.rows * self.columns * self.depth

    def cycles(self, cpu: Cpu) -> Extent:
        """With few rows, reading the weights takes as long as two more."""
        width = cpu.vector_bytes // item_bytes(self.dtype)
        return self.batches * (self.rows + 2) * ceil_div(self.columns * (self.steps + 4), 2 * width)


@dataclass(frozen=True)
class Blocking:
    """A task is up to `tiles` tiles of rows, against one panel or against all of them."""

    tile: Tile
    tiles: int
    all_panels: bool
    slices: int = 1  # of the depth. All the tiles of a task go over one before the next.

    def __str__(self) -> str:
        return f"{self.tile} block {self.tiles * self.tile.rows}x{'all' if self.all_panels else 1}"


def blockings(product: Product, cpu: Cpu) -> Iterator[Blocking]:
    """Keep the weights in L2 and stream the rows if they fit, or else the other way round."""
    rows = estimate(product.rows)
    weight_bytes = estimate(product.columns * product.steps) * item_bytes(product.dtype)
    for tile in register_tiles(cpu, product.arithmetic, product.rows, product.columns):
        count = max(-(-rows // tile.rows), 1)
        fitting = cpu.l2_bytes // 2 // max(estimate(product.row_bytes), 1)
        # If too few rows fit in L2 they come from the shared cache anyway, and more is better.
        most = (fitting if fitting >= _ROWS_TO_HIDE_MEMORY else _ROWS_IN_SHARED_CACHE) // tile.rows
        if isinstance(product.rows, int):
            most = -(-count // -(-count // most))
        by_panel, by_rows = (
            Blocking(tile, most, False, _slices(product, tile, cpu)),
            Blocking(tile, 1, True),
        )
        fits = weight_bytes <= cpu.l2_bytes // 2
        if fits and count * estimate(product.batches) >= _FEWEST_TASKS:
            yield from (by_rows, by_panel)
        else:
            yield from (by_panel, by_rows)


def _slices(product: Product, tile: Tile, cpu: Cpu) -> int:
    """Cut a deep panel into equal slices, such that one and the next stay in L2 beside the rows."""
    depth = product.steps
    if not product.is_one_segment or not isinstance(depth, int):
        return 1
    fewest = -(-depth * tile.columns * item_bytes(product.dtype) * 8 // cpu.l2_bytes)
    return next((n for n in range(fewest, 2 * fewest) if depth % n == 0), 1)
