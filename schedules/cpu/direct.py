"""Direct convolution: an implicit GEMM whose rows are pixels, read in place from the input."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

from tvm import tirx

from ...ir.problems import MIN_CHANNELS_IN_PLACE, NARROW_FILTERS, POINTWISE
from ...ir.symbolic import (
    Extent,
    Shape,
    ceil_div,
    estimate,
    is_at_most,
    maximum,
    minimum,
    product,
    unravel,
)
from ...ir.te import Scalar, int64
from ...targets.cpu import Cpu
from ..emit.builder import Algorithm, Argument, KernelBuilder
from ..emit.evaluator import Evaluator
from ..emit.kernel import Condition, Kernel, Lanes, both, negated
from ..emit.memory import Memory
from ..emit.values import Value, item_bytes
from .amx import choose_emitter
from .arithmetic import FLOAT32
from .blocking import Blocking, Gemm, choose_block, is_streamed
from .conv_geometry import Geometry, PaddedInput, packed_in_run, store_channels_last
from .gemm import Feed, GemmEmitter, KRange
from .microkernel import choose_tile, register_tiles
from .packing import FilterPanels

# A task of this many tiles makes up for copying its band, whatever the width of the input.
_TILES_PER_BAND = 64
# Where fewer of the taps than this meet the input, whole tiles often meet only padding.
_MAX_SHARE_TO_SKIP = 0.7


def candidates(geometry: Geometry) -> Iterator[Algorithm]:
    problem, arithmetic, gemm = geometry.problem, geometry.arithmetic, _gemm(geometry)
    samples, rows, columns = geometry.pixels
    by_row = replace(gemm, batches=samples * rows * problem.groups, rows=columns)
    banded = f"banded{arithmetic}", partial(_from_bands, geometry, by_row)
    in_place = f"direct{arithmetic}", partial(emit_in_place, geometry)
    # A band's last step reads on into stale memory, and a NaN there would survive its zero weight.
    is_packed_float = arithmetic.dtype == "float32" and arithmetic.unit > 1
    if geometry.inputs % arithmetic.granule != 0:
        yield from () if is_packed_float else [banded]
    elif geometry.taps == 1 or is_packed_float or arithmetic.is_amx:
        yield in_place
    else:
        yield from (
            (banded, in_place) if geometry.inputs < MIN_CHANNELS_IN_PLACE else (in_place, banded)
        )


def _gemm(geometry: Geometry) -> Gemm:
    window, arithmetic = geometry.window, geometry.arithmetic
    advance = geometry.inputs * min(geometry.taps, window.strides[0] * window.strides[1])
    return Gemm(
        batches=geometry.problem.groups,
        rows=product(geometry.pixels),
        columns=geometry.outputs,
        k_size=geometry.taps * geometry.inputs,
        arithmetic=arithmetic,
        is_one_k_range=geometry.taps == 1,
        has_many_rows=True,
        row_bytes=advance * item_bytes(arithmetic.operand),
    )


def cycles(geometry: Geometry, cpu: Cpu) -> float:
    """Estimate the time, in the cycles of `Tile.cycles`."""
    pixels, arithmetic = estimate(product(geometry.pixels)), geometry.arithmetic
    tile = register_tiles(cpu, arithmetic, pixels, geometry.outputs)[0]
    steps = geometry.problem.groups * geometry.taps * geometry.inputs / arithmetic.unit
    # A tile skips only those taps that all its pixels can.
    done = (1 + geometry.share_inside) / 2 if _skips_padding(geometry) else 1
    return done**2 * steps * tile.cycles(pixels, geometry.outputs)


def _skips_padding(geometry: Geometry) -> bool:
    return geometry.arithmetic == FLOAT32 and geometry.share_inside < _MAX_SHARE_TO_SKIP


def packed_filters(
    builder: KernelBuilder,
    geometry: Geometry,
    columns: int,
    order: tuple[int, ...],
    k_ranges: int,
    dtype: str | None = None,
) -> Argument:
    groups, arithmetic = geometry.problem.groups, geometry.arithmetic
    channels = arithmetic.panel_k_size(k_ranges, geometry.taps * geometry.inputs // k_ranges)
    shape = (groups, ceil_div(geometry.outputs, columns), channels, columns)
    weight = geometry.problem.weight
    if weight in builder.computation.constants:
        packing = FilterPanels(
            arithmetic, columns, groups, order, k_ranges, dtype or arithmetic.dtype
        )
        return builder.packed(weight, packing, packing.dtype, shape)

    def element(group: Scalar, panel: Scalar, *at: Scalar) -> Scalar:
        output = tirx.min(panel * columns + at[-1], int64(geometry.outputs - 1))
        inner = (at[order.index(axis)] for axis in (1, 2, 3))
        return weight.tensor(group * geometry.outputs + output, *inner)

    split = (*shape[:2], *(weight.shape[axis] for axis in order), columns)
    return replace(packed_in_run(builder, split, element), shape=shape)


def _stored_dtype(geometry: Geometry, blocking: Blocking, cpu: Cpu) -> str | None:
    """Narrow filters stay so, unless they are few enough for each task to go through them all."""
    if geometry.arithmetic.unit > 1:
        return geometry.arithmetic.stored_dtype(product(geometry.problem.weight.shape))
    dtype = geometry.problem.weight.dtype
    can_widen = dtype != "float16" or cpu.converts_float16
    is_narrow = geometry.arithmetic == FLOAT32 and dtype in NARROW_FILTERS
    return dtype if is_narrow and can_widen and not blocking.all_panels else None


def _name(geometry: Geometry, blocking: Blocking) -> str:
    height, width = geometry.window.size
    return f"conv{height}x{width}{geometry.arithmetic} {blocking}"


def emit_in_place(geometry: Geometry, builder: KernelBuilder, is_small: bool = False) -> None:
    """`is_small` says that the image will be little more than the window, whatever is typical."""
    gemm, skips = _gemm(geometry), is_small or _skips_padding(geometry)
    blocking, emitter = choose_emitter(builder.choices, gemm, builder.cpu)
    if skips:  # it would fetch the weights that are skipped
        blocking = replace(blocking, fetches_panels=False)
    problem, (height, width) = geometry.problem, geometry.window.size
    arithmetic, steps = geometry.arithmetic, geometry.arithmetic.steps(geometry.inputs)
    store_channels_last(builder, geometry.x)
    stride = (builder.strides(geometry.x)[2] or 0) * geometry.window.strides[1] or None
    dtype = _stored_dtype(geometry, blocking, builder.cpu)
    columns = blocking.tile.columns
    filters = packed_filters(builder, geometry, columns, (1, 2, 3), geometry.taps, dtype)
    name = _name(geometry, blocking)
    with builder.kernel(name, gemm.flops, gemm.cycles(builder.cpu)) as evaluator:
        k, finish = evaluator.kernel, builder.epilogue(evaluator)
        padded = PaddedInput(builder, evaluator, geometry)

        def read(starts: Sequence[Extent], r: int, step: Extent) -> Value:
            start = starts[r]
            return arithmetic.read(k, lambda i, lanes: padded.memory.load(start + i, lanes), step)

        def feed(group: Extent, rows: Sequence[Extent]) -> Iterator[KRange]:
            pixels = _pixels_of(k, rows, geometry)
            with k.loop(height) as p, k.loop(width) as q:
                starts: list[Extent] = []
                is_padding: Condition = skips
                for n, row, column in pixels:
                    y, x = geometry.input_index(0, row, p), geometry.input_index(1, column, q)
                    inside = both(geometry.is_inside(k, 0, y), geometry.is_inside(k, 1, x))
                    starts.append(padded.start((n, y, x), inside) + group * geometry.inputs)
                    is_padding = is_padding and both(is_padding, negated(inside))
                with k.when(negated(is_padding)):
                    first, left = (p * width + q) * steps, partial(read, starts)
                    yield KRange(first, steps, left, padded.memory, starts, stride)

        def store(group: Extent, row: Extent, column: Extent, acc: Value, lanes: Lanes) -> None:
            finish((*unravel(row, geometry.pixels), group * geometry.outputs + column), acc, lanes)

        emitter(
            k,
            gemm,
            blocking,
            builder.memory(filters),
            matrix=lambda group: group,
            left=lambda group, first: partial(feed, group),
            finish=store,
            zero=evaluator.read(problem.zero, ()) if problem.zero else None,
            dense_ranges=geometry.taps,
        ).emit()


def _pixels_of(k: Kernel, rows: Sequence[Extent], geometry: Geometry) -> list[Shape]:
    """Find the pixels of a tile's rows. A division by a dynamic extent is slow, so one serves."""
    samples, height, width = geometry.pixels
    is_pointwise = geometry.window == POINTWISE  # then the divisions cancel
    if is_pointwise or isinstance(height * width, int) or samples * height == 1:
        return [unravel(row, geometry.pixels) for row in rows]
    n, y, x = k.unravel(rows[0], geometry.pixels)
    found: list[Shape] = [(n, y, x)]
    for previous, row in pairwise(rows):
        x += row - previous
        wraps = k.let(is_at_most(width, x), 1)
        ends = k.let(is_at_most(height, y + wraps), 1)
        n, y = k.let(n + ends, samples - 1), k.let(y + wraps - ends * height, height - 1)
        x = k.let(x - wraps * width, width - 1)
        found.append((n, y, x))
    return found


def _from_bands(geometry: Geometry, gemm: Gemm, builder: KernelBuilder) -> None:
    """For few channels, as in a first layer: each task copies the rows it needs, with padding.

    The band keeps the input's own order, channels first or last, so that it is copied as vectors.
    """
    problem, choices = geometry.problem, builder.choices
    tile = choose_tile(choices, builder.cpu, geometry.arithmetic, gemm.rows, geometry.outputs)
    tiles = ceil_div(gemm.rows, tile.rows)
    most = min(tiles, _TILES_PER_BAND) if isinstance(tiles, int) else _TILES_PER_BAND
    blocking = Blocking(
        tile,
        choose_block(choices, most, [-(-most // 2)]),
        all_panels=True,
        fetches_results=choices.flag("fetch results", is_streamed(gemm, builder.cpu)),
        finishes_in_loop=choices.flag("finish in loop", False),
    )
    is_planar = builder.strides(problem.x)[2] == 1 or problem.groups > 1
    order, lines = ((3, 1, 2), geometry.inputs) if is_planar else ((1, 2, 3), 1)
    k_ranges = lines * geometry.window.size[0]
    filters = packed_filters(builder, geometry, blocking.tile.columns, order, k_ranges)
    batches = (*geometry.pixels[:2], problem.groups)
    name = f"{_name(geometry, blocking)} banded"
    with builder.kernel(name, gemm.flops, gemm.cycles(builder.cpu)) as evaluator:
        finish = builder.epilogue(evaluator)
        band = _Band(evaluator, geometry, blocking, is_planar)

        def store(batch: Extent, x: Extent, column: Extent, acc: Value, lanes: Lanes) -> None:
            n, y, group = unravel(batch, batches)
            finish((n, y, x, group * geometry.outputs + column), acc, lanes)

        GemmEmitter(
            evaluator.kernel,
            gemm,
            blocking,
            builder.memory(filters),
            matrix=lambda batch: batch % problem.groups,
            left=lambda batch, first: band.fill(unravel(batch, batches), first),
            finish=store,
            zero=evaluator.read(problem.zero, ()) if problem.zero else None,
        ).emit()


class _Band:
    """The input under a task's outputs, which are in one row, as lines of pixels."""

    def __init__(
        self, evaluator: Evaluator, geometry: Geometry, blocking: Blocking, is_planar: bool
    ):
        window, self._evaluator, self._geometry = geometry.window, evaluator, geometry
        self._height = blocking.tile.rows
        self._pixels = (blocking.tiles * self._height - 1) * window.strides[1] + window.spans[1]
        self._planes, self._channels = (geometry.inputs, 1) if is_planar else (1, geometry.inputs)
        # A step may read on past the last line; its weights there are zero.
        lines = self._planes * window.size[0] + geometry.arithmetic.granule - 1
        shape = (lines, self._pixels * self._channels)
        self._memory = Memory.scratch(evaluator.kernel, geometry.x.dtype, shape)

    def fill(self, batch: Shape, first: Extent) -> Feed:
        k, geometry, channels = self._evaluator.kernel, self._geometry, self._channels
        (n, row, group), x, window = batch, geometry.x, geometry.window
        left = geometry.input_index(1, first, 0)
        start = k.let(minimum(maximum(-left, 0), self._pixels), self._pixels)
        stop = k.let(minimum(maximum(x.shape[2] - left, start), self._pixels), self._pixels)
        origin = k.let(maximum(left, 0))
        # A dynamic row may end long before the band does. Its last tile may be too tall.
        reach = geometry.input_index(1, geometry.pixels[2] + self._height, window.size[1]) - left
        end = k.let(maximum(minimum(reach, self._pixels), stop), self._pixels)
        width, padding = k.width(x.dtype), k.constant(geometry.padding or 0, x.dtype)
        with k.loop(self._planes * window.size[0]) as line:
            plane, y = line // window.size[0], geometry.input_index(0, row, line % window.size[0])

            def clear(begin: Extent, end: Extent) -> None:
                with k.loop(end * channels, begin * channels) as i:
                    self._memory.write((line, i), padding)

            def copy_element(i: Extent, lanes: Lanes) -> None:
                channel = group * geometry.inputs + plane + i % channels
                value = self._evaluator.read(x, (n, y, origin + i // channels, channel), lanes)
                self._memory.write((line, start * channels + i), value, lanes)

            def copy() -> None:
                clear(0, start)
                k.vectors(k.let((stop - start) * channels), width, copy_element)
                clear(stop, end)

            k.branch(geometry.is_inside(k, 0, y), copy, lambda: clear(0, end))
        return partial(self._feed, first)

    def _feed(self, first: Extent, columns: Sequence[Extent]) -> Iterator[KRange]:
        geometry, channels, window = self._geometry, self._channels, self._geometry.window
        k, steps = self._evaluator.kernel, geometry.arithmetic.steps(window.size[1] * channels)

        # Neighbouring outputs read the same inputs, which LLVM would keep in registers we lack.
        offsets = [k.hidden(r * window.strides[1]) for r in range(len(columns))]
        starts = [(columns[0] - first) * window.strides[1] + offset for offset in offsets]

        def read(line: Extent, r: int, step: Extent) -> Value:
            def elements(i: Extent, lanes: Lanes) -> Value:
                pixel = starts[r] + i // channels * window.dilations[1]
                return self._memory.read((line, pixel * channels + i % channels), lanes)

            return geometry.arithmetic.read(k, elements, step)

        with k.loop(self._planes * window.size[0]) as line:
            yield KRange(line * steps, steps, partial(read, line))
