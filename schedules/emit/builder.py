"""The kernels of one computation, while a schedule emits them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

from ...ir.problems import Computation, Launch, Packing, Plan, Region, Temporary
from ...ir.symbolic import Extent, Shape, minimum, product, slope, symbol
from ...ir.te import TensorRef, int64
from ...targets.cpu import Cpu
from ..choices import Choices
from .evaluator import Evaluator
from .kernel import Kernel, Lanes
from .memory import Memory
from .values import Value

# The runtime threads from twice resize.c's CYCLES_PER_THREAD; the second outweighs any misestimate.
_THREADED_CYCLES = 10_000
_SURELY_THREADED_CYCLES = 100_000


@dataclass(frozen=True)
class Argument:
    """One of the buffers that every kernel of the computation is given."""

    position: int
    dtype: str
    shape: Shape
    region: Region | None = None


class KernelBuilder:
    def __init__(self, computation: Computation, cpu: Cpu, choices: Choices | None = None) -> None:
        self.computation = computation
        self.cpu = cpu
        self.choices = choices or Choices()
        self.functions: list[Any] = []
        tensors = (*computation.inputs, *computation.outputs)
        arguments = [
            Argument(i, t.dtype, t.shape, computation.regions.get(t)) for i, t in enumerate(tensors)
        ]
        count = len(computation.inputs)
        self.outputs = dict(zip(computation.outputs, arguments[count:], strict=True))
        # What is in memory by now, for the next kernel to read.
        self.stored = dict(zip(computation.inputs, arguments[:count], strict=True))
        self._first_temporary = len(tensors)
        self._temporaries: list[Temporary] = []
        self._packings: dict[int, Packing] = {}
        self._launches: list[Launch] = []
        self._memories: dict[Argument, Memory] = {}
        self._kernel: Kernel | None = None

    def plan(self) -> Plan:
        return Plan(tuple(self._launches), self._packings, tuple(self._temporaries))

    def temporary(self, dtype: str, shape: Sequence[Extent]) -> Argument:
        """Return memory that lasts from one kernel to the next."""
        return self._add(Temporary(dtype, tuple(shape)))

    def filled(self, dtype: str, length: int, value: int) -> Argument:
        """Return read-only memory that holds one value throughout."""
        return self._add(Temporary(dtype, (length,), value))

    def _add(self, temporary: Temporary) -> Argument:
        self._temporaries.append(temporary)
        position = self._first_temporary + len(self._temporaries) - 1
        return Argument(position, temporary.dtype, temporary.shape)

    def strides(self, tensor: TensorRef) -> list[Extent | None]:
        """Return how far apart a tensor's elements lie along each axis, where that is regular."""
        k = Kernel(self.cpu, self.computation.symbols)
        memories = {
            t: Memory.at(k, int64(0), a.dtype, a.shape, a.region) for t, a in self.stored.items()
        }
        at = [symbol(f"\0axis{i}", extent - 1) for i, extent in enumerate(tensor.shape)]
        found = Evaluator(k, memories).locate(tensor, at)
        return [None if found is None else slope(found[1], index) for index in at]

    def packed(
        self, weight: TensorRef, packing: Packing, dtype: str, shape: Sequence[Extent]
    ) -> Argument:
        """Have a constant input rearranged at compile time. It can no longer be read as it was."""
        original = self.stored.pop(weight)
        self._packings[original.position] = packing
        return Argument(original.position, dtype, tuple(shape))

    @contextmanager
    def kernel(
        self, schedule: str, flops: Extent = 0, cycles: Extent | None = None
    ) -> Iterator[Evaluator]:
        """Emit the next kernel. Its cost is estimated from its code, unless `cycles` is given."""
        self._kernel = k = Kernel(self.cpu, self.computation.symbols)
        self._memories = {}
        yield Evaluator(k, {t: self.memory(argument) for t, argument in self.stored.items()})
        if cycles is None:
            cycles = k.task_count * max(round(k.cycles), 1)
        cycles = self._cycles_for_threads(cycles, k.task_count)
        # With nothing to compute there are no tasks, however long the other axes are.
        tasks = k.task_count * minimum(sum(product(x.shape) for x in self.outputs), 1)
        launch = Launch(schedule, tasks, cycles, k.scratch_bytes, flops, uses_amx=k.uses_amx)
        self._launches.append(launch)
        self.functions.append(k.function())

    def _cycles_for_threads(self, cycles: Extent, tasks: Extent) -> Extent:
        """The runtime uses threads by a launch's cost, so near its threshold that can be tuned."""
        ways = {"by cost": cycles, "one": 0, "all": _SURELY_THREADED_CYCLES}
        options = ["by cost"]
        if isinstance(cycles, int) and cycles < _SURELY_THREADED_CYCLES and tasks != 1:
            options.append("one" if cycles >= _THREADED_CYCLES else "all")
        return ways[
            self.choices.pick(f"threads of launch {len(self._launches) + 1}", options, also=ways)
        ]

    def memory(self, argument: Argument) -> Memory:
        assert self._kernel is not None
        if argument not in self._memories:
            address = self._kernel.argument_address(argument.position)
            memory = Memory.at(
                self._kernel, address, argument.dtype, argument.shape, argument.region
            )
            self._memories[argument] = memory
        return self._memories[argument]

    def epilogue(self, evaluator: Evaluator) -> Callable[[Shape, Value, Lanes], None]:
        """Return a function that takes elements of the problem's result on to the output."""
        computation = self.computation
        assert computation.problem is not None
        result = computation.problem.result
        ((output, argument),) = self.outputs.items()

        def finish(indices: Shape, value: Value, lanes: Lanes) -> None:
            placed = computation.place(indices)
            with evaluator.substituting(result, lambda *_: value):
                self.memory(argument).write(placed, evaluator.read(output, placed, lanes), lanes)

        return finish


Schedule: TypeAlias = Callable[[KernelBuilder], None]
# A schedule under the name that tuning records know it by.
Algorithm: TypeAlias = tuple[str, Schedule]
