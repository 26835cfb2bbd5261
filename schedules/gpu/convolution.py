"""Convolutions of any rank: as an implicit GEMM, or directly if they are depthwise."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...ir.problems import Convolution
from ...ir.symbolic import Extent, Shape, ceil_div, product, unravel
from ...ir.te import TensorRef
from ..emit.kernel import Condition, both
from ..emit.sums import GEMM_BLOCKS, BlockedSum
from ..emit.values import Variable
from .builder import GpuKernelBuilder
from .evaluator import ThreadEvaluator
from .gemm import Fetch, multiply
from .kernel import ThreadKernel
from .matmul import centred
from .memory import QUAD
from .sizes import runs
from .tiles import Gemm

_THREADS = 128
# Below this many quads for each multiprocessor, a thread for each channel hides more latency.
_BUSY_THREADS = 256


def schedule(problem: Convolution, builder: GpuKernelBuilder) -> None:
    weight = problem.weight
    if problem.groups > 1 and weight.shape[-1] == 1 and weight in builder.computation.constants:
        _depthwise(problem, builder)
    else:
        multiply(builder, "convolution", _Patches(problem))


def _corner(k: ThreadKernel, problem: Convolution, pixel: Sequence[Extent]) -> list[Extent]:
    window = problem.window
    axes = zip(pixel, window.strides, window.before, strict=True)
    return [k.let(index * stride - before, signed=before != 0) for index, stride, before in axes]


@contextmanager
def _inside(
    k: ThreadKernel, problem: Convolution, corner: Sequence[Extent], tap: Sequence[Extent]
) -> Iterator[list[Extent]]:
    """Go on only if a tap is inside the feature map, and yield the pixel that it meets."""
    window, extents = problem.window, problem.x.shape[1:-1]
    at = [c + t * d for c, t, d in zip(corner, tap, window.dilations, strict=True)]
    is_inside: Condition = True
    for index, extent, before, after in zip(at, extents, window.before, window.after, strict=True):
        if before != 0:
            is_inside = both(is_inside, k.less(-1, index))
        if after != 0:
            is_inside = both(is_inside, k.less(index, extent))
    with k.when(is_inside):
        yield [k.let(index, extent - 1) for index, extent in zip(at, extents, strict=True)]


@dataclass(frozen=True)
class _Patches:
    """Each group is a GEMM, whose rows are the pixels and whose K runs over a window."""

    problem: Convolution

    @cached_property
    def gemm(self) -> Gemm:
        result, groups = self.problem.result, self.problem.groups
        rows, k_size = product(result.shape[:-1]), product(self.right.shape[1:])
        return Gemm(groups, rows, result.shape[-1] // groups, k_size, result.dtype)

    @property
    def right(self) -> TensorRef:
        return self.problem.weight

    @property
    def filter_groups(self) -> int:
        return self.problem.groups

    @property
    def left_run(self) -> int:
        return QUAD if self.right.shape[-1] % QUAD == 0 else 1

    def left_row(self, evaluator: ThreadEvaluator, batch: Extent, row: Extent) -> Fetch:
        k, problem, channels = evaluator.kernel, self.problem, self.right.shape[-1]
        sample, *pixel = k.unravel(row, problem.result.shape[:-1])
        corner = _corner(k, problem, pixel)

        def fetch(first: Extent, registers: Sequence[Variable]) -> None:
            run = len(registers)
            *tap, part = k.unravel(first // run, (*problem.window.size, channels // run))
            with _inside(k, problem, corner, tap) as at:
                for offset, register in enumerate(registers):
                    channel = batch * channels + part * run + offset
                    value = evaluator.read(problem.x, (sample, *at, channel))
                    register.set(centred(evaluator, value, problem.zero))

        return fetch

    def right_matrix(self, batch: Extent) -> Extent:
        return batch

    def right_indices(self, batch: Extent, k_index: Extent, column: Extent) -> Shape:
        return (batch * self.gemm.columns + column, *unravel(k_index, self.right.shape[1:]))

    def result_indices(self, batch: Extent, row: Extent, column: Extent) -> Shape:
        return (*unravel(row, self.problem.result.shape[:-1]), batch * self.gemm.columns + column)


@dataclass(frozen=True)
class ChannelsLast:
    """Lays depthwise filters out as the feature map is."""

    def __call__(self, weight: NDArray[Any], /) -> NDArray[Any]:
        return np.moveaxis(weight[..., 0], 0, -1)


def _depthwise(problem: Convolution, builder: GpuKernelBuilder) -> None:
    """A thread computes a run of channels of one pixel. The caches share inputs between pixels."""
    result, size = problem.result, problem.window.size
    channels = result.shape[-1]
    multiplier = channels // problem.groups
    run = builder.choices.pick("channels", runs(result.shape, builder.gpu, _BUSY_THREADS))
    packed = builder.packed(problem.weight, ChannelsLast(), problem.weight.dtype, (*size, channels))
    grid = (*result.shape[:-1], channels // run)
    threads = min(_THREADS, builder.gpu.block_threads)
    blocks, flops = ceil_div(product(grid), threads), 2 * product(result.shape) * product(size)
    with builder.launch(f"depthwise by {run}", blocks, threads, flops) as evaluator:
        k, weights = evaluator.kernel, builder.memory(packed)
        with k.below(k.block * threads + k.thread, product(grid)) as index:
            sample, *pixel, part = k.unravel(index, grid)
            corner, outputs = _corner(k, problem, pixel), [part * run + i for i in range(run)]
            acc = [k.variable(result.dtype, 1, 0) for _ in outputs]
            sums = BlockedSum(k, acc, product(size), GEMM_BLOCKS)
            with ExitStack() as loops:
                tap = [loops.enter_context(k.loop(extent)) for extent in size]
                inputs = [k.variable(result.dtype, 1, 0) for _ in outputs]
                with _inside(k, problem, corner, tap) as at:
                    for channel, register in zip(outputs, inputs, strict=True):
                        value = evaluator.read(problem.x, (sample, *at, channel // multiplier))
                        register.set(centred(evaluator, value, problem.zero))
                for channel, register, total in zip(outputs, inputs, acc, strict=True):
                    weight = weights.read((*tap, channel)).cast(result.dtype)
                    total.set(register.value.fma(weight, total.value))
                sums.count()
            sums.finish()
            places = [(sample, *pixel, channel) for channel in outputs]
            builder.finish(evaluator, places, [total.value for total in acc])
