"""Emits a program's basic blocks, and lowers each sync point to blocks and jumps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

from ...ir.checks import Check
from ...ir.graph import Node
from ...ir.symbolic import Expr, Extent, Symbol, symbols
from ..ops import control_flow
from .program import Assignment, BasicBlock, Buffer, Read, Set, Step, Store, Swap

Buffers: TypeAlias = Sequence[Buffer]
# Emits a body that reads the given buffers, and returns those of its outputs.
BodyEmitter: TypeAlias = Callable[[Buffers], list[Buffer]]


class PendingChecks:
    """A graph's checks, each deferred until sync points have defined all of its symbols."""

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
        numbered = [x for rank in ranks for x in self._by_last.pop(rank, ())]
        return [check for _, check in sorted(numbered)]


class ProgramBuilder:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.blocks: list[BasicBlock] = []
        self._checks: list[Check] = []
        self._first_step = 0

    def add_checks(self, checks: Iterable[Check]) -> None:
        self._checks += checks

    def end_block(self, assignments: Iterable[Assignment] = (), condition: Extent = 1) -> int:
        """Return its number. Unless its condition always holds, it needs a `_jump`."""
        count = len(self.steps) - self._first_step
        self.blocks.append(BasicBlock(count, tuple(self._checks), tuple(assignments), condition))
        self._checks, self._first_step = [], len(self.steps)
        return len(self.blocks) - 1

    def _jump(self, origin: int, destination: int | None = None) -> None:
        """Say where to go if a block's condition fails: by default, to the current one."""
        otherwise = len(self.blocks) if destination is None else destination
        self.blocks[origin] = replace(self.blocks[origin], otherwise=otherwise)

    def emit_sync_point(
        self, node: Node, operands: Buffers, results: Buffers, emitters: Sequence[BodyEmitter]
    ) -> None:
        """End the current block with a sync point, after which a new one begins."""
        defines = node.attributes["defines"]
        if node.operator is control_flow.read_extents:
            self.end_block(Read(_symbol(x), operands[0], i) for i, x in enumerate(defines))
        elif node.operator is control_flow.set_extents:
            self.end_block(_sets(zip(defines, node.attributes["values"], strict=True)))
        elif node.operator is control_flow.branch:
            self._emit_branch(node, operands, results, emitters)
        else:
            self._emit_loop(node, operands, results, emitters[0])

    def _emit_branch(
        self, node: Node, operands: Buffers, results: Buffers, emitters: Sequence[BodyEmitter]
    ) -> None:
        then, otherwise = node.attributes["bodies"]
        count = len(then.graph.inputs)
        fork = self.end_block(condition=node.attributes["condition"])
        swaps = map(Swap, results, emitters[0](operands[:count]))
        skip = self.end_block([*swaps, *_sets(then.assignments)], condition=0)
        self._jump(fork)
        swaps = map(Swap, results, emitters[1](operands[count:]))
        self.end_block([*swaps, *_sets(otherwise.assignments)])
        self._jump(skip)

    def _emit_loop(
        self, node: Node, operands: Buffers, results: Buffers, emit_body: BodyEmitter
    ) -> None:
        (body,) = node.attributes["bodies"]
        carried, count = node.attributes["carried"], node.attributes["count"]
        stores = map(Store, results[:carried], operands[:carried])
        self.end_block([*stores, *_sets(node.attributes["start"])])
        iteration = Set(_symbol(node.attributes["index"]), count)
        header = self.end_block([iteration], node.attributes["condition"])
        outputs = emit_body([*results[:carried], *operands[carried:]])
        pairs = list(zip(results, outputs, strict=True))
        appends = [Store(stack, row, count * row.bytes) for stack, row in pairs[carried:]]
        swaps = [Swap(*pair) for pair in pairs[:carried]]
        latch = self.end_block([*appends, *swaps, *_sets(body.assignments)], condition=0)
        self._jump(latch, header)
        self._jump(header)


def _sets(assignments: Iterable[tuple[Expr, Extent]]) -> list[Assignment]:
    return [Set(_symbol(name), value) for name, value in assignments]


def _symbol(name: Expr) -> Symbol:
    (found,) = name.symbols
    return found
