"""Runs a compiled library from Python. Needs only NumPy."""

from __future__ import annotations

import os
import sys
from numbers import Integral
from pathlib import Path

from .arrays import Arrays
from .binding import Code, Library, Pool
from .description import Description, description_of, of_level
from .elf import invalid, require_shared
from .errors import Error, ReturnCode
from .opening import dlopen, open_library
from .resource_limits import usable_cores
from .running import Runner, SizedContext
from .seal import check_seal, check_weights
from .session import Session

_openers: dict[str, int] = {}  # by API, the process that first loaded a library for it


def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    *,
    device: int | None = None,
    check: bool = False,
) -> Network:
    """Load a library that `nnkiln.compile` wrote. It is code: load only one that you trust.

    `threads` counts the calling thread. By default it is the cores that this process may use.
    `device` is the driver's number for an accelerator. By default it is the one that the variable
    `NNKILN_DEVICE` gives, or else the first GPU. `check` reads all the weights, to find damage.
    """
    check_threads(threads)
    while True:
        identity = _identity(path)
        with open_library(path) as elf:
            description = description_of(elf)
            _check_architecture(description)
            require_shared(elf)
            check_seal(elf)
            if check:
                check_weights(elf, description)
            _check_device(description, device)
            try:
                code = Code(dlopen(Path(path), elf))
            except (OSError, AttributeError) as error:
                raise invalid(str(error)) from None
            if _identity(path) != identity:  # a compile has just replaced the file
                continue
            if description.levels:
                description = of_level(description, code.model.description)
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
    if sys.maxsize < 2**32:
        message = "this Python has 32-bit addresses, but the loader needs 64; call it from C"
        raise Error(message, ReturnCode.UNSUPPORTED)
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


class Network(Runner):
    """A loaded model. Any number of threads may run it at once, each from the initial state."""

    def __init__(
        self, library: Library, description: Description, threads: int, device: int | None = None
    ) -> None:
        self.description = description
        self.inputs = description.inputs
        self.outputs = description.outputs
        self.metadata = description.metadata
        self.threads = threads
        self._device = None if device is None else int(device)
        self._library: Library | None = library
        self._idle = [self._new_context()]
        self.device_name = self._idle[0].device_name() if description.device else None

    @property
    def can_stop(self) -> bool:
        """Whether `run` takes a timeout, which the libraries of early releases do not."""
        return self._library is not None and self._library.code.model.can_stop

    def session(self) -> Session:
        """Return a session, whose runs each continue from the state that the last one left."""
        return Session(self._new_context(), self.description)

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

    def close(self) -> None:
        """Free the model's memory, once its sessions and any runs in other threads have ended."""
        self._library = None
        super().close()

    def _new_context(self) -> SizedContext:
        library = self._library
        if library is None:
            raise Error("the network is closed; load it again", ReturnCode.OPERATION_FORBIDDEN)
        return SizedContext(library, self.description, self.threads, self._device)
