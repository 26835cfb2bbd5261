"""GEMMs on Intel's AMX, whose instructions multiply matrices of 16 rows by 64 bytes.

Its loads need rows a fixed distance apart, so each task first packs its rows of the left operand.
For a convolution, that is im2col.
"""

from __future__ import annotations

import itertools
import math
import struct
from dataclasses import dataclass
from functools import partial

from tvm import ir, tirx

from ...ir.symbolic import Extent, Shape, ceil_div, estimate, minimum
from ...ir.te import Scalar, int64
from ...targets.cpu import Cpu
from ..choices import Choices
from ..emit.kernel import Kernel, Lanes, both, negated
from ..emit.memory import Memory
from ..emit.values import Value, intrinsic_call, item_bytes
from .arithmetic import AMX_SIDE
from .blocking import Blocking, Gemm, choose_block, choose_blocking
from .gemm import GemmEmitter, Place
from .microkernel import Tile
from .prefetching import next_panel

# Two by two accumulators and two of each operand fill the eight tile registers.
_TILE = Tile(2 * AMX_SIDE, 2, AMX_SIDE, unroll=AMX_SIDE)
_LEFT, _RIGHT = 4, 6
# For `ldtilecfg`: palette 1, then the bytes of a row and the rows of each register.
_CONFIGURATION = struct.unpack("<8q", struct.pack("<B15x8H16x8B8x", 1, *[64] * 8, *[AMX_SIDE] * 8))
# Fewer tasks than this leave threads idle while the last ones finish.
_MIN_TASKS = 12
# However long they are, so many rows share each panel that comes from memory.
_MIN_TILES_IN_BLOCK = 2


def choose_emitter(choices: Choices, gemm: Gemm, cpu: Cpu) -> tuple[Blocking, type[GemmEmitter]]:
    """Return the blocking of a GEMM of any arithmetic, and what emits it."""
    if gemm.arithmetic.is_amx:
        return _choose_blocking(choices, gemm, cpu), AmxEmitter
    return choose_blocking(choices, gemm, cpu), GemmEmitter


def _choose_blocking(choices: Choices, gemm: Gemm, cpu: Cpu) -> Blocking:
    """Keep in L2 all the weights if they fit, or else a block of packed rows."""
    count, row_bytes = max(-(-estimate(gemm.rows) // _TILE.rows), 1), estimate(gemm.steps) * 4
    fits = estimate(gemm.columns) * row_bytes <= cpu.l2_bytes // 4
    all_panels = choices.flag("all panels", fits and count * estimate(gemm.batches) >= _MIN_TASKS)
    if all_panels:
        tiles = choose_block(choices, 1, [n for n in (2, 4) if n < count])
    else:
        most = max(cpu.l2_bytes // 2 // (_TILE.rows * row_bytes), _MIN_TILES_IN_BLOCK)
        default = -(-count // -(-count // most)) if isinstance(gemm.rows, int) else min(most, 16)
        tiles = choose_block(choices, default, [-(-count // blocks) for blocks in (1, 2, 4, 8)])
    return Blocking(
        _TILE,
        tiles,
        all_panels,
        fetches_panels=not all_panels and choices.flag("fetch panels", True),
        fetches_results=choices.flag("fetch results", not all_panels),
    )


@dataclass(frozen=True)
class AmxEmitter(GemmEmitter):
    def emit(self) -> None:
        k, gemm, blocking = self.kernel, self.gemm, self.blocking
        block_rows, chunks = blocking.tiles * _TILE.rows, self.panels.shape[2] // AMX_SIDE
        packed = Memory.scratch(k, gemm.dtype, (2 * blocking.tiles, chunks, AMX_SIDE, AMX_SIDE))
        sums = Memory.scratch(k, gemm.dtype, (_TILE.rows, _TILE.columns))
        panels = 1 if blocking.all_panels else self.panels.shape[1]
        grid = (gemm.batches, ceil_div(gemm.rows, block_rows), panels)
        _configure(k)
        with k.tasks(math.prod(grid)) as task:
            batch, block, chosen = k.unravel(task, grid)
            height = k.let(minimum(gemm.rows - block * block_rows, block_rows), block_rows)
            with k.when(negated(both(k.follows_on(task), k.less(0, chosen))), 1 / estimate(panels)):
                self._pack(packed, batch, block * block_rows, height)
            count = k.let(ceil_div(height, _TILE.rows), blocking.tiles)

            def columns(panel: Extent, width: Extent) -> None:
                with k.loop(count) as position:
                    tile = block * blocking.tiles + position
                    place = Place(batch, panel, width, tile, position, count, 0, None)
                    self._tile(place, packed, sums)

            if blocking.all_panels:
                self._all_panels(columns)
            else:
                self._one_panel(chosen, columns)
        _execute(k, "llvm.x86.tilerelease")

    def _pack(self, packed: Memory, batch: Extent, first: Extent, height: Extent) -> None:
        k, gemm, feed = self.kernel, self.gemm, self.left(batch, first)
        with k.loop(height) as r:

            def write(step: Extent, value: Value, lanes: Lanes) -> None:
                at = (r // AMX_SIDE, step // AMX_SIDE, r % AMX_SIDE, step % AMX_SIDE + lanes.index)
                packed.write(at, value.broadcast(lanes.width), lanes)

            # The weights past K are zeros, but a stale NaN would survive those.
            if gemm.dtype == "float32" and gemm.steps % AMX_SIDE != 0:
                last = (packed.shape[1] - 1) * AMX_SIDE
                write(last, k.constant(0, gemm.dtype), k.lanes(AMX_SIDE))
            for k_range in feed([k.let(first + r, gemm.rows - 1)]):
                assert isinstance(k_range.k_size, int)
                # No vector reads past its range, or is written across two chunks.
                width = AMX_SIDE if gemm.is_one_k_range else math.gcd(k_range.k_size, AMX_SIDE)
                done = 0
                while done < k_range.k_size:
                    if count := (k_range.k_size - done) // width:
                        with k.loop(count) as i:
                            step, lanes = done + i * width, k.lanes(width)
                            value = k_range.read(0, step + lanes.index)
                            write(k_range.start + step, value, lanes)
                    done, width = done + count * width, width // 2

    def _tile(self, place: Place, packed: Memory, sums: Memory) -> None:
        k, gemm, first = self.kernel, self.gemm, place.tile * _TILE.rows
        assert isinstance(place.width, int)
        height = k.let(minimum(gemm.rows - first, _TILE.rows), _TILE.rows)
        if self.blocking.fetches_results:
            with k.loop(height) as r:
                self._fetch_results(place, [k.let(first + r, gemm.rows - 1)])
        multiply = partial(self._multiply, place, packed, sums)
        is_short = gemm.rows % _TILE.rows != 0 and k.less(height, AMX_SIDE + 1)
        k.branch(is_short, partial(multiply, 1), partial(multiply, 2))
        offsets = self._zero_point_shares(place)

        def total(r: Extent, column: Extent, lanes: Lanes) -> Value:
            value = sums.read((r, column), lanes)
            return value + offsets[column - lanes.index] if offsets else value

        self._finish_in_loop(place, _TILE, height, total)

    def _zero_point_shares(self, place: Place) -> dict[Extent, Value]:
        if self.zero is None:
            return {}
        lanes, share = self.kernel.lanes(AMX_SIDE), self.zero.cast("int32") * -1
        totals = (self.matrix(place.batch), place.panel, self.panels.shape[2] - 1)
        return {
            column: self.panels.read((*totals, column + lanes.index), lanes) * share
            for column in range(0, _TILE.columns, AMX_SIDE)
        }

    def _multiply(self, place: Place, packed: Memory, sums: Memory, tall: int) -> None:
        k, panels, matrix = self.kernel, self.panels, self.matrix(place.batch)
        assert isinstance(place.width, int)
        pieces = list(itertools.product(range(tall), range(-(-place.width // AMX_SIDE))))
        following = panels.position((matrix, place.panel + 1, 0, 0))
        fetch = next_panel(
            panels, following, panels.shape[2], place.position, place.count, _TILE
        ).start()
        for i, j in pieces:
            _execute(k, "llvm.x86.tilezero", 2 * i + j)
        with k.loop(packed.shape[1]) as chunk:
            for i, j in pieces:
                if j == 0:
                    at: Shape = (2 * place.position + i, chunk, 0, 0)
                    _execute(k, "llvm.x86.tileloadd64", _LEFT + i, *_rows_at(packed, at))
                if i == 0:
                    at = (matrix, place.panel, chunk * AMX_SIDE, j * AMX_SIDE)
                    _execute(k, "llvm.x86.tileloadd64", _RIGHT + j, *_rows_at(panels, at))
                _execute(k, self.gemm.arithmetic.intrinsics[0], 2 * i + j, _LEFT + i, _RIGHT + j)
            if self.blocking.fetches_panels:
                fetch()
        for i, j in pieces:
            rows = _rows_at(sums, (i * AMX_SIDE, j * AMX_SIDE))
            _execute(k, "llvm.x86.tilestored64", 2 * i + j, *rows)


def _configure(k: Kernel) -> None:
    """The thread may have run other code since the last call, so every call does this."""
    k.uses_amx = True
    memory = Memory.scratch(k, "int64", (len(_CONFIGURATION),))
    for position, word in enumerate(_CONFIGURATION):
        memory.store(position, k.constant(word, "int64"))
    _execute(k, "llvm.x86.ldtilecfg", _rows_at(memory, (0,))[0])


def _rows_at(memory: Memory, indices: Shape) -> tuple[Scalar, Scalar]:
    """Return a pointer to an element, and the bytes from one row to the next."""
    k, size = memory.kernel, item_bytes(memory.dtype)
    address = tirx.Add(memory.start, k.index(memory.position(indices) * size))
    assert isinstance(memory.shape[-1], int)
    return ir.Call("tirx.reinterpret", [address], ret_ty="handle"), int64(memory.shape[-1] * size)


def _execute(k: Kernel, intrinsic: str, *operands: int | Scalar) -> None:
    """An int is the number of a tile register."""
    arguments = [tirx.const(x, "int8") if isinstance(x, int) else x for x in operands]
    k.emit(tirx.Evaluate(intrinsic_call(intrinsic, "void", arguments, pure=False)))
