"""Gives a program's tensors memory on the device, and copies those that cross to or from it.

Launches that follow each other form a batch, which costs one round trip: one upload, its kernels,
one download. The flags of its guards come back with that download, and are checked after it.
The device reaches only the host's arena, so the caller's memory is staged in it.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from ...ir.symbolic import Extent, round_up
from .arena import named_buffers
from .liveness import assigned_buffers
from .program import COPY, Action, BasicBlock, Buffer, Failure, Part, Program, Step, Storage

# Far fewer than a copy takes, so that only one of some 300 KB wakes a second thread.
_BYTES_PER_CYCLE = 32


def with_transfers(program: Program, alignment: int) -> Program:
    """Return the program with each launch on buffers of the device.

    The device's arena lasts for one basic block, so what is live across blocks goes by the host.
    """
    steps: list[Step] = []
    blocks: list[BasicBlock] = []
    parts: dict[Buffer, Part] = {}
    weights: dict[Buffer, Buffer] = {}
    earlier: set[Buffer] = set()
    for block, block_steps in program.steps_by_block():
        planner = _Planner(alignment, weights, earlier)
        for step in block_steps:
            planner.add(step)
        named = dict.fromkeys(buffer for step in block_steps for buffer in named_buffers(step))
        for buffer in (*program.all_outputs, *(x for x in named if x.storage is Storage.HEAP)):
            planner.bring_to_host(buffer)
        earlier.update(named, *map(assigned_buffers, block.assignments))
        failures = [failure for batch in planner.batches for failure in batch.failures]
        checks = (*block.checks, *(x.precondition for x in failures if x.precondition))
        planned = [step for batch in planner.batches for step in planner.steps_of(batch)]
        blocks.append(replace(block, step_count=len(planned), checks=checks))
        steps += planned
        parts |= planner.parts
    if program.blocks:
        return replace(program, steps=tuple(steps), parts=parts, blocks=tuple(blocks))
    checks = (*program.checks, *blocks[0].checks)
    return replace(program, steps=tuple(steps), parts=parts, checks=checks)


@dataclass
class _Batch:
    uploads: list[Buffer] = field(default_factory=list)
    launches: list[Step] = field(default_factory=list)
    downloads: list[Buffer] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    calls: list[Step] = field(default_factory=list)  # the host's steps, up to the next batch


class _Planner:
    """Plans one block. All blocks share `weights`; the `earlier` buffers are on the host."""

    def __init__(self, alignment: int, weights: dict[Buffer, Buffer], earlier: set[Buffer]) -> None:
        self.batches = [_Batch()]
        self.parts: dict[Buffer, Part] = {}
        self._alignment, self._weights, self._earlier = alignment, weights, earlier
        self._device_copies: dict[Buffer, Buffer] = {}
        # Buffers whose latest content is on one side only.
        self._only_on_host: set[Buffer] = set()
        self._only_on_device: set[Buffer] = set()

    def add(self, step: Step) -> None:
        # A step may write only a region of a buffer, so what it writes must be up to date too.
        written = [step.buffers[position] for position in step.writes]
        if step.action is Action.CALL:
            for buffer in named_buffers(step):
                self.bring_to_host(buffer)
            self._only_on_host.update(x for x in written if x.storage is not Storage.WEIGHT)
            self.batches[-1].calls.append(step)
            return
        if self.batches[-1].calls:
            self.batches.append(_Batch())
        batch = self.batches[-1]
        device_copies = tuple(map(self._bring_to_device, step.buffers))
        batch.launches.append(replace(step, buffers=device_copies, failure=None))
        self._only_on_device.update(written)
        if step.failure:
            self.bring_to_host(step.failure.flag)
            self.bring_to_host(step.failure.evidence)
            batch.failures.append(step.failure)

    def bring_to_host(self, buffer: Buffer) -> None:
        if buffer in self._only_on_device:
            self._only_on_device.remove(buffer)
            self.batches[-1].downloads.append(buffer)

    def _bring_to_device(self, buffer: Buffer) -> Buffer:
        if buffer.storage is Storage.WEIGHT:
            return self._weights.setdefault(buffer, replace(buffer, storage=Storage.DEVICE_WEIGHT))
        if buffer not in self._device_copies:
            self._device_copies[buffer] = replace(buffer, storage=Storage.DEVICE_ARENA, name="")
            if buffer.storage is Storage.INPUT or buffer in self._earlier:
                self._only_on_host.add(buffer)
        if buffer in self._only_on_host:
            self._only_on_host.remove(buffer)
            self.batches[-1].uploads.append(buffer)
        return self._device_copies[buffer]

    def steps_of(self, batch: _Batch) -> list[Step]:
        sent = {buffer: _staged(buffer) for buffer in batch.uploads}
        fetched = {buffer: _staged(buffer) for buffer in batch.downloads}
        check = Step(COPY, (), tasks=0, cycles=0, schedule="check")
        return [
            *(_copy(Action.CALL, "copy in", x, y) for x, y in sent.items() if x is not y),
            *(_copy(Action.UPLOAD, "upload", x, y) for x, y in self._coalesced(sent)),
            *batch.launches,
            *(_copy(Action.DOWNLOAD, "download", y, x) for x, y in self._coalesced(fetched)),
            *(_copy(Action.CALL, "copy out", y, x) for x, y in fetched.items() if x is not y),
            *(replace(check, failure=x) for x in batch.failures),
            *batch.calls,
        ]

    def _coalesced(self, staged: dict[Buffer, Buffer]) -> list[tuple[Buffer, Buffer]]:
        """Return (host, device) pairs to copy. Those not yet placed are coalesced into one."""
        pairs = [(host, self._device_copies[buffer]) for buffer, host in staged.items()]
        unplaced = [pair for pair in pairs if self.parts.keys().isdisjoint(pair)]
        if len(unplaced) < 2:
            return pairs
        placed = [pair for pair in pairs if not self.parts.keys().isdisjoint(pair)]
        offsets: list[Extent] = [0]
        for host, _ in unplaced:
            offsets.append(offsets[-1] + round_up(host.bytes, self._alignment))
        size = offsets.pop()
        on_host = Buffer(Storage.ARENA, "uint8", (size,))
        on_device = Buffer(Storage.DEVICE_ARENA, "uint8", (size,))
        for (host, device), offset in zip(unplaced, offsets, strict=True):
            self.parts[host], self.parts[device] = Part(on_host, offset), Part(on_device, offset)
        return [(on_host, on_device), *placed]


def _staged(buffer: Buffer) -> Buffer:
    if buffer.storage is Storage.ARENA:
        return buffer
    return Buffer(Storage.ARENA, buffer.dtype, buffer.shape)


def _copy(action: Action, schedule: str, source: Buffer, destination: Buffer) -> Step:
    return Step(
        kernel=COPY,
        buffers=(source, destination),
        tasks=source.bytes,
        cycles=source.bytes // _BYTES_PER_CYCLE,
        action=action,
        writes=(1,),
        schedule=schedule,
        shape=source.shape,
    )
