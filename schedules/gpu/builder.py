"""The GPU kernels of one computation, while a schedule emits them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ...ir.problems import Computation, Launch
from ...ir.symbolic import Extent, Shape
from ...targets.gpu import Gpu
from ..choices import Choices
from ..emit.builder import Argument, KernelBuilder
from ..emit.values import Value
from .evaluator import ThreadEvaluator
from .kernel import ThreadKernel
from .memory import DeviceMemory


class GpuKernelBuilder(KernelBuilder):
    def __init__(self, computation: Computation, gpu: Gpu, choices: Choices) -> None:
        super().__init__(computation, gpu.host, choices)
        self.gpu = gpu
        self.needed_dtypes: set[str] = set()
        self._present: ThreadKernel | None = None
        self._device_memories: dict[Argument, DeviceMemory] = {}

    @contextmanager
    def launch(
        self, schedule: str, blocks: Extent, threads: int, flops: Extent = 0
    ) -> Iterator[ThreadEvaluator]:
        """Emit the next kernel."""
        self._present = k = ThreadKernel(self.gpu, self.computation.symbols, blocks, threads)
        self._device_memories = {}
        yield ThreadEvaluator(k, {t: self.memory(argument) for t, argument in self.stored.items()})
        assert k.shared_bytes <= self.gpu.shared_bytes, f"{schedule} needs {k.shared_bytes} bytes"
        self.needed_dtypes |= k.needed_dtypes
        self._launches.append(Launch(schedule, blocks, 0, 0, flops, k.grid()))
        self.functions.append(k.function())

    def memory(self, argument: Argument) -> DeviceMemory:
        assert self._present is not None
        if argument not in self._device_memories:
            self._device_memories[argument] = DeviceMemory.of_argument(
                self._present, argument.position, argument.dtype, argument.shape, argument.region
            )
        return self._device_memories[argument]

    def finish(
        self, evaluator: ThreadEvaluator, indices: Sequence[Shape], values: Sequence[Value]
    ) -> None:
        """Take some elements of the problem's result on to the output."""
        computation = self.computation
        assert computation.problem is not None
        ((output, argument),) = self.outputs.items()
        places, results = [computation.place(at) for at in indices], []
        for place, value in zip(places, values, strict=True):
            with evaluator.substituting(computation.problem.result, _always(value)):
                results.append(evaluator.read(output, place))
        memory = self.memory(argument)
        memory.store_all([memory.position(place) for place in places], results)


def _always(value: Value) -> Callable[..., Value]:
    return lambda *_: value
