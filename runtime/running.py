"""What a network and a session share: binding arrays to a context, and running it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

from numpy import dtype, empty, ndarray

from .arrays import DENSE, Arrays, checked_output, dense_input, front_of, in_order
from .binding import Context, Library, Shape
from .description import Description, names_in
from .memory import ADDRESSES, ALIGN_FROM_BYTES, Array, byte_count
from .recycling import Recycler, suits

# A smaller result is copied in the time that it takes to offer it memory.
_MIN_OFFERED_BYTES = 64 * 1024


def _growing_outputs(description: Description) -> set[int]:
    """Return those whose shapes may change with a session's state, and not only with the inputs."""
    own = {
        extent
        for state in description.states
        for extent, start in zip(state.shape, state.start, strict=True)
        if isinstance(extent, str) and isinstance(start, int)
    }
    return {
        index
        for index, tensor in enumerate(description.outputs)
        if any(own & names_in(extent) for extent in tensor.extents)
    }


def _sizing_axes(description: Description) -> list[list[int]]:
    """Return, for each input, the axes whose extents are in the shape of an output."""
    used = {name for y in description.outputs for extent in y.extents for name in names_in(extent)}
    used.update(name for x in description.states for n in x.start for name in names_in(n))
    return [[axis for axis, n in enumerate(x.shape) if n in used] for x in description.inputs]


class SizedContext(Context):
    """A context, and what its last run worked out: for each tensor, its place in the table."""

    inputs: list[tuple[int, str, Shape, dtype[Any]]] | None = None
    outputs: list[tuple[int, Shape, dtype[Any], int]]
    data_dependent: list[int]  # the outputs left out of that list, whose shapes a run decides

    def __init__(
        self, library: Library, description: Description, threads: int, device: int | None
    ) -> None:
        super().__init__(library, threads, device)
        self.recycler = Recycler(len(description.outputs))
        self._last_bytes: dict[int, int] = {}  # of the large results whose shapes depend on data
        self._offered: dict[int, Array] = {}  # the memory that the table names for those
        self._growing = _growing_outputs(description)
        self._sizing_axes = _sizing_axes(description)

    def reshape_input(self, place: int, array: Array) -> bool:
        """Return whether that is enough, or else the outputs' shapes may change too.

        A decoder's mask grows in every run, and its logits do not.
        """
        index, shape, inputs = place >> 1, array.shape, self.inputs
        assert inputs is not None
        _, name, earlier, element = inputs[index]
        if len(shape) != len(earlier):
            return False
        for axis in self._sizing_axes[index]:
            if shape[axis] != earlier[axis]:
                return False
        self.inputs = None  # a refusal unsets the shape
        self.set_input_shape(index, shape)
        self.table[place + 1] = array.nbytes
        inputs[index] = (place, name, shape, element)
        self.inputs = inputs
        return True

    def resize(self, description: Description, arrays: list[Array]) -> None:
        earlier, self.inputs = self.inputs, None
        inputs, self.outputs, self.data_dependent = [], [], []
        for index, (tensor, array) in enumerate(zip(description.inputs, arrays, strict=True)):
            shape = array.shape
            if earlier is None or earlier[index][2] != shape:
                self.set_input_shape(index, shape)
                self.table[2 * index + 1] = array.nbytes
            inputs.append((2 * index, tensor.name, shape, tensor.dtype))
        for index, tensor in enumerate(description.outputs):
            shape = self.output_shape(index, len(tensor.shape))
            if -1 in shape or index in self._growing:
                self.data_dependent.append(index)
                continue
            place, size = 2 * (len(arrays) + index), byte_count(shape, tensor.dtype, tensor.name)
            self.table[place + 1] = size
            self.outputs.append((place, shape, tensor.dtype, size))
        self.inputs = inputs

    def bind_inputs(self, description: Description, inputs: Arrays) -> list[Array]:
        """Accept inputs of any form. The arrays that are returned must outlive the run."""
        values = in_order(inputs, description.inputs, "input")
        arrays = list(map(dense_input, values, description.inputs))
        if self.inputs is None or [row[2] for row in self.inputs] != [a.shape for a in arrays]:
            self.resize(description, arrays)
        for index, array in enumerate(arrays):
            self.table[2 * index] = ADDRESSES[id(array) >> 3]
        return arrays

    def bind_outputs(self, description: Description, outputs: Arrays | None) -> list[Array]:
        if outputs is None:
            arrays = [self.recycler.empty(*row[1:]) for row in self.outputs]
        else:
            values = in_order(outputs, description.outputs, "output")
            first = len(description.inputs)
            indices = [(row[0] // 2 - first, row[1]) for row in self.outputs]
            arrays = [checked_output(values[i], description.outputs[i], n) for i, n in indices]
        for row, array in zip(self.outputs, arrays, strict=True):
            self.table[row[0]] = ADDRESSES[id(array) >> 3]
        return arrays

    def offer_memory(self, inputs: int) -> None:
        """Give each large result as much as it last took, which spares a copy if it fits again."""
        for index, size in self._last_bytes.items():
            block, place = self.recycler.block(size), 2 * (inputs + index)
            self.table[place] = 0  # or an interrupt could leave it the address of a freed block
            self._offered[index] = block
            self.table[place], self.table[place + 1] = ADDRESSES[id(block) >> 3], size

    def collect(
        self, description: Description, outputs: Arrays | None, arrays: list[Array]
    ) -> None:
        """Put among `arrays` the results that the last run left in the context."""
        given = None if outputs is None else in_order(outputs, description.outputs, "output")
        self._last_bytes.clear()
        for index in self.data_dependent:
            tensor = description.outputs[index]
            shape = self.output_shape(index, len(tensor.shape))
            if (block := self._offered.get(index)) is not None:
                self.table[2 * (len(description.inputs) + index)] = 0
                del self._offered[index]
            if given is None:
                size = byte_count(shape, tensor.dtype, tensor.name)
                if block is not None and suits(block, size):
                    array: Array = ndarray(shape, tensor.dtype, block)
                else:
                    array = self.recycler.empty(shape, tensor.dtype, size)
                if (
                    size >= _MIN_OFFERED_BYTES
                    and self.holds_overflow
                    and index not in self._growing
                ):
                    self._last_bytes[index] = size
            else:
                array = front_of(given[index], tensor, shape)
            self.copy_output(index, ADDRESSES[id(array) >> 3])
            arrays.insert(index, array)


class Runner:
    """Runs a model in one of its idle contexts."""

    description: Description
    # `pop` and `append` are atomic, so callers share this without a lock.
    _idle: list[SizedContext]

    def run(
        self, inputs: Arrays, outputs: Arrays | None = None, *, timeout: float | None = None
    ) -> list[Array]:
        """Return the outputs, in order, for inputs that are given by name or in order.

        The results are new arrays, unless `outputs` gives dense arrays to write them into. One
        whose shape depends on data takes any that is large enough, and is a view of its start.
        After `timeout` seconds the run ends, at its next step, with the code `TIMEOUT`.
        """
        # A small model's kernels take less time than a few Python calls, so the usual case (dense
        # arrays of the right types) is spelled out here without any.
        idle = self._idle
        try:
            context = idle.pop()
        except IndexError:
            context = self._new_context()
        try:
            table, expected, form = context.table, context.inputs, type(inputs)
            # Keeps the inputs alive, even if another thread changes their container.
            held: list[Array] | None = None
            if (
                expected is not None
                and (form is dict or form is list or form is tuple)
                and len(inputs) == len(expected)
            ):
                given: Any = inputs
                held, is_reshaped = [], False
                for place, name, shape, element in expected:
                    array = given.get(name) if form is dict else given[place >> 1]
                    if (
                        type(array) is not ndarray
                        or (array.dtype is not element and array.dtype != element)
                        or array.flags.num & DENSE != DENSE
                    ):
                        held = None
                        break
                    if array.shape != shape and not context.reshape_input(place, array):
                        is_reshaped = True
                    table[place] = ADDRESSES[id(array) >> 3]
                    held.append(array)
                if held is not None and is_reshaped:
                    context.resize(self.description, held)
            if held is None:
                held = context.bind_inputs(self.description, inputs)

            if outputs is None:
                results = []
                for place, shape, element, size in context.outputs:
                    if size < ALIGN_FROM_BYTES:
                        array = empty(shape, element)
                    else:
                        array = context.recycler.empty(shape, element, size)
                    table[place] = ADDRESSES[id(array) >> 3]
                    results.append(array)
                if context.data_dependent:
                    context.offer_memory(len(held))
            else:
                results = context.bind_outputs(self.description, outputs)

            status = (
                context.run(*context.arguments) if timeout is None else context.run_within(timeout)
            )
            if status:
                context.inputs = None  # their shapes may be at fault
                raise context.error(status)
            if context.data_dependent:
                self._collect(context, outputs, results)
            return results
        finally:
            idle.append(context)

    def profile(self, inputs: Arrays) -> list[tuple[int, int]]:
        """Run once, and return each step's start and end in nanoseconds since the run began.

        The steps are those of `description.steps`. One that a loop repeats lasts as long as all its
        iterations, and one that did not run has two zeros.
        """
        with self._bound(inputs) as context:
            return context.run_timed()

    def _collect(self, context: SizedContext, outputs: Arrays | None, arrays: list[Array]) -> None:
        context.collect(self.description, outputs, arrays)

    @contextmanager
    def _bound(self, inputs: Arrays) -> Iterator[SizedContext]:
        with self._taken() as context:
            _held = (
                context.bind_inputs(self.description, inputs),
                context.bind_outputs(self.description, None),
            )
            yield context

    @contextmanager
    def _taken(self) -> Iterator[SizedContext]:
        idle = self._idle
        try:
            context = idle.pop()
        except IndexError:
            context = self._new_context()
        try:
            yield context
        finally:
            idle.append(context)

    def close(self) -> None:
        """Free the memory, once any runs in other threads have ended."""
        idle, self._idle = self._idle, []
        with suppress(IndexError):
            while True:
                idle.pop().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _new_context(self) -> SizedContext:
        """Return one for a caller who finds none idle."""
        raise NotImplementedError
