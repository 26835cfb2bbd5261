"""The microkernel: the register tile and K loop of every GEMM and dense convolution."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from ...ir.symbolic import Extent, Shape, estimate
from ...targets.cpu import Cpu
from ..choices import Choices
from ..emit.kernel import Kernel, Lanes
from ..emit.memory import Memory
from ..emit.sums import GEMM_BLOCKS, BlockedSum
from ..emit.values import Value, item_bytes
from .arithmetic import Arithmetic

# Two multiply-adds start in each cycle and take four to finish, so it takes eight accumulators.
_MIN_ACCUMULATORS = 8
# Steps of K in each iteration of its loop: enough to hide the loop's own instructions.
_UNROLL = 4
# A K this short is unrolled whole.
_SHORT_K = 9
# More rows than this need more address registers than x86-64 has to spare.
_MAX_ROWS = 8
# Without FMA, LLVM moves each accumulator into its product's register, and spills beyond this.
_MAX_ACCUMULATORS_WITHOUT_FMA = 9
# Rows a fixed distance apart share an address register, so the tuner may go on to these limits.
_MAX_TUNED_ROWS = 14
_MAX_TUNED_VECTORS = 8
# Tiles that are estimated to be slower than this many others, or by this factor, never win.
_SUGGESTED_TILES = 8
_SLOWEST_SUGGESTION = 1.12
# With dynamic rows, a last panel of another width doubles the code and the time to build it.
_RAGGED_PANEL_HANDICAP = 1.03
# Rows, vectors and steps in an iteration. `smmla` takes pairs of rows and of steps; with two pairs
# of steps, LLVM loads both at once and spills.
_MATRIX_TILES = ((6, 4, 2), (8, 2, 2))
# A float16 accumulator holds two vectors' columns, and each row keeps a register of operands.
_HALF_TILES = ((8, 4, 4), (8, 2, 4))
# On 32-bit Arm, LLVM loads all of an iteration's operands first, and spills with any more.
_ARMV7_TILES = ((4, 2, 2), (4, 1, 2))


@dataclass(frozen=True)
class Tile:
    """A register tile: `rows` by `vectors` accumulators, each `width` lanes wide."""

    rows: int
    vectors: int
    width: int
    unroll: int = _UNROLL

    @property
    def columns(self) -> int:
        return self.vectors * self.width

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}"

    def cycles(self, rows: int, columns: int) -> float:
        """Estimate one step of K for a whole matrix, with its ragged edges."""
        return sum(
            tall * wide * _step_cycles(height, vectors)
            for height, tall in _pieces(rows, self.rows)
            for vectors, wide in _pieces(-(-columns // self.width), self.vectors)
        )


def _pieces(total: int, size: int) -> list[tuple[int, int]]:
    return [(size, total // size), (total % size, int(total % size > 0))]


def _step_cycles(rows: int, vectors: int) -> float:
    """Two multiply-adds or two loads in each cycle. The right operand comes from L2, at a price."""
    return max(rows * vectors, rows + vectors) / 2 + 0.05 * rows + 0.2 * vectors


def register_tiles(cpu: Cpu, arithmetic: Arithmetic, rows: Extent, columns: Extent) -> list[Tile]:
    """Return the tiles that fit in the registers, quickest first for this size of result."""
    width = cpu.vector_bytes // item_bytes(arithmetic.dtype)
    if cpu.panel_bytes:
        n = cpu.panel_bytes // cpu.vector_bytes
        return [Tile(max(min(tallest(cpu, arithmetic, n), _MAX_ROWS), 1), n, width)]
    tiles = [Tile(min(tallest(cpu, arithmetic, n), _MAX_ROWS), n, width) for n in (2, 3, 4, 1)]
    if cpu.architecture == "armv7":
        tiles = [Tile(r, vectors, width, unroll) for r, vectors, unroll in _ARMV7_TILES]

    def cost(tile: Tile) -> float:
        is_doubled = (
            isinstance(columns, int) and not isinstance(rows, int) and columns > tile.columns
        )
        handicap = _RAGGED_PANEL_HANDICAP if is_doubled and columns % tile.columns else 1
        return handicap * tile.cycles(estimate(rows), estimate(columns))

    # For so few columns, a wider panel would be mostly padding.
    is_narrow = isinstance(columns, int) and columns <= width
    return sorted(tiles, key=lambda tile: tile.vectors if is_narrow else cost(tile))


def tallest(cpu: Cpu, arithmetic: Arithmetic, vectors: int) -> int:
    # Besides the accumulators: a row of the right operand and a broadcast of the left.
    # With no register at all to spare, LLVM spills.
    spare = vectors + 1 + max(arithmetic.spare_registers(cpu), 1)
    height = (cpu.vector_registers - spare) // vectors
    if not cpu.has_fma and arithmetic.dtype.startswith("float"):
        height = min(_MAX_ACCUMULATORS_WITHOUT_FMA // vectors, height)
    if cpu.has_indexed_lanes:  # each row holds several steps of the left operand
        height = min((cpu.vector_registers - vectors - 1) // (vectors + 1), height)
    return height


def choose_tile(
    choices: Choices,
    cpu: Cpu,
    arithmetic: Arithmetic,
    rows: Extent,
    columns: Extent,
    prefix: str = "",
) -> Tile:
    """Declare the knobs for a tile and its unrolling. `prefix` tells a kernel's GEMMs apart."""
    if arithmetic.is_matrix or arithmetic.operand == "float16":
        shapes = _MATRIX_TILES if arithmetic.is_matrix else _HALF_TILES
        tiles = [Tile(r, vectors, cpu.vector_bytes // 4, unroll) for r, vectors, unroll in shapes]
        tiles.sort(key=lambda tile: tile.cycles(estimate(rows), estimate(columns)))
        return choices.pick(f"{prefix}tile", tiles)
    default = register_tiles(cpu, arithmetic, rows, columns)[0]
    height, length = estimate(rows), estimate(columns)
    fitting = [
        Tile(r, vectors, default.width)
        for vectors in range(1, _MAX_TUNED_VECTORS + 1)
        for r in range(1, min(tallest(cpu, arithmetic, vectors), _MAX_TUNED_ROWS) + 1)
        if vectors == default.vectors or not cpu.panel_bytes
    ]
    # Tiles that reach past the result on one side all come to the same code.
    distinct: dict[tuple[int, int], Tile] = {}
    for tile in [default, *sorted(fitting, key=lambda tile: tile.cycles(height, length))]:
        is_near = tile.cycles(height, length) <= _SLOWEST_SUGGESTION * default.cycles(
            height, length
        )
        if tile == default or (is_near and (tile.vectors > 1 or tile.rows <= _MAX_ROWS)):
            distinct.setdefault((min(tile.rows, height), min(tile.columns, length)), tile)
    # The estimate knows nothing of the caches, so each width is tried once before any is twice.
    tiles = list(distinct.values())[: 2 * _SUGGESTED_TILES]
    ranks = {t: sum(u.vectors == t.vectors for u in tiles[:i]) for i, t in enumerate(tiles)}
    suggested = sorted(tiles, key=ranks.__getitem__)[:_SUGGESTED_TILES]
    tile = choices.pick(f"{prefix}tile", suggested, also=fitting)
    return replace(tile, unroll=choices.number(f"{prefix}unroll", default.unroll, (1, 2, 4, 8)))


def for_height(
    kernel: Kernel,
    tile: Tile,
    rows: Extent,
    remaining: Extent,
    emit: Callable[[Tile], None],
    spacing: int = 1,
) -> None:
    """Emit a tile's code for each height that it may have, when `remaining` of `rows` are left.

    With dynamic rows the heights are `spacing` apart, so a tile may be too tall by one less.
    """

    def choose(height: int, *others: int) -> None:
        is_shorter = bool(others) and kernel.less(remaining, others[0] + 1)
        kernel.branch(is_shorter, lambda: choose(*others), lambda: emit(replace(tile, rows=height)))

    if isinstance(rows, int):
        choose(*(n for n in (tile.rows, rows % tile.rows) if 0 < n <= rows))
    else:
        choose(*range(tile.rows, 1, -spacing), 1)


class Accumulators:
    """The accumulators of a register tile. A small one keeps several copies, to hide latency."""

    def __init__(self, kernel: Kernel, arithmetic: Arithmetic, tile: Tile, steps: Extent) -> None:
        """`steps` is how many all the calls of `add` will take between them."""
        self._kernel, self._tile, self._arithmetic = kernel, tile, arithmetic
        dtype = arithmetic.dtype
        size, copies = tile.rows * tile.vectors, 1
        while size * copies * 1.5 <= _MIN_ACCUMULATORS and copies < tile.unroll:
            copies *= 2
        self._copies = [
            [
                [kernel.variable(dtype, tile.width, 0) for _ in range(tile.vectors)]
                for _ in range(tile.rows)
            ]
            for _ in range(copies)
        ]
        every = [total for copy in self._copies for row in copy for total in row]
        self._blocks = BlockedSum(kernel, every, steps, GEMM_BLOCKS, in_scratch=True)

    def add(
        self,
        k_size: Extent,
        left: Callable[[int, Extent], Value],
        right: Callable[[Extent, Extent, Lanes], Value],
        each_iteration: Callable[[], None] | None = None,
    ) -> None:
        """Add `left(row, step) * right(step, column, lanes)` for each step up to `k_size`.

        `left` must read through `Arithmetic.read`, since it may be given a vector of steps.
        """
        k, tile = self._kernel, self._tile
        lanes, unroll = k.lanes(tile.width), tile.unroll

        def steps(first: Extent, count: int, apart: Extent = 1) -> None:
            held = self._left_vectors(left, first, count) if apart == 1 else []
            for offset in range(count):
                step, acc = first + offset * apart, self._copies[offset % len(self._copies)]
                columns = (v * tile.width + lanes.index for v in range(tile.vectors))
                row = [right(step, column, lanes) for column in columns]
                for r, totals in enumerate(acc):
                    factor = held[r].shuffle([offset] * tile.width) if held else left(r, step)
                    for total, vector in zip(totals, row, strict=True):
                        total.set(self._arithmetic.multiply_add(factor, vector, total.value))

        if isinstance(k_size, int) and k_size <= _SHORT_K:
            steps(0, k_size)
            self._blocks.count(k_size)
            return
        with k.loop(k_size // unroll) as iteration:
            if each_iteration:
                each_iteration()
            if len(self._copies) > 1:
                # Few rows are bound by memory, which delivers several streams quicker than one.
                steps(iteration, unroll, k_size // unroll)
            else:
                steps(iteration * unroll, unroll)
            self._blocks.count(unroll)
        if k_size % unroll != 0:
            with k.loop(k_size % unroll) as rest:
                steps(k_size // unroll * unroll + rest, 1)

    def _left_vectors(
        self, left: Callable[[int, Extent], Value], first: Extent, count: int
    ) -> list[Value]:
        """Load a vector of steps for each row, if multiply-adds can take its lanes one by one."""
        if not self._kernel.cpu.has_indexed_lanes or count != self._tile.width:
            return []
        if self._arithmetic.operand == "bfloat16":  # LLVM does not fold the lane into `bfdot`
            return []
        lanes = self._kernel.lanes(count)
        vectors = [left(r, first + lanes.index) for r in range(self._tile.rows)]
        assert all(vector.width == count for vector in vectors)
        return vectors

    def add_tile(self, read: Callable[[int, Extent, Lanes], Value]) -> None:
        """Add `read(row, column, lanes)` to each accumulator."""
        lanes = self._kernel.lanes(self._tile.width)
        for r, totals in enumerate(self._copies[0]):
            for v, total in enumerate(totals):
                total.set(total.value + read(r, v * lanes.width + lanes.index, lanes))

    def store(self, memory: Memory, at: Callable[[int, Extent], Shape]) -> None:
        """Store each accumulator to `memory[at(row, column)]`."""
        lanes = self._kernel.lanes(self._tile.width)
        for r, vectors in enumerate(self.totals()):
            for v, total in enumerate(vectors):
                memory.write(at(r, v * lanes.width + lanes.index), total, lanes)

    def totals(self) -> list[list[Value]]:
        self._blocks.finish()
        first, *others = self._copies
        return [
            [sum((copy[r][v].value for copy in others), total.value) for v, total in enumerate(row)]
            for r, row in enumerate(first)
        ]
