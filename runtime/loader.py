"""Runs a compiled library from Python. Needs only NumPy."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from numbers import Integral
from pathlib import Path
from typing import Any, Self

from numpy import dtype, empty, ndarray

from .arrays import DENSE, Arrays, checked_output, dense_input, front_of, in_order
from .binding import Code, Context, Library, Pool, Shape
from .description import Description, description_of
from .elf import invalid
from .errors import Error, ReturnCode
from .memory import ADDRESSES, ALIGN_FROM_BYTES, Array, byte_count
from .opening import dlopen, open_library
from .recycling import Recycler
from .resource_limits import usable_cores
from .seal import check_seal

_openers: dict[str, int] = {}  # by API, the process that first loaded a library for it


def load(
    path: str | os.PathLike[str], threads: int | None = None, *, device: int | None = None
) -> Network:
    """Load a library that `nnkiln.compile` wrote. It is code: load only one that you trust.

    `threads` counts the calling thread. By default it is the cores that this process may use.
    `device` is the driver's number for an accelerator. By default it is the one that the variable
    `NNKILN_DEVICE` gives, or else the first GPU.
    """
    check_threads(threads)
    while True:
        identity = _identity(path)
        with open_library(path) as elf:
            description = description_of(elf)
            _check_architecture(description)
            check_seal(elf)
            _check_device(description, device)
            try:
                code = Code(dlopen(Path(path), elf))
            except (OSError, AttributeError) as error:
                raise invalid(str(error)) from None
            if _identity(path) != identity:  # a compile has just replaced the file
                continue
            _check_counts(description, code)
            library = Library(code, Pool.shared(code, elf))
        return Network(library, description, int(threads or usable_cores()), device)


def _identity(path: str | os.PathLike[str]) -> tuple[int, int] | None:
    try:
        status = Path(path).stat()
    except (OSError, ValueError, TypeError):
        return None  # `open_library` says what is wrong
    return status.st_ino, status.st_mtime_ns


def _check_counts(description: Description, code: Code) -> None:
    model = code.model
    counts = [len(part) for part in (description.inputs, description.outputs, description.steps)]
    if [model.input_count, model.output_count, model.step_count] != counts:
        raise invalid("its description is not that of its code; compile it again")


def _check_architecture(description: Description) -> None:
    if description.architecture != os.uname().machine:
        raise Error(
            f"it is for {description.architecture}, but this machine is {os.uname().machine}; "
            "compile the model for the target 'host', or use `nnkiln run`, which emulates",
            ReturnCode.UNSUPPORTED,
        )


def check_threads(threads: object) -> None:
    if threads is not None and (not isinstance(threads, Integral) or int(threads) < 1):
        raise Error(f"threads is {threads!r}; give a whole number from 1 up, or None")


def _check_device(description: Description, device: object) -> None:
    if description.device:
        _claim_driver(description.device.api)
    if device is None:
        return
    if not isinstance(device, Integral) or not 0 <= int(device) < 2**31:
        raise Error(f"device is {device!r}; give a number from 0 up, or None")
    if not description.device:
        raise Error(f"device is {device}, but it is for the CPU {description.target!r}; omit it")


def _claim_driver(api: str) -> None:
    """Refuse a driver that the parent opened before a fork. A library knows only of its own use."""
    if _openers.setdefault(api, os.getpid()) != os.getpid():
        raise Error(
            f"this process was forked after it had loaded a library for {api}, and no driver "
            "survives a fork; load after forking, or use multiprocessing's 'spawn'",
            ReturnCode.OPERATION_FORBIDDEN,
        )


class _SizedContext(Context):
    """A context, and what its last run worked out: for each tensor, its place in the table."""

    inputs: list[tuple[int, str, Shape, dtype[Any]]] | None = None
    outputs: list[tuple[int, Shape, dtype[Any], int]]
    data_dependent: list[int]  # the outputs left out of that list, whose shapes depend on data
    recycler: Recycler

    def resize(self, description: Description, arrays: list[Array]) -> None:
        self.inputs = None
        inputs, self.outputs, self.data_dependent = [], [], []
        for index, (tensor, array) in enumerate(zip(description.inputs, arrays, strict=True)):
            self.set_input_shape(index, array.shape)
            self.table[2 * index + 1] = array.nbytes
            inputs.append((2 * index, tensor.name, array.shape, tensor.dtype))
        for index, tensor in enumerate(description.outputs):
            shape = self.output_shape(index, len(tensor.shape))
            if -1 in shape:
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

    def collect(
        self, description: Description, outputs: Arrays | None, arrays: list[Array]
    ) -> None:
        """Put among `arrays` the results that the last run left in the context."""
        given = None if outputs is None else in_order(outputs, description.outputs, "output")
        for index in self.data_dependent:
            tensor = description.outputs[index]
            shape = self.output_shape(index, len(tensor.shape))
            if given is None:
                size = byte_count(shape, tensor.dtype, tensor.name)
                array = self.recycler.empty(shape, tensor.dtype, size)
            else:
                array = front_of(given[index], tensor, shape)
            self.copy_output(index, ADDRESSES[id(array) >> 3])
            arrays.insert(index, array)


class Network:
    """A loaded model. Any number of threads may run it at once."""

    def __init__(
        self, library: Library, description: Description, threads: int, device: int | None = None
    ) -> None:
        self.description = description
        self.inputs = description.inputs
        self.outputs = description.outputs
        self.threads = threads
        self._device = None if device is None else int(device)
        self._library: Library | None = library
        # `pop` and `append` are atomic, so callers share this without a lock.
        self._idle = [self._new_context()]
        self.device_name = self._idle[0].device_name() if description.device else None

    def run(self, inputs: Arrays, outputs: Arrays | None = None) -> list[Array]:
        """Return the outputs, in order, for inputs that are given by name or in order.

        The results are new arrays, unless `outputs` gives dense arrays to write them into. One
        whose shape depends on data takes any that is large enough, and is a view of its start.
        """
        # A small model's kernels take less time than a few Python calls, so the usual case (dense
        # arrays, shaped as they were last time) is spelled out here without any.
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
                held = []
                for place, name, shape, element in expected:
                    array = given.get(name) if form is dict else given[place >> 1]
                    if (
                        type(array) is not ndarray
                        or (array.dtype is not element and array.dtype != element)
                        or array.shape != shape
                        or array.flags.num & DENSE != DENSE
                    ):
                        held = None
                        break
                    table[place] = ADDRESSES[id(array) >> 3]
                    held.append(array)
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
            else:
                results = context.bind_outputs(self.description, outputs)

            if status := context.run(*context.arguments):
                raise context.error(status)
            if context.data_dependent:
                context.collect(self.description, outputs, results)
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

    def extents(self, inputs: Arrays) -> dict[str, int]:
        """Return the value of each dynamic extent, by name. If data decides any, this runs once.

        One inside a loop has its latest value, and one that no run has reached is -1.
        """
        names = self.description.symbols
        with self._bound(inputs) as context:
            if not names:
                return self.description.symbol_values([row[2] for row in context.inputs or ()])
            context.run_timed()
            return dict(zip(names, context.extents(len(names)), strict=True))

    @contextmanager
    def _bound(self, inputs: Arrays) -> Iterator[_SizedContext]:
        idle = self._idle
        try:
            context = idle.pop()
        except IndexError:
            context = self._new_context()
        try:
            _held = (
                context.bind_inputs(self.description, inputs),
                context.bind_outputs(self.description, None),
            )
            yield context
        finally:
            idle.append(context)

    def close(self) -> None:
        """Free the model's memory, once any runs in other threads have ended."""
        self._library = None
        idle, self._idle = self._idle, []
        with suppress(IndexError):
            while True:
                idle.pop().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _new_context(self) -> _SizedContext:
        library = self._library
        if library is None:
            raise Error("the network is closed; load it again", ReturnCode.OPERATION_FORBIDDEN)
        context = _SizedContext(library, self.threads, self._device)
        context.recycler = Recycler(len(self.outputs))
        return context
