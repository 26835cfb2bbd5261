"""Places intermediate tensors in one allocation, reusing the space of those that are dead.

Live ranges are packed once, at estimated sizes. Only their order in memory is taken from that: each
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
    def size_of(dtype: str, shape: Shape) -> tuple[Value, int]:
        size: Extent = round_up(product(shape) * np.dtype(dtype).itemsize, alignment)
        return formulas.value(size), min(max(estimate(size), alignment), _MAX_ESTIMATE)

    buffers = list(first)
    sizes = [size_of(buffer.dtype, buffer.shape) for buffer in buffers]
    first_uses, last_uses = list(first.values()), list(last.values())
    packed = _pack([estimated for _, estimated in sizes], first_uses, last_uses)
    below = _tensors_below(packed, first_uses, last_uses)

    offsets: dict[Buffer, Value] = {}
    ends: dict[int, Value] = {}
    for index in sorted(range(len(buffers)), key=packed.__getitem__):
        offset = _highest(formulas, [ends[other] for other in below[index]])
        offsets[buffers[index]] = offset
        ends[index] = formulas.apply("add", offset, sizes[index][0])
    for buffer, part in inside.items():
        if (start := offsets.get(part.whole)) is not None:  # or else it is another block's
            offsets[buffer] = formulas.apply("add", start, formulas.value(part.offset))
    covered = {index for indices in below for index in indices}
    return Arena(offsets, _highest(formulas, [ends[i] for i in ends if i not in covered]))


def _highest(formulas: Formulas, ends: list[Value]) -> Value:
    return formulas.combine("max", dict.fromkeys(ends), 0)


def _pack(sizes: list[int], first_uses: list[int], last_uses: list[int]) -> list[int]:
    """Return offsets: largest first, each in the lowest gap that is free for its whole live range.

    Preferring low gaps makes successive steps reuse the same memory, which is still in cache.
    """
    firsts, lasts = np.array(first_uses, np.int32), np.array(last_uses, np.int32)
    # First uses are in order, so only this window of tensors can be live with a given one.
    window_starts = np.searchsorted(np.maximum.accumulate(lasts), firsts).tolist()
    window_ends = np.searchsorted(firsts, lasts, side="right").tolist()
    placed_until = np.full(len(sizes), -1, np.int32)
    starts, ends = np.zeros((2, len(sizes)), np.int64)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        window = slice(window_starts[index], window_ends[index])
        overlapping = placed_until[window] >= first_uses[index]
        # Sorted separately, the k-th end and the next start still bound every gap.
        gap_starts = np.concatenate(([0], np.sort(ends[window][overlapping])))
        fits = np.sort(starts[window][overlapping]) - gap_starts[:-1] >= sizes[index]
        starts[index] = gap_starts[fits.argmax() if fits.any() else -1]
        ends[index] = starts[index] + sizes[index]
        placed_until[index] = last_uses[index]
    return [int(start) for start in starts]


def _tensors_below(offsets: list[int], firsts: list[int], lasts: list[int]) -> list[list[int]]:
    """Return the tensors that each must lie above.

    At its first use a tensor is ordered only against its two live neighbours. The order of all
    other pairs follows by transitivity, so there are at most two edges for each tensor.
    """
    below: list[list[int]] = [[] for _ in offsets]
    by_last_use = sorted(range(len(offsets)), key=lasts.__getitem__, reverse=True)
    live: list[tuple[int, int]] = []
    for index, offset in enumerate(offsets):
        while lasts[by_last_use[-1]] < firsts[index]:
            dead = by_last_use.pop()
            del live[bisect.bisect_left(live, (offsets[dead], dead))]
        position = bisect.bisect_left(live, (offset, index))
        if position > 0:
            below[index].append(live[position - 1][1])
        if position < len(live):
            below[live[position][1]].append(index)
        live.insert(position, (offset, index))
    return below
