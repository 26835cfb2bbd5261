"""Runs a built compilation, as NNRt's `OH_NNExecutor` does."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from numbers import Real
from typing import Any, Self

from ..compiler.frontends.nnrt.arrays import is_integer
from ..runtime.arrays import Array, Arrays, dense_input, in_order
from ..runtime.errors import Error, ReturnCode
from ..runtime.loader import Network
from .compilation import Compilation
from .pending import OnRunDone, PendingRun
from .tensors import TensorDesc, checked_buffer, describe, front

_ANY_EXTENT = (0, 2**63 - 1)


class Executor:
    """Tensors are NumPy arrays, given in order or by name. An executor's runs are serialised."""

    def __init__(self, compilation: Compilation, *, threads: int | None = None) -> None:
        if not isinstance(compilation, Compilation):
            raise Error(f"got a {type(compilation).__name__}; give a built nnrt.Compilation")
        network = compilation.load(threads)
        self._network: Network | None = network
        self._description = network.description
        self.inputs: tuple[TensorDesc, ...] = tuple(map(describe, network.inputs))
        self.outputs: tuple[TensorDesc, ...] = tuple(map(describe, network.outputs))
        self._shapes = [output.shape for output in self.outputs]
        self._start_queue()

    def input_dim_range(self, index: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the least and the greatest shape of an input, inclusive."""
        _check_index(index, self.inputs, "input")
        ends = [
            self._description.ranges.get(n, _ANY_EXTENT) if isinstance(n, str) else (n, n)
            for n in self._description.inputs[index].shape
        ]
        return tuple(low for low, _ in ends), tuple(high for _, high in ends)

    def output_shape(self, index: int) -> tuple[int, ...]:
        """Return an output's shape in the latest run, or before any run the declared one."""
        _check_index(index, self.outputs, "output")
        return self._shapes[index]

    def run_sync(self, inputs: Arrays, outputs: Arrays | None = None) -> list[Array]:
        """Run, and return the outputs in order.

        They are new arrays unless `outputs` gives memory for them: dense arrays of any shape that
        is large enough. Each result is then a view of the start of its array.
        """
        network, buffers = self._open(), self._buffers(outputs)
        with self._lock:
            if buffers is None or any(-1 in output.shape for output in self.outputs):
                return self._deliver(network.run(inputs), buffers)
            return network.run(inputs, self._fronts(buffers, self._shapes))

    def run_async(
        self,
        inputs: Arrays,
        outputs: Arrays | None = None,
        *,
        timeout_ms: float | None = None,
        on_done: OnRunDone | None = None,
        user_data: Any = None,
    ) -> Future[list[Array]]:
        """Queue a run and return at once. Leave the arrays alone until it is done.

        `on_done(user_data, code, outputs)` is called once, on another thread, and then the future
        resolves. After a failure `outputs` is None, and the future holds the `Error`.

        The time limit counts from this call. When it passes, the code is TIMEOUT and nothing is
        written to `outputs`. A run that has begun ends at its next step.
        """
        network, buffers = self._open(), self._buffers(outputs)
        if timeout_ms is not None and not (isinstance(timeout_ms, Real) and timeout_ms >= 0):
            raise Error(f"timeout_ms is {timeout_ms!r}; it must be a number from 0 up, or None")
        if on_done is not None and not callable(on_done):
            raise Error(f"on_done is {on_done!r}; it must be a function, or None")
        arrays = list(map(dense_input, in_order(inputs, network.inputs, "input"), network.inputs))

        def compute() -> list[Array]:
            with self._lock:
                return network.run(
                    arrays, timeout=pending.seconds_left if network.can_stop else None
                )

        pending = PendingRun(on_done, user_data, timeout_ms)
        self._worker.submit(pending.run, compute, lambda results: self._deliver(results, buffers))
        return pending.future

    def close(self) -> None:
        """Refuse further runs. The memory is freed when those already queued have ended."""
        self._network = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start_queue(self) -> None:
        self._process, self._lock = os.getpid(), threading.Lock()
        self._worker = ThreadPoolExecutor(1, "nnkiln-executor")  # whose thread starts on first use

    def _open(self) -> Network:
        network = self._network
        if network is None:
            raise Error("the executor is closed; make another", ReturnCode.OPERATION_FORBIDDEN)
        if self._process != os.getpid():  # a forked child has none of its parent's threads
            self._start_queue()
        return network

    def _buffers(self, outputs: Arrays | None) -> list[Array] | None:
        if outputs is None:
            return None
        tensors = self._description.outputs
        return list(map(checked_buffer, in_order(outputs, tensors, "output"), tensors))

    def _fronts(self, buffers: list[Array], shapes: Sequence[tuple[int, ...]]) -> list[Array]:
        return list(map(front, buffers, shapes, self._description.outputs))

    def _deliver(self, results: list[Array], buffers: list[Array] | None) -> list[Array]:
        # First, so that a caller whose buffer is too small can learn the size.
        shapes = self._shapes = [result.shape for result in results]
        if buffers is None:
            return results
        views = self._fronts(buffers, shapes)
        for view, result in zip(views, results, strict=True):
            view[...] = result
        return views


def _check_index(index: int, tensors: Sequence[TensorDesc], kind: str) -> None:
    if not is_integer(index) or not 0 <= index < len(tensors):
        count = len(tensors)
        raise Error(f"there is no {kind} {index!r}; the model has {count}, numbered from 0")
