"""Puts buffers that are live across basic blocks on the heap: each block has its own arena plan."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from .arena import named_buffers
from .program import Assignment, Buffer, Program, Read, Set, Step, Storage


def assigned_buffers(assignment: Assignment) -> tuple[Buffer, ...]:
    if isinstance(assignment, Set):
        return ()
    if isinstance(assignment, Read):
        return (assignment.source,)
    return (assignment.source, assignment.target)


def with_heap_buffers(program: Program) -> Program:
    if not program.blocks:
        return program
    blocks_using: Counter[Buffer] = Counter()
    assigned: set[Buffer] = set()
    for block, steps in program.steps_by_block():
        blocks_using.update({buffer for step in steps for buffer in named_buffers(step)})
        assigned.update(*map(assigned_buffers, block.assignments))
    live_across = assigned | {buffer for buffer, count in blocks_using.items() if count > 1}
    in_arena = (x for x in live_across if x.storage is Storage.ARENA)
    on_heap = {x: replace(x, storage=Storage.HEAP) for x in in_arena}

    def new(buffer: Buffer) -> Buffer:
        return on_heap.get(buffer, buffer)

    def new_step(step: Step) -> Step:
        if failure := step.failure:
            failure = replace(failure, flag=new(failure.flag), evidence=new(failure.evidence))
        return replace(step, buffers=tuple(map(new, step.buffers)), failure=failure)

    def new_assignment(assignment: Assignment) -> Assignment:
        if isinstance(assignment, Set):
            return assignment
        if isinstance(assignment, Read):
            return replace(assignment, source=new(assignment.source))
        return replace(assignment, source=new(assignment.source), target=new(assignment.target))

    blocks = [
        replace(x, assignments=tuple(map(new_assignment, x.assignments))) for x in program.blocks
    ]
    return replace(program, steps=tuple(map(new_step, program.steps)), blocks=tuple(blocks))
