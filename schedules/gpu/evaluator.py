"""Tensor expressions as one thread's code, with reductions that a team of threads can share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from ...ir.symbolic import Extent, Shape, ceil_div, product
from ...ir.te import TensorRef
from ..emit.evaluator import Combine, Evaluator, Source, Totals
from ..emit.kernel import SCALAR, Lanes
from ..emit.values import Value
from .kernel import ThreadKernel
from .memory import DeviceMemory

# Reading this many partial results from shared memory takes about as long as one more barrier.
_FAN_IN = 8


@dataclass(frozen=True)
class Team:
    """The threads of a block that compute the same element. `number` tells the teams apart."""

    size: int
    member: Extent
    number: Extent


class ThreadEvaluator(Evaluator):
    kernel: ThreadKernel

    def __init__(self, kernel: ThreadKernel, sources: Mapping[TensorRef, Source]) -> None:
        super().__init__(kernel, sources)
        self.team: Team | None = None

    def accumulate(
        self, extents: Shape, dtype: str, lanes: Lanes, run: Totals, combine: Combine
    ) -> list[Value]:
        k, team = self.kernel, self.team

        def alone(step: Callable[[Shape, Lanes], None]) -> None:
            with ExitStack() as loops:
                step(tuple(loops.enter_context(k.loop(extent)) for extent in extents), SCALAR)

        # A barrier must be reached by every thread.
        if team is None or team.size == 1 or not k.is_outermost:
            return run(1, alone, product(extents))

        def together(step: Callable[[Shape, Lanes], None]) -> None:
            with k.shared_out(product(extents), team.member, team.size) as index:
                step(tuple(k.unravel(index, extents)), SCALAR)

        steps = ceil_div(product(extents), team.size)
        return self._pooled(run(1, together, steps), team, combine)

    def _pooled(self, totals: list[Value], team: Team, combine: Combine) -> list[Value]:
        """Give every member the combination of all the members' accumulators."""
        k, count = self.kernel, team.size
        teams = k.threads // team.size
        boards = [DeviceMemory.shared(k, total.dtype, (count, teams)) for total in totals]

        def post(values: Sequence[Value], member: Extent) -> None:
            for board, value in zip(boards, values, strict=True):
                board.write((member, team.number), value)

        def gathered(members: Sequence[Extent]) -> list[Value]:
            first, *rest = ([board.read((m, team.number)) for board in boards] for m in members)
            for values in rest:
                first = combine(first, values)
            return first

        post(totals, team.member)
        k.barrier()
        while count > _FAN_IN:
            count //= _FAN_IN
            with k.below(team.member, count) as member:
                post(gathered([member + i * count for i in range(_FAN_IN)]), member)
            k.barrier()
        return gathered(range(count))
