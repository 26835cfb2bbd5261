"""Depthwise convolution: channels in the lanes, and a run of pixels that share their loads.

Small groups come here too: each input channel of a group is spread over the group's lanes in turn.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...ir.symbolic import (
    Extent,
    Shape,
    at_most,
    ceil_div,
    estimate,
    maximum,
    minimum,
    product,
    unravel,
)
from ...targets.cpu import Cpu
from ..choices import Choices
from ..emit.builder import Algorithm, Argument, KernelBuilder
from ..emit.evaluator import Evaluator
from ..emit.kernel import SCALAR, Lanes, both
from ..emit.memory import Memory
from ..emit.sums import GEMM_BLOCKS, BlockedSum
from ..emit.values import Value, Variable, item_bytes
from .conv_geometry import Geometry, packed_in_run, store_channels_last

# Pixels in a run. Eight accumulators keep the FMA units busy; seven divides the usual widths.
_RUNS = (8, 7, 6, 4)
# For the tuner: longer runs load less, and shorter ones leave registers for a wide window.
_OTHER_RUNS = (14, 10, 5, 3)
_MAX_RUN_LENGTH = 16
# The taps of a row are unrolled, and so is each run that touches the padding. Real models stay
# well within these; past them, a kernel would take minutes to build.
_MAX_WINDOW_WIDTH = 256
_MAX_EDGE_RUNS = 16
# Float32 holds a sum of this many products of bytes exactly, and multiplies quicker than int32.
_MAX_EXACT_TERMS = 2**24 // (255 * 128)


@dataclass(frozen=True)
class TapsFirst:
    """`weight [C, kh, kw, inputs]` as `[kh, kw, inputs, C]`."""

    dtype: str

    def __call__(self, weight: NDArray[Any]) -> NDArray[Any]:
        return np.moveaxis(weight, 0, -1).astype(self.dtype)


def candidates(geometry: Geometry, cpu: Cpu) -> Iterator[Algorithm]:
    lanes, group = cpu.vector_bytes // item_bytes(geometry.arithmetic.dtype), geometry.inputs
    is_within_vector = geometry.outputs == group and lanes % group == 0
    is_grouped = geometry.problem.groups > 1 or group == 1
    if not (is_within_vector and is_grouped) or geometry.arithmetic.unit != 1:
        return
    if geometry.window.size[1] <= _MAX_WINDOW_WIDTH:
        yield f"depthwise{geometry.arithmetic}", partial(_emit, geometry)


def cycles(geometry: Geometry, cpu: Cpu) -> float:
    """Its loads hold it to about one multiply-add in a cycle."""
    vectors = ceil_div(geometry.problem.result.shape[-1], cpu.vector_bytes // 4)
    return 0.8 * estimate(product(geometry.pixels) * vectors) * geometry.taps * geometry.inputs


def choose_run(choices: Choices, geometry: Geometry) -> tuple[int, int]:
    """Declare the knobs for the pixels in a run, and the vectors of channels it takes at once."""
    width, runs = geometry.pixels[2], [*_RUNS, *_OTHER_RUNS]
    if isinstance(width, int):
        # Those that cover a row in the fewest and fullest runs.
        default = min(_RUNS, key=lambda run: (-(-width // run), -width % run))
        others = (run for run in runs if min(run, width) != min(default, width) and run <= width)
        runs = [default, *sorted(others, key=lambda run: -width % run)]
    run = choices.pick("run", runs, also=range(1, _MAX_RUN_LENGTH + 1))
    return run, choices.pick("run vectors", (1, 2))


def packed_taps(builder: KernelBuilder, geometry: Geometry) -> Argument:
    result, weight = geometry.problem.result, geometry.problem.weight
    shape = (*geometry.window.size, geometry.inputs, result.shape[-1])
    if weight not in builder.computation.constants:
        return packed_in_run(builder, shape, lambda p, q, j, c: weight.tensor(c, p, q, j))
    dtype = _accumulator_dtype(geometry)
    return builder.packed(weight, TapsFirst(dtype), dtype, shape)


def _accumulator_dtype(geometry: Geometry) -> str:
    is_exact = geometry.problem.zero and geometry.taps * geometry.inputs <= _MAX_EXACT_TERMS
    return "float32" if is_exact else geometry.problem.result.dtype


def _emit(geometry: Geometry, builder: KernelBuilder) -> None:
    run, vectors = choose_run(builder.choices, geometry)
    height, width = geometry.window.size
    store_channels_last(builder, geometry.problem.x)
    weights = packed_taps(builder, geometry)
    samples, rows, _ = geometry.pixels
    cycles = ceil_div(geometry.flops, builder.cpu.vector_bytes // 2)
    name = f"depthwise{height}x{width} run {run}"
    with builder.kernel(name, geometry.flops, cycles) as evaluator:
        memory = builder.memory(weights)
        is_streamed = estimate(product(geometry.x.shape)) * 8 > builder.cpu.l2_bytes
        row = Row(
            evaluator, geometry, memory, run, vectors, builder.epilogue(evaluator), is_streamed
        )
        with evaluator.kernel.tasks(samples * rows) as task:
            row.emit(*unravel(task, (samples, rows)))


@dataclass(frozen=True)
class Row:
    """Emits the code for one row of the result."""

    evaluator: Evaluator
    geometry: Geometry
    weights: Memory
    run: int
    vectors: int
    finish: Callable[[Shape, Value, Lanes], None]
    fetches: bool = False  # what the next run will be the first to touch

    def emit(self, sample: Extent, y: Extent) -> None:
        """Runs that touch the padding get code of their own, so that the rest test nothing."""
        k, geometry, run = self.evaluator.kernel, self.geometry, self.run
        window, total = geometry.window, geometry.pixels[2]
        count, step = ceil_div(total, run), run * window.strides[1]
        reach = (run - 1) * window.strides[1] + window.spans[1]
        first_inner = minimum(ceil_div(window.before[1], step), count)
        room = geometry.problem.x.shape[2] + window.before[1] - reach
        end_inner = maximum(minimum(room // step + 1, total // run), first_inner)
        is_fixed = all(isinstance(n, int) for n in (first_inner, end_inner, count))
        if not is_fixed or not at_most(first_inner + count - end_inner, _MAX_EDGE_RUNS):
            with k.loop(count) as i:
                is_inner = both(k.less(first_inner - 1, i), k.less(i, end_inner))
                emit = partial(self._run, sample, y, i * run, run)
                k.branch(is_inner, partial(emit, is_inner=True), partial(emit, is_inner=False))
            return
        assert isinstance(first_inner, int) and isinstance(end_inner, int)
        assert isinstance(total, int)
        for x in range(0, first_inner * run, run):
            self._run(sample, y, x, min(run, total - x), is_inner=False)
        if end_inner > first_inner:
            with k.loop(end_inner, first_inner) as i:
                self._run(sample, y, i * run, run, is_inner=True)
        for x in range(end_inner * run, total, run):
            self._run(sample, y, x, min(run, total - x), is_inner=False)

    def _run(self, sample: Extent, y: Extent, x: Extent, count: int, is_inner: bool) -> None:
        k, geometry = self.evaluator.kernel, self.geometry
        problem, window = geometry.problem, geometry.window
        dtype, (_, rows, columns, _) = _accumulator_dtype(geometry), problem.x.shape
        is_converted = dtype != problem.result.dtype
        zero = self.evaluator.read(problem.zero, ()).cast(dtype) if problem.zero else 0
        group = geometry.inputs
        top, dilation = geometry.input_index(0, y, 0), window.dilations[0]
        first_tap = k.let(maximum(ceil_div(-top, dilation), 0))
        end_tap = k.let(minimum(ceil_div(rows - top, dilation), window.size[0]), signed=True)
        # For each input column under the run, the pixels that use it and with which taps.
        users: dict[int, list[tuple[int, int]]] = {}
        for pixel in range(count):
            for tap in range(window.size[1]):
                offset = pixel * window.strides[1] + tap * window.dilations[1]
                users.setdefault(offset, []).append((pixel, tap))

        def accumulate(
            acc: list[Variable], p: Extent, channel: Extent, lanes: Lanes, j: int
        ) -> None:
            weights = [self.weights.read((p, q, j, channel), lanes) for q in range(window.size[1])]
            for offset in sorted(users):
                column = geometry.input_index(1, x, 0) + offset
                with k.when(is_inner or both(k.less(-1, column), k.less(column, columns))):
                    at = (sample, top + p * dilation, column, channel)
                    if is_converted:
                        value = self.evaluator.read(problem.x, at, lanes).cast("int32")
                        value = value.cast(dtype) - zero
                    else:
                        value = self.evaluator.read(geometry.x, at, lanes)
                    if group > 1:
                        value = value.shuffle([i - i % group + j for i in range(lanes.width)])
                    for pixel, tap in users[offset]:
                        acc[pixel].set(value.fma(weights[tap], acc[pixel].value))

        def finish(total: Variable, pixel: int, channel: Extent, lanes: Lanes) -> None:
            with k.when(is_inner or k.less(x + pixel, geometry.pixels[2])):
                result = total.value.cast(problem.result.dtype)
                self.finish((sample, y, x + pixel, channel), result, lanes)

        def fetch(channel: Extent) -> None:
            """A run goes across its pixels' channels, which no hardware prefetcher follows."""
            down, along = window.strides
            with k.loop(count) as pixel:
                ahead = x + count + pixel
                nothing = k.constant(0, problem.result.dtype)
                k.prefetch_for(
                    partial(self.finish, (sample, y, ahead, channel), nothing, SCALAR), pixel
                )
                for i, j in itertools.product(
                    range(min(down, window.size[0])), range(min(along, window.size[1]))
                ):
                    at = (
                        sample,
                        top + window.spans[0] - 1 - i,
                        geometry.input_index(1, ahead, window.size[1] - 1 - j),
                        channel,
                    )
                    k.prefetch_for(partial(self.evaluator.read, problem.x, at), pixel)

        def channels(channel: Extent, lanes: Lanes) -> None:
            if self.fetches and max(window.strides) <= 2 and count > 1:
                fetch(channel - lanes.index)
            acc = [k.variable(dtype, lanes.width, 0) for _ in range(count)]
            blocks = BlockedSum(k, acc, geometry.taps * group, GEMM_BLOCKS, in_scratch=True)
            with k.loop(end_tap, first_tap, last=window.size[0] - 1) as p:
                for j in range(group):
                    accumulate(acc, p, channel, lanes, j)
                blocks.count(window.size[1] * group)
            blocks.finish()
            k.interleave([partial(finish, s, i, channel, lanes) for i, s in enumerate(acc)])

        k.vectors(problem.result.shape[-1], k.width(dtype) * self.vectors, channels)
