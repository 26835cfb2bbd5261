"""The kernels of one computation, while a schedule emits them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from ...ir.problems import Computation, Launch, Packing, Plan, Region, Temporary
from ...ir.symbolic import Extent, Shape, estimate, index_symbols, minimum, product, ravel, slope
from ...ir.te import TensorRef, int64
from ...targets.cpu import Cpu
from ..choices import Choices
from .evaluator import Evaluator
from .kernel import Kernel, Lanes
from .memory import Memory
from .subroutines import Subroutine
from .values import Value, item_bytes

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
        self.subroutines: dict[Subroutine, None] = {}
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
        self._multiplies = False  # in a kernel's own code
        self._kernel: Kernel | None = None
        self._is_used: Extent = 1
        self._result: Argument | None = None  # where the problem's result goes, with no epilogue

    @property
    def has_hot_loops(self) -> bool:
        """False if subroutines do all the multiplying, beside which the rest takes little time."""
        return self._multiplies or not self.subroutines

    def plan(self) -> Plan:
        return Plan(tuple(self._launches), self._packings, tuple(self._temporaries))

    def temporary(self, dtype: str, shape: Sequence[Extent]) -> Argument:
        """Return memory that lasts from one kernel to the next."""
        sized = tuple(shape) if self._is_used == 1 else (self._is_used, *shape)
        return replace(self._add(Temporary(dtype, sized)), shape=tuple(shape))

    @contextmanager
    def only_if(self, is_used: Extent) -> Iterator[None]:
        """Emit a variant of the computation, which has tasks and memory only where this is 1."""
        outer, stored = self._is_used, dict(self.stored)
        self._is_used = outer * is_used
        yield
        self._is_used, self.stored = outer, stored

    @contextmanager
    def untuned(self, **wanted: str) -> Iterator[None]:
        """Keep the knobs of a variant for unusual shapes apart from those that are tuned."""
        tuned, self.choices = self.choices, Choices(wanted)
        yield
        self.choices = tuned
        for launch in range(1, len(self._launches) + 1):  # records count the launches from 1
            if (knob := _threads_knob(launch)) not in tuned.taken:
                tuned.pick(knob, ["by cost"])

    @contextmanager
    def deferring_epilogue(self) -> Iterator[None]:
        """Have the problem's kernels only store its result, for a later kernel to read."""
        assert self.computation.problem is not None
        result = self.computation.problem.result
        self._result = self.temporary(result.dtype, result.shape)
        yield
        self.stored[result], self._result = self._result, None

    def output_strides(self) -> list[Extent | None]:
        """As `strides`, for the places in the output of the problem's result."""
        assert self.computation.problem is not None
        at = index_symbols(self.computation.problem.result.shape)
        return [slope(self._output_position(at), index) for index in at]

    def scatters(self) -> bool:
        """Say whether a vector along the result's last axis ends up in places apart."""
        assert self.computation.problem is not None
        result = self.computation.problem.result
        *outer, length = result.shape
        width = self.cpu.vector_bytes // item_bytes(result.dtype)
        width = min(width, length) if isinstance(length, int) else width
        *at, vector, lane = index_symbols((*outer, length // width, width))
        return width > 1 and slope(self._output_position((*at, vector * width + lane)), lane) != 1

    def _output_position(self, at: Sequence[Extent]) -> Extent:
        (output,) = self.outputs.values()
        shape = output.region.whole if output.region else output.shape
        return ravel(self.computation.place(tuple(at)), shape)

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
        at = index_symbols(tensor.shape)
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
        self, schedule: str, flops: Extent = 0, cycles: Extent | None = None, work: Extent = 1
    ) -> Iterator[Evaluator]:
        """Emit the next kernel. Its cost is estimated from its code, unless `cycles` is given.

        A dynamic `work` is what the cost is in proportion to, however full the tasks are.
        """
        self._kernel = k = Kernel(self.cpu, self.computation.symbols)
        self._memories = {}
        yield Evaluator(k, {t: self.memory(argument) for t, argument in self.stored.items()})
        if cycles is None and not isinstance(work, int) and k.cycles and estimate(work) > 0:
            each = max(estimate(k.task_count), 1) * k.cycles / estimate(work)
            cycles = work * math.ceil(each) if each > 1 else work // round(1 / each)
        elif cycles is None:
            cycles = k.task_count * max(round(k.cycles), 1)
        cycles = self._cycles_for_threads(cycles, k.task_count)
        # With nothing to compute there are no tasks, however long the other axes are.
        tasks = k.task_count * minimum(sum(product(x.shape) for x in self.outputs), 1)
        tasks, scratch, flops = (n * self._is_used for n in (tasks, k.scratch_bytes, flops))
        launch = Launch(schedule, tasks, cycles, scratch, flops, uses_amx=k.uses_amx)
        self._launches.append(launch)
        self.functions.append(k.function())
        self.subroutines |= k.subroutines
        self._multiplies |= launch.flops != 0 and not k.subroutines

    def _cycles_for_threads(self, cycles: Extent, tasks: Extent) -> Extent:
        """The runtime uses threads by a launch's cost, so near its threshold that can be tuned."""
        ways = {"by cost": cycles, "one": 0, "all": _SURELY_THREADED_CYCLES}
        options = ["by cost"]
        if isinstance(cycles, int) and cycles < _SURELY_THREADED_CYCLES and tasks != 1:
            options.append("one" if cycles >= _THREADED_CYCLES else "all")
        return ways[self.choices.pick(_threads_knob(len(self._launches) + 1), options, also=ways)]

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
        if self._result:
            return self.memory(self._result).write

        def finish(indices: Shape, value: Value, lanes: Lanes) -> None:
            placed = computation.place(indices)
            with evaluator.substituting(result, lambda *_: value):
                self.memory(argument).write(placed, evaluator.read(output, placed, lanes), lanes)

        return finish


def _threads_knob(launch: int) -> str:
    return f"threads of launch {launch}"


Schedule: TypeAlias = Callable[[KernelBuilder], None]
# A schedule under the name that tuning records know it by.
Algorithm: TypeAlias = tuple[str, Schedule]
