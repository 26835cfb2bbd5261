"""Long sums of floats, in blocks whose totals are added by Kahan's compensated summation.

One chain of additions drifts in proportion to its length, most of all where the terms are alike.
In blocks, the error is that of one block, however many there are.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...ir.symbolic import Extent, at_most
from .kernel import Condition, Kernel
from .memory import Memory
from .values import Operand, Value, Variable


@dataclass(frozen=True)
class Blocks:
    """A sum that is known to have up to `plain` terms is one chain. Others go `size` at a time."""

    size: int
    plain: int


# A reduction waits for its loads, so it has the time to end a block often.
REDUCTION_BLOCKS = Blocks(size=64, plain=256)
# A GEMM has no idle unit. The end of a block costs as much as six steps of K, which the usual
# layers, of up to a few thousand steps, are spared.
GEMM_BLOCKS = Blocks(size=256, plain=5000)


class BlockedSum:
    """Keeps accumulators from drifting while a loop adds up to `terms` terms to each.

    The loop calls `count` as it goes, and `finish` after it leaves the sums in the accumulators.
    For integers and short sums, neither emits any code.
    """

    def __init__(
        self,
        kernel: Kernel,
        accumulators: Sequence[Variable],
        terms: Extent,
        blocks: Blocks = REDUCTION_BLOCKS,
        in_scratch: bool = False,
    ) -> None:
        """`in_scratch` is for accumulators that leave no registers for the blocks' totals."""
        self._kernel, self._accumulators, self._size = kernel, accumulators, blocks.size
        self.totals: Sequence[Variable | _Spilled] = []  # of the blocks that have ended
        self._has_blocks: Condition = False
        if at_most(terms, blocks.plain) or not accumulators[0].value.is_float:
            return
        dtype, width = accumulators[0].dtype, accumulators[0].width
        self._pending = kernel.variable("int16", 1, 0)
        if in_scratch:
            memory = Memory.scratch(kernel, dtype, (len(accumulators), width))
            self.totals = [_Spilled(memory, row, width) for row in range(len(accumulators))]
            self._has_blocks = kernel.less(blocks.size - 1, terms)
        else:
            self.totals = [kernel.variable(dtype, width) for _ in accumulators]
            self._has_blocks = True
        with kernel.when(self._has_blocks):
            for total in self.totals:
                total.set(0)

    def count(self, terms: int = 1) -> None:
        """Note that each accumulator has taken this many more terms."""
        if not self.totals:
            return
        pending = self._pending
        pending.set(pending.value + min(terms, self._size))
        with self._kernel.when(pending.value > self._size - 1, terms / self._size):
            pending.set(0)
            for total, acc in zip(self.totals, self._accumulators, strict=True):
                before = total.value
                after = before + acc.value
                # What the addition rounded away starts the next block, unless the sum is infinite.
                lost = acc.value - (after - before)
                acc.set((lost - lost).equals(0).select(lost, 0))
                total.set(after)

    def finish(self) -> None:
        if not self.totals:
            return
        with self._kernel.when(self._has_blocks):
            for total, acc in zip(self.totals, self._accumulators, strict=True):
                acc.set(total.value + acc.value)
        self.totals = []


@dataclass(frozen=True)
class _Spilled:
    """A row of scratch, in place of a variable."""

    memory: Memory
    row: int
    width: int

    @property
    def value(self) -> Value:
        lanes = self.memory.kernel.lanes(self.width)
        return self.memory.read((self.row, lanes.index), lanes)

    def set(self, value: Operand) -> None:
        k = self.memory.kernel
        if not isinstance(value, Value):
            value = k.constant(value, self.memory.dtype)
        lanes = k.lanes(self.width)
        self.memory.write((self.row, lanes.index), value, lanes)
