"""Places intermediate tensors in one block of memory, reusing the space of those that are dead.

The tensors are packed once, at plausible sizes. Only who lies above whom is kept from that: each
offset is then the highest end among the tensors below, which is right for any sizes.
"""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from ...ir.symbolic import Extent, Shape, estimate, product, round_up
from .formulas import Formulas, Value
from .program import Buffer, Part, Step, Storage

ALIGNMENT = 64  # a cache line, and the widest vector

# Keeps the packing's sums within 64 bits. No machine could allocate a tensor of this size.
_MAX_ESTIMATE = 1 << 44


@dataclass(frozen=True)
class Arena:
    offsets: dict[Buffer, Value]
    bytes: Value


def named_buffers(step: Step) -> tuple[Buffer, ...]:
    """Return the kernel's buffers, followed by the failure's flag and evidence if there is one."""
    failure = step.failure
    return (*step.buffers, failure.flag, failure.evidence) if failure else step.buffers


def plan_arena(
    steps: Sequence[Step],
    formulas: Formulas,
    storage: Storage = Storage.ARENA,
    alignment: int = ALIGNMENT,
    parts: Mapping[Buffer, Part] | None = None,
) -> Arena:
    inside = {buffer: part for buffer, part in (parts or {}).items() if buffer.storage is storage}
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for time, step in enumerate(steps):
        for buffer in named_buffers(step):
            if buffer.storage is storage:
                whole = inside[buffer].whole if buffer in inside else buffer
                first.setdefault(whole, time)
                last[whole] = time

    @cache
    def measure(dtype: str, shape: Shape) -> tuple[Value, int]:
        size: Extent = round_up(product(shape) * np.dtype(dtype).itemsize, alignment)
        return formulas.value(size), min(max(estimate(size), alignment), _MAX_ESTIMATE)

    buffers = list(first)
    sizes = [measure(buffer.dtype, buffer.shape) for buffer in buffers]
    births, deaths = list(first.values()), list(last.values())
    heights = _pack([estimated for _, estimated in sizes], births, deaths)
    supports = _supports(heights, births, deaths)

    offsets: dict[Buffer, Value] = {}
    ends: dict[int, Value] = {}
    for index in sorted(range(len(buffers)), key=heights.__getitem__):
        offset = _highest(formulas, [ends[below] for below in supports[index]])
        offsets[buffers[index]] = offset
        ends[index] = formulas.apply("add", offset, sizes[index][0])
    for buffer, part in inside.items():
        if (start := offsets.get(part.whole)) is not None:  # or else it is another segment's
            offsets[buffer] = formulas.apply("add", start, formulas.value(part.offset))
    covered = {below for below_one in supports for below in below_one}
    return Arena(offsets, _highest(formulas, [ends[i] for i in ends if i not in covered]))


def _highest(formulas: Formulas, ends: list[Value]) -> Value:
    return formulas.combine("max", dict.fromkeys(ends), 0)


def _pack(sizes: list[int], births: list[int], deaths: list[int]) -> list[int]:
    """Return offsets: largest first, each in the lowest gap that is free for its whole life.

    Preferring low gaps makes successive steps reuse the same memory, which is still in cache.
    """
    born, dead = np.array(births, np.int32), np.array(deaths, np.int32)
    # Births are in order, so only this window of tensors can be alive with a given one.
    window_starts = np.searchsorted(np.maximum.accumulate(dead), born).tolist()
    window_ends = np.searchsorted(born, dead, side="right").tolist()
    placed_until = np.full(len(sizes), -1, np.int32)
    starts, ends = np.zeros((2, len(sizes)), np.int64)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        window = slice(window_starts[index], window_ends[index])
        rivals = placed_until[window] >= births[index]
        # Sorted apart, the k-th end and the next start still bound every gap.
        floors = np.concatenate(([0], np.sort(ends[window][rivals])))
        fits = np.sort(starts[window][rivals]) - floors[:-1] >= sizes[index]
        starts[index] = floors[fits.argmax() if fits.any() else -1]
        ends[index] = starts[index] + sizes[index]
        placed_until[index] = deaths[index]
    return [int(start) for start in starts]


def _supports(heights: list[int], births: list[int], deaths: list[int]) -> list[list[int]]:
    """Return the tensors that each must lie above.

    A newborn tensor is tied only to its two neighbours among the living. The order of all other
    pairs follows from such ties, so there are at most twice as many as tensors.
    """
    supports: list[list[int]] = [[] for _ in heights]
    by_death = sorted(range(len(heights)), key=deaths.__getitem__, reverse=True)
    living: list[tuple[int, int]] = []
    for index, height in enumerate(heights):
        while deaths[by_death[-1]] < births[index]:
            dying = by_death.pop()
            del living[bisect.bisect_left(living, (heights[dying], dying))]
        position = bisect.bisect_left(living, (height, index))
        if position > 0:
            supports[index].append(living[position - 1][1])
        if position < len(living):
            supports[living[position][1]].append(index)
        living.insert(position, (height, index))
    return supports
