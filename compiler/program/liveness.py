"""Takes the tensors that outlast a segment out of the arena, which each segment lays out anew."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from .arena import named_buffers
from .program import Buffer, Move, Program, Read, Set, Step, Storage


def moved_buffers(move: Move) -> tuple[Buffer, ...]:
    if isinstance(move, Set):
        return ()
    return (move.source,) if isinstance(move, Read) else (move.source, move.target)


def with_kept_buffers(program: Program) -> Program:
    if not program.segments:
        return program
    uses: Counter[Buffer] = Counter()
    for segment, steps in program.divided():
        uses.update({buffer for step in steps for buffer in named_buffers(step)})
        uses.update(2 * [buffer for move in segment.moves for buffer in moved_buffers(move)])
    kept = {
        buffer: replace(buffer, storage=Storage.KEPT)
        for buffer, count in uses.items()
        if count > 1 and buffer.storage is Storage.ARENA
    }

    def new(buffer: Buffer) -> Buffer:
        return kept.get(buffer, buffer)

    def new_step(step: Step) -> Step:
        if failure := step.failure:
            failure = replace(failure, flag=new(failure.flag), evidence=new(failure.evidence))
        return replace(step, buffers=tuple(map(new, step.buffers)), failure=failure)

    def new_move(move: Move) -> Move:
        if isinstance(move, Set):
            return move
        if isinstance(move, Read):
            return replace(move, source=new(move.source))
        return replace(move, source=new(move.source), target=new(move.target))

    segments = [replace(x, moves=tuple(map(new_move, x.moves))) for x in program.segments]
    return replace(program, steps=tuple(map(new_step, program.steps)), segments=tuple(segments))
