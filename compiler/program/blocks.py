"""Emits a program's basic blocks, and those that a sync point becomes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

from ...ir.checks import Check
from ...ir.graph import Node
from ...ir.symbolic import Expr, Extent, Symbol, symbols
from ..ops import control_flow
from .program import Buffer, Move, Read, Segment, Set, Step, Store, Swap

# Writes a body that reads the given buffers, and returns those of its outputs.
BodyWriter: TypeAlias = Callable[[Sequence[Buffer]], list[Buffer]]


class WaitingChecks:
    """A graph's checks, each of which waits until the sync points have given its symbols values."""

    def __init__(self, checks: Sequence[Check], unknown: Sequence[Extent]) -> None:
        """`unknown` is in the order in which the sync points come."""
        self._ranks = {found: rank for rank, x in enumerate(unknown) for found in symbols(x)}
        self._by_last: dict[int, list[tuple[int, Check]]] = defaultdict(list)
        for position, check in enumerate(checks):
            shown = (part for part in check.message if isinstance(part, Expr))
            needed = symbols(check.left, check.right, *shown)
            last = max((self._ranks.get(found, -1) for found in needed), default=-1)
            self._by_last[last].append((position, check))

    def ready(self, defined: Iterable[Extent] = ()) -> list[Check]:
        """Take, in order, those that can be made once the next sync point has `defined` these."""
        ranks = [-1, *(self._ranks[found] for found in symbols(*defined))]
        return [check for _, check in sorted(x for r in ranks for x in self._by_last.pop(r, ()))]


class Script:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.segments: list[Segment] = []
        self._checks: list[Check] = []
        self._first_step = 0

    def begin_with(self, checks: Iterable[Check]) -> None:
        """Add checks to the present segment."""
        self._checks += checks

    def end_segment(self, moves: Iterable[Move] = (), condition: Extent = 1) -> int:
        """Return its number. Unless its condition always holds, it needs a `jump`."""
        count, self._first_step = len(self.steps) - self._first_step, len(self.steps)
        self.segments.append(Segment(count, tuple(self._checks), tuple(moves), condition))
        self._checks = []
        return len(self.segments) - 1

    def jump(self, origin: int, destination: int | None = None) -> None:
        """Say where to go if a segment's condition fails: by default, to the present one."""
        otherwise = len(self.segments) if destination is None else destination
        self.segments[origin] = replace(self.segments[origin], otherwise=otherwise)


def write_sync_point(
    script: Script,
    node: Node,
    operands: Sequence[Buffer],
    results: Sequence[Buffer],
    writers: Sequence[BodyWriter],
) -> None:
    """End the present segment with a sync point, after which a new one begins."""
    defines = node.attributes["defines"]
    if node.operator is control_flow.read_extents:
        script.end_segment(Read(_symbol(x), operands[0], i) for i, x in enumerate(defines))
    elif node.operator is control_flow.set_extents:
        script.end_segment(_sets(zip(defines, node.attributes["values"], strict=True)))
    elif node.operator is control_flow.branch:
        _write_branch(script, node, operands, results, writers)
    else:
        _write_loop(script, node, operands, results, writers[0])


def _write_branch(
    script: Script,
    node: Node,
    operands: Sequence[Buffer],
    results: Sequence[Buffer],
    writers: Sequence[BodyWriter],
) -> None:
    then, otherwise = node.attributes["bodies"]
    count = len(then.graph.inputs)
    fork = script.end_segment(condition=node.attributes["condition"])
    swaps = map(Swap, results, writers[0](operands[:count]))
    skip = script.end_segment([*swaps, *_sets(then.assignments)], condition=0)
    script.jump(fork)
    swaps = map(Swap, results, writers[1](operands[count:]))
    script.end_segment([*swaps, *_sets(otherwise.assignments)])
    script.jump(skip)


def _write_loop(
    script: Script,
    node: Node,
    operands: Sequence[Buffer],
    results: Sequence[Buffer],
    write: BodyWriter,
) -> None:
    (body,), carried, count = (node.attributes[name] for name in ("bodies", "carried", "count"))
    stores = map(Store, results[:carried], operands[:carried])
    script.end_segment([*stores, *_sets(node.attributes["start"])])
    head = script.end_segment(
        _sets([(node.attributes["turn"], count)]), node.attributes["condition"]
    )
    outputs = write([*results[:carried], *operands[carried:]])
    pairs = list(zip(results, outputs, strict=True))
    moves: list[Move] = [Store(stack, row, count * row.bytes) for stack, row in pairs[carried:]]
    moves += [Swap(*pair) for pair in pairs[:carried]]
    script.jump(script.end_segment([*moves, *_sets(body.assignments)], condition=0), head)
    script.jump(head)


def _sets(assignments: Iterable[tuple[Expr, Extent]]) -> list[Move]:
    return [Set(_symbol(name), value) for name, value in assignments]


def _symbol(name: Expr) -> Symbol:
    (found,) = name.symbols
    return found
