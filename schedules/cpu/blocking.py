"""Cache blocking: how a GEMM is cut into tasks."""

from __future__ import annotations

from dataclasses import dataclass

from ...ir.symbolic import Extent, at_most, ceil_div, estimate
from ...targets.cpu import Cpu
from ..choices import Choices
from ..emit.values import item_bytes
from .arithmetic import Arithmetic
from .microkernel import Tile, choose_tile

# Fewer tasks than this leave threads idle while the last ones finish.
_MIN_TASKS = 16
# A panel that is used for this many rows arrives from memory in less time than they take.
_ROWS_TO_HIDE_MEMORY = 48
# With more rows, a separate pass that packs their panels is too small a part to matter.
_MAX_ROWS_PACKING_IN_TASKS = 96
# Even rows of 4,096 floats then take only 4 MB of the cache that the cores share.
_ROWS_IN_SHARED_CACHE = 256
# The rows and results that stream through L2 need no more of it, if it is large.
_STREAMED_BYTES = 768 << 10
# A thinner K slice spends more on spilling its accumulators than any cache gives back.
_MIN_K_SLICE = 64
# The slices' sums are added in one chain, which must not be long enough to drift.
_MAX_K_SLICES = 128
_MAX_TILES_IN_BLOCK = 4096
# Over vectors, with operands from L2. At its peak it is eight.
_AMX_GAIN = 4


@dataclass(frozen=True)
class Gemm:
    """The size of a batched GEMM: M is `rows`, N is `columns` and K is `k_size`."""

    batches: Extent
    rows: Extent
    columns: Extent
    k_size: Extent
    arithmetic: Arithmetic
    row_bytes: Extent = 0  # how much of the left operand each further row brings into the cache
    is_one_k_range: bool = True
    has_many_rows: bool = False  # so that the height of the last tile matters little
    is_packed_in_run: bool = False  # the right operand

    @property
    def dtype(self) -> str:
        return self.arithmetic.dtype

    @property
    def steps(self) -> Extent:
        return self.arithmetic.steps(self.k_size)

    @property
    def flops(self) -> Extent:
        return 2 * self.batches * self.rows * self.columns * self.k_size

    def divides(self, slices: int) -> bool:
        return self.steps % (slices * self.arithmetic.steps_at_once) == 0

    def cycles(self, cpu: Cpu) -> Extent:
        """With few rows, reading the weights takes as long as two more."""
        width = cpu.vector_bytes // item_bytes(self.dtype)
        steps = self.steps // _AMX_GAIN if self.arithmetic.is_amx else self.steps
        return self.batches * (self.rows + 2) * ceil_div(self.columns * (steps + 4), 2 * width)


@dataclass(frozen=True)
class Blocking:
    """A task is up to `tiles` tiles of rows, against one panel or against all of them."""

    tile: Tile
    tiles: int
    all_panels: bool
    slices: int = 1  # of K. All the tiles of a task go over one before the next.
    is_panel_major: bool = False  # whether threads share out the panels, not the blocks of rows
    fetches_panels: bool = False  # the next one, during the present one
    fetches_results: bool = False  # what a tile's epilogue will touch, during its K loop
    fetches_rows: bool = False  # of the left operand: the next tile's, during the present one
    lookahead: int = 0  # how many steps ahead the panel is fetched into L1, if at all
    finishes_in_loop: bool = False  # even where the epilogue could work on the registers

    def __str__(self) -> str:
        return f"{self.tile} block {self.tiles * self.tile.rows}x{'all' if self.all_panels else 1}"


def choose_blocking(choices: Choices, gemm: Gemm, cpu: Cpu) -> Blocking:
    """Keep the weights in L2 and stream the rows if they fit, or else the other way round."""
    tile = choose_tile(choices, cpu, gemm.arithmetic, gemm.rows, gemm.columns)
    count = max(-(-estimate(gemm.rows) // tile.rows), 1)
    weight_bytes = estimate(gemm.columns * gemm.steps) * item_bytes(gemm.dtype)
    room = max(cpu.l2_bytes // 2, cpu.l2_bytes - _STREAMED_BYTES)
    fits = weight_bytes <= room and count * estimate(gemm.batches) >= _MIN_TASKS
    # A batch of matrices that are packed in each run would go through memory three times.
    is_packed_by_tasks = (
        gemm.is_packed_in_run
        and at_most(gemm.rows, _MAX_ROWS_PACKING_IN_TASKS)
        and estimate(gemm.batches) * weight_bytes > room
    )
    all_panels = choices.flag("all panels", fits and not is_packed_by_tasks)
    if all_panels:
        tiles = choose_block(choices, 1, [n for n in (2, 4, 8, 16) if n < count])
    else:
        shares = [-(-count // blocks) for blocks in (1, 2, 4, 8, 16)]
        tiles = choose_block(choices, _tiles_in_cache(gemm, tile, count, cpu), shares)
    slices, k_size = 1 if all_panels else _slices(gemm, tile, cpu), gemm.steps
    if gemm.is_one_k_range and isinstance(k_size, int):
        even = [n for n in (2, 3, 4, 6, 8) if gemm.divides(n) and k_size // n >= _MIN_K_SLICE]
        slices = choices.number("slices", slices, [1, *even])
    has_blocks = not all_panels and (count > tiles or not isinstance(gemm.rows, int))
    return Blocking(
        tile,
        tiles,
        all_panels,
        slices,
        is_panel_major=has_blocks and choices.flag("panel major", False),
        fetches_panels=(tiles > 1 or not all_panels)
        and choices.flag("fetch panels", not all_panels),
        fetches_results=choices.flag("fetch results", not all_panels or is_streamed(gemm, cpu)),
        fetches_rows=all_panels and is_streamed(gemm, cpu),
        lookahead=choices.pick("lookahead", (0, 8, 24)),
        finishes_in_loop=choices.flag("finish in loop", False),
    )


def is_streamed(gemm: Gemm, cpu: Cpu) -> bool:
    """Say whether the rows and results are too many for L2, and so are worth prefetching."""
    row_bytes = gemm.row_bytes + gemm.columns * item_bytes(gemm.dtype)
    return estimate(gemm.batches * gemm.rows * row_bytes) > cpu.l2_bytes


def choose_block(choices: Choices, default: int, others: list[int]) -> int:
    """Declare the knob for how many tiles of rows make a block."""
    return choices.number("block", default, others, _MAX_TILES_IN_BLOCK)


def _tiles_in_cache(gemm: Gemm, tile: Tile, count: int, cpu: Cpu) -> int:
    fitting = cpu.l2_bytes // 2 // max(estimate(gemm.row_bytes), 1)
    # If too few rows fit in L2 they come from the shared cache anyway, and more is better.
    most = (fitting if fitting >= _ROWS_TO_HIDE_MEMORY else _ROWS_IN_SHARED_CACHE) // tile.rows
    return -(-count // -(-count // most)) if isinstance(gemm.rows, int) else most


def _slices(gemm: Gemm, tile: Tile, cpu: Cpu) -> int:
    """Cut K into equal slices, such that one and the next stay in L2 beside the rows."""
    k_size = gemm.steps
    if not gemm.is_one_k_range or not isinstance(k_size, int):
        return 1
    fewest = -(-k_size * tile.columns * item_bytes(gemm.dtype) * 8 // cpu.l2_bytes)
    fewest = min(fewest, _MAX_K_SLICES // 2)
    return next((n for n in range(fewest, 2 * fewest) if gemm.divides(n)), 1)
