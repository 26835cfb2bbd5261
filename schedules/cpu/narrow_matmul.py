"""Matmul with narrow weights: a GEMV for a row or two, and a GEMM for more, on one copy of them.

The GEMV is bound by memory, and decodes in registers. The GEMM decodes a slice of some panels
into scratch once for a block of rows. With dynamic rows both are built, and one has no tasks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from ...ir.problems import NarrowMatmul
from ...ir.symbolic import Extent, ceil_div, maximum, minimum, unravel
from ...targets.cpu import Cpu
from ..emit.builder import Algorithm, KernelBuilder
from ..emit.evaluator import Evaluator
from ..emit.kernel import CACHE_LINE, Lanes
from ..emit.memory import Memory
from ..emit.values import Value, Variable, item_bytes
from .microkernel import Tile
from .narrow_arithmetic import IntegerDot, integer_dots
from .narrow_operands import Operands, Reader, WeightGroup, prepare_operands

# From here on, one register tile of the GEMM costs less than a GEMV for each row.
_MIN_GEMM_ROWS = 3
# Memory delivers four distant streams about half again as fast as one.
_STREAMS = 4
# In bytes of each stream: about what arrives during one trip to memory.
_LOOKAHEAD = 1024
# Decoding a panel is then a few percent of the work on it.
_MAX_BLOCK_ROWS = 128
# A decoded slice takes half of the smallest L1 cache, and leaves the rest to the activations.
_SLICE_BYTES = 16 << 10


def candidates(problem: NarrowMatmul, cpu: Cpu) -> Iterator[Algorithm]:
    if problem.stored[0].shape[-1] != cpu.vector_bytes // 4:
        return
    # One way only: which is taken changes the answer, and tuning must not.
    dot = next(iter(integer_dots(cpu, problem.format)), None)
    yield "narrow", partial(_emit, problem, dot)


def _emit(problem: NarrowMatmul, dot: IntegerDot | None, builder: KernelBuilder) -> None:
    operands = prepare_operands(builder, problem, dot)
    is_many = minimum(maximum(operands.rows - _MIN_GEMM_ROWS + 1, 0), 1)
    if is_many != 1:
        _emit_gemv(builder, operands, 1 - is_many)
    if is_many != 0:
        _emit_gemm(builder, operands, is_many)


def _name(kind: str, operands: Operands) -> str:
    codes, format = operands.problem.stored[0], operands.format
    weights = f"int{format.bits}" if operands.has_scales else str(codes.tensor.dtype)
    return f"{kind} {weights} by {operands.dot.operand if operands.dot else 'float32'}"


class _Epilogue:
    def __init__(self, builder: KernelBuilder, evaluator: Evaluator, operands: Operands) -> None:
        self._kernel, self._finish = evaluator.kernel, builder.epilogue(evaluator)
        *self._rows, self._columns = operands.problem.result.shape

    def apply(
        self, row: Extent, first: Extent, count: int, read: Callable[[Extent, Lanes], Value]
    ) -> None:
        """Take up to `count` columns of a row, from `first` on, to the output."""
        k = self._kernel

        def body(column: Extent, lanes: Lanes) -> None:
            self._finish((*unravel(row, self._rows), first + column), read(column, lanes), lanes)

        length: Extent = count
        if self._columns % count != 0:
            length = k.let(minimum(self._columns - first, count), count)
        k.vectors(length, k.width("float32"), body)

    def prefetch(self, row: Extent, first: Extent, count: int) -> None:
        """Rows this far apart defeat the CPU's own prefetcher."""
        k, zero = self._kernel, self._kernel.constant(0, "float32")
        for offset in range(0, count, CACHE_LINE // 4):
            at = (*unravel(row, self._rows), first + offset)
            k.prefetch_for(partial(self._finish, at, zero, k.lanes(1)), row)


def _add_group(
    reader: Reader,
    rows: Sequence[Extent],
    group: Extent,
    weights: Sequence[WeightGroup],
    acc: Sequence[Sequence[Variable]],
) -> None:
    results = reader.accumulate(rows, group, weights, [[x.value for x in row] for row in acc])
    for variables, values in zip(acc, results, strict=True):
        for variable, value in zip(variables, values, strict=True):
            variable.set(value)


def _emit_gemv(builder: KernelBuilder, operands: Operands, is_used: Extent) -> None:
    (columns, k_size), rows = operands.format.shape, operands.rows
    streams = min(builder.choices.number("streams", _STREAMS, (2, 3, 6)), operands.panels)
    ahead = builder.choices.number("lookahead", _LOOKAHEAD, (256, 512, 2048))
    tasks = -(-operands.panels // streams)
    # Memory delivers about eight bytes in a cycle.
    cycles = is_used * rows * (columns * k_size * operands.format.bits // 64 + 1)
    flops = is_used * rows * 2 * columns * k_size
    with builder.kernel(_name("gemv", operands), flops, cycles) as evaluator:
        k, reader = evaluator.kernel, Reader(operands, builder, evaluator)
        epilogue, width = _Epilogue(builder, evaluator, operands), reader.width
        results, lanes = Memory.scratch(k, "float32", (streams, width)), k.lanes(width)
        with k.tasks(is_used * tasks) as task, k.loop(rows) as row:
            last = operands.panels - 1
            panels = [k.let(minimum(task + i * tasks, last), last) for i in range(streams)]
            acc = [k.variable("float32", width, 0) for _ in panels]
            with k.loop(operands.groups) as group:
                for panel in panels:
                    reader.prefetch(panel, group, ahead, level=1)
                _add_group(reader, [row], group, [reader.weights(p, group) for p in panels], [acc])
            for i, total in enumerate(acc):
                results.write((i, lanes.index), total.value, lanes)
            with k.loop(streams) as stream, k.when(k.less(task + stream * tasks, last + 1)):
                first = k.let(task + stream * tasks, last) * width
                epilogue.apply(row, first, width, partial(_read_row, results, stream))


def _default_tile(cpu: Cpu, operands: Operands) -> tuple[int, int]:
    """Return the rows and vectors of accumulators. Integers need a register for their products."""
    if cpu.has_indexed_lanes:
        return 4, 4
    if cpu.vector_registers >= 32:
        return (6, 2) if operands.dot else (8, 3)  # integers also keep their float totals
    return (6, 2) if cpu.has_fma and not operands.dot else (4, 2)


def _emit_gemm(builder: KernelBuilder, operands: Operands, is_used: Extent) -> None:
    (columns, k_size), rows, choices = operands.format.shape, operands.rows, builder.choices
    height, vectors = _default_tile(builder.cpu, operands)
    height = choices.number("rows", height, (height - 1, height + 1))
    tile = Tile(height, min(vectors, operands.panels), builder.cpu.vector_bytes // 4)
    max_tiles = choices.number("block", _MAX_BLOCK_ROWS, (32, 64, 256)) // height
    tiles = ceil_div(rows, height)
    blocks, strips = ceil_div(tiles, max_tiles), -(-operands.panels // tile.vectors)
    slice_bytes = choices.number("slice bytes", _SLICE_BYTES, (8 << 10, 32 << 10, 64 << 10))
    slices = -(-operands.groups * operands.steps * tile.columns * 4 // slice_bytes)

    cycles = is_used * rows * (operands.panels * operands.groups * operands.steps // 2 + 1)
    name, flops = f"{_name('gemm', operands)} {tile}", is_used * rows * 2 * columns * k_size
    with builder.kernel(name, flops, cycles) as evaluator:
        k, reader = evaluator.kernel, Reader(operands, builder, evaluator)
        decoded = _DecodedSlice(reader, -(-operands.groups // slices), tile.vectors)
        totals = Memory.scratch(k, "float32", (max_tiles * height, tile.columns))
        gemm = _Gemm(reader, _Epilogue(builder, evaluator, operands), decoded, totals, tile)
        with k.tasks(is_used * blocks * strips) as task:
            block, strip = k.let(task // strips), k.let(task % strips, strips - 1)
            first = k.let(tiles * block // blocks)
            gemm.emit_task(strip, first, k.let(tiles * (block + 1) // blocks - first, max_tiles))


@dataclass(frozen=True)
class _Gemm:
    reader: Reader
    epilogue: _Epilogue
    decoded: _DecodedSlice
    totals: Memory  # of a block's rows, from one slice of K to the next
    tile: Tile

    def emit_task(self, strip: Extent, first_tile: Extent, tiles: Extent) -> None:
        k, operands, tile = self.reader.kernel, self.reader.operands, self.tile
        size, rows = self.decoded.groups, operands.rows
        slices, column = -(-operands.groups // size), strip * tile.columns
        fetch = _next_strip_fetcher(self.reader, strip, tile.vectors, tiles)
        with k.loop(slices) as part:
            start, is_last = part * size, k.less(slices - 2, part)
            count = k.let(minimum(operands.groups - start, size), size)
            self.decoded.fill(strip, start, count)
            with k.loop(tiles) as position:
                first = (first_tile + position) * tile.rows
                slot = position * tile.rows if slices > 1 else 0
                # Past the last row, a tile repeats it. LLVM would redo what it sees in the K loop.
                clamped = [k.hidden(minimum(first + r, rows - 1)) for r in range(tile.rows)]
                indices = [k.let(index, rows - 1) for index in clamped]
                with k.when(is_last):
                    for row in indices:
                        self.epilogue.prefetch(row, column, tile.columns)
                accumulate = partial(self._accumulate, slot, start, count, fetch)
                self._shortest_tile(indices, rows - first, accumulate)
                with k.when(is_last), k.loop(k.let(minimum(rows - first, tile.rows))) as r:
                    read = partial(_read_row, self.totals, slot + r)
                    self.epilogue.apply(k.let(first + r, rows - 1), column, tile.columns, read)

    def _shortest_tile(
        self, rows: Sequence[Extent], remaining: Extent, emit: Callable[[Sequence[Extent]], None]
    ) -> None:
        """The last tile leaves out its spare rows in pairs, which takes half the code of each."""
        k, shorter = self.reader.kernel, rows[:-2]
        is_enough = bool(shorter) and k.less(remaining, len(shorter) + 1)
        k.branch(
            is_enough, partial(self._shortest_tile, shorter, remaining, emit), partial(emit, rows)
        )

    def _accumulate(
        self, slot: Extent, start: Extent, count: Extent, fetch: _Fetch, rows: Sequence[Extent]
    ) -> None:
        """Add `count` groups from `start` on to a tile of the totals."""
        k, tile = self.reader.kernel, self.tile
        lanes = k.lanes(tile.width)
        acc = [[k.variable("float32", tile.width, 0) for _ in range(tile.vectors)] for _ in rows]
        with k.loop(count) as group:
            fetch()
            at = k.let(start + group, self.reader.operands.groups - 1)
            _add_group(self.reader, rows, at, self.decoded.weights(group), acc)
        places = {
            (slot + r, v * tile.width + lanes.index): total
            for r, line in enumerate(acc)
            for v, total in enumerate(line)
        }
        with k.when(k.less(0, start)):
            for place, total in places.items():
                total.set(total.value + self.totals.read(place, lanes))
        for place, total in places.items():
            self.totals.write(place, total.value, lanes)


def _read_row(memory: Memory, row: Extent, column: Extent, lanes: Lanes) -> Value:
    return memory.read((row, column), lanes)


_Fetch = Callable[[], None]


def _next_strip_fetcher(reader: Reader, strip: Extent, vectors: int, tiles: Extent) -> _Fetch:
    """Spread the requests for the next task's weights over this one's groups and tiles."""
    k, codes, groups = reader.kernel, reader.codes, reader.operands.groups
    size = codes.position((vectors, 0, 0))
    assert isinstance(size, int)
    # Floats come from memory for a few rows too, and then two tiles must ask for every line.
    is_float = not reader.operands.has_scales
    requests = -(-size * item_bytes(codes.dtype) // (2 * groups * CACHE_LINE)) if is_float else 1
    stride = k.hidden(ceil_div(size, groups * requests * tiles))
    cursor = k.variable("int64", 1, k.index_value(codes.position(((strip + 1) * vectors, 0, 0))))

    def fetch() -> None:
        for request in range(requests):
            codes.prefetch(k.let(cursor.value) + request * stride, level=2)
        cursor.set(cursor.value + k.index_value(requests * stride))

    return fetch


class _DecodedSlice:
    """Some groups of a strip of panels in scratch. Float weights have their scales applied."""

    def __init__(self, reader: Reader, groups: int, vectors: int) -> None:
        k, operands = reader.kernel, reader.operands
        self.groups = groups
        self._is_float32 = operands.format.bits == 32  # which are read in place
        self._panels: list[Extent] = []
        self._start: Extent = 0
        self._reader, self._vectors, self._lanes = reader, vectors, k.lanes(reader.width)
        dtype = "uint32" if operands.dot else "float32"
        self._steps = Memory.scratch(k, dtype, (groups, operands.steps, vectors, reader.width))
        self._factors = Memory.scratch(k, "float32", (groups, 2, vectors, reader.width))

    def fill(self, strip: Extent, start: Extent, count: Extent) -> None:
        reader, lanes = self._reader, self._lanes
        k, operands = reader.kernel, reader.operands
        if self._is_float32:
            last = operands.panels - 1
            self._panels = [
                k.hidden(minimum(strip * self._vectors + v, last)) for v in range(self._vectors)
            ]
            self._start = start
            return
        with k.loop(self._vectors) as vector, k.loop(count) as group:
            panel = k.let(minimum(strip * self._vectors + vector, operands.panels - 1))
            weights = reader.weights(panel, k.let(start + group, operands.groups - 1))
            scale = weights.scale and weights.scale()
            for step in range(operands.steps):
                value = weights.step(step)
                value = value if operands.dot or scale is None else value * scale
                self._steps.write((group, step, vector, lanes.index), value, lanes)
            if operands.dot and scale is not None:
                self._factors.write((group, 0, vector, lanes.index), scale, lanes)
            if weights.offset:
                self._factors.write((group, 1, vector, lanes.index), weights.offset(), lanes)

    def weights(self, group: Extent) -> list[WeightGroup]:
        operands, lanes = self._reader.operands, self._lanes
        if self._is_float32:
            return [self._reader.weights(panel, self._start + group) for panel in self._panels]

        def read(memory: Memory, vector: int, row: Extent) -> Value:
            return memory.read((group, row, vector, lanes.index), lanes)

        return [
            WeightGroup(
                partial(read, self._steps, v),
                partial(read, self._factors, v, 0) if operands.dot else None,
                partial(read, self._factors, v, 1) if operands.dot and operands.has_zeros else None,
            )
            for v in range(self._vectors)
        ]
