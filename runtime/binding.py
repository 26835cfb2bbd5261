"""csrc/nnkiln.h in ctypes.

Each object frees its C counterpart when the last reference to it goes, and refers to the library
whose code it needs. So nothing is unloaded under a run that is still going on in another thread.
"""

from __future__ import annotations

import ctypes
import os
import struct
import threading
import weakref
from collections.abc import Callable
from ctypes import CFUNCTYPE, byref, c_char_p, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from functools import cache
from numbers import Real
from typing import Any, NamedTuple, NoReturn

from .elf import Elf
from .errors import Error, ReturnCode
from .opening import dlopen_code
from .signals import Poll

Shape = tuple[int, ...]

_FOREVER = 1e9  # seconds whose nanoseconds fit 63 bits


class Executor(ctypes.Structure):
    _fields_ = (("parallel_for", c_void_p), ("state", c_void_p), ("threads", c_int32))


class Model(ctypes.Structure):
    _fields_ = (
        ("abi_version", c_uint32),
        ("struct_bytes", c_uint32),
        ("description", c_char_p),
        ("input_count", c_int32),
        ("output_count", c_int32),
        ("step_count", c_int32),
        ("describe_input", CFUNCTYPE(c_int32, c_int32, c_void_p)),
        ("describe_output", CFUNCTYPE(c_int32, c_int32, c_void_p)),
        ("create", CFUNCTYPE(c_int32, c_int32, c_void_p)),
        ("create_with_executor", CFUNCTYPE(c_int32, c_void_p, c_void_p)),
        ("destroy", CFUNCTYPE(None, c_void_p)),
        ("set_input_shape", CFUNCTYPE(c_int32, c_void_p, c_int32, c_void_p, c_int32)),
        ("get_output_shape", CFUNCTYPE(c_int32, c_void_p, c_int32, c_void_p, c_int32)),
        ("run", CFUNCTYPE(c_int32, c_void_p, c_void_p, c_void_p)),
        ("run_timed", CFUNCTYPE(c_int32, c_void_p, c_void_p, c_void_p, c_void_p)),
        ("get_output", CFUNCTYPE(c_int32, c_void_p, c_int32, c_void_p)),
        ("last_error", CFUNCTYPE(c_char_p, c_void_p)),
        ("create_pool", CFUNCTYPE(c_int32, c_int32, c_void_p)),
        ("destroy_pool", CFUNCTYPE(None, c_void_p)),
        # Older libraries end here, but all that are for an accelerator have the rest.
        ("create_on_device", CFUNCTYPE(c_int32, c_int32, c_void_p, c_void_p)),
        ("device_name", CFUNCTYPE(c_char_p, c_void_p)),
        # All whose description lists symbols have this.
        ("extents", CFUNCTYPE(ctypes.POINTER(c_int64), c_void_p)),
        # All whose description lists states have these.
        ("begin_session", CFUNCTYPE(c_int32, c_void_p)),
        ("state_count", c_int32),
        ("metadata_count", c_int32),
        ("metadata", c_void_p),
        # Only `struct_bytes` tells of these.
        ("stop", CFUNCTYPE(c_int32, c_void_p)),
        ("set_timeout", CFUNCTYPE(c_int32, c_void_p, c_int64)),
        ("set_poll", CFUNCTYPE(c_int32, c_void_p, c_void_p)),
        ("get_arena_bytes", c_void_p),
        ("set_arena", c_void_p),
        ("set_overflow", CFUNCTYPE(c_int32, c_void_p, c_int32)),
    )

    @property
    def can_stop(self) -> bool:
        return bool(self.struct_bytes > Model.set_poll.offset)


_dlclose = CFUNCTYPE(c_int32, c_void_p)(("dlclose", ctypes.CDLL(None)))


def _free_with(
    owner: object, free: Callable[..., object], *arguments: object
) -> Callable[[], object]:
    """Return what frees it sooner."""
    finalizer = weakref.finalize(owner, free, *arguments)
    finalizer.atexit = False  # at exit a daemon thread may still be in a run
    return finalizer


class Code:
    """A file that is in the process."""

    def __init__(self, handle: ctypes.CDLL) -> None:
        _free_with(self, _dlclose, handle._handle)
        self.model = Model.from_address(CFUNCTYPE(c_void_p)(("nnkiln_get_model", handle))())

    def error(self, status: int, context: c_void_p | None = None) -> Error:
        return Error(self.model.last_error(context).decode(errors="replace"), ReturnCode(status))


class Pool:
    """Threads start when a launch first needs them, so one pool serves every thread count."""

    _shared: Callable[[], Pool | None] = staticmethod(lambda: None)
    _lock = threading.RLock()

    def __init__(self, code: Code) -> None:
        self.executor = Executor()
        if status := code.model.create_pool(2**31 - 1, byref(self.executor)):
            raise code.error(status)
        _free_with(self, lambda pool: code.model.destroy_pool(byref(pool)), self.executor)

    @classmethod
    def shared(cls, code: Code, elf: Elf) -> Pool:
        """Return the process's pool, which this library provides if there is none."""
        with cls._lock:
            pool = cls._shared()
            if pool is None:
                pool = cls(_detached(code, elf))
                cls._shared = weakref.ref(pool)
            return pool


os.register_at_fork(after_in_child=lambda: setattr(Pool, "_lock", threading.RLock()))


def _detached(code: Code, elf: Elf) -> Code:
    """The pool outlives its library's network, whose file the user may then write over."""
    try:
        handle, descriptor = dlopen_code(elf)
    except (OSError, AttributeError):  # a sandbox may forbid such a copy, or libc lack the call
        return code
    copy = Code(handle)
    _free_with(copy, os.close, descriptor)
    return copy


class Library(NamedTuple):
    code: Code
    pool: Pool

    def __reduce__(self) -> NoReturn:
        raise Error(
            "a loaded model cannot be pickled or copied; share it between threads, and load its "
            "library again in another process",
            ReturnCode.OPERATION_FORBIDDEN,
        )


def _untyped(function: Any) -> Callable[..., int]:
    return CFUNCTYPE(c_int32)(ctypes.cast(function, c_void_p).value or 0)


@cache
def _shape_format(rank: int) -> struct.Struct:
    return struct.Struct(f"{rank}q")


class Context:
    """A C context, and the tables of addresses and sizes that its runs are given."""

    def __init__(self, library: Library, threads: int, device: int | None) -> None:
        code, pool = library
        model, shared = code.model, pool.executor
        executor = Executor(shared.parallel_for, shared.state, min(threads, shared.threads))
        self._code, self._handle = code, c_void_p()
        if device is None:
            status = model.create_with_executor(byref(executor), byref(self._handle))
        else:
            status = model.create_on_device(device, byref(executor), byref(self._handle))
        if status:
            raise code.error(status)
        self._free = _free_with(
            self, lambda handle: library.code.model.destroy(handle), self._handle
        )

        self._poll = Poll()
        if model.can_stop:
            model.set_poll(self._handle, self._poll.function)
        self.holds_overflow = bool(model.struct_bytes > Model.set_overflow.offset)
        if self.holds_overflow:
            model.set_overflow(self._handle, 1)

        # An address and a size for each input, then for each output.
        table = (c_size_t * (2 * (model.input_count + model.output_count) or 1))()
        self.table = memoryview(table).cast("B").cast("Q")
        outputs_at = 2 * model.input_count * ctypes.sizeof(c_size_t)
        # With no declared argument types and these ready-made references, ctypes converts nothing.
        self.run = _untyped(model.run)
        self._set_input_shape = _untyped(model.set_input_shape)
        self._get_output_shape = _untyped(model.get_output_shape)
        self.arguments = (
            c_void_p.from_param(self._handle.value),
            byref(table),
            byref(table, outputs_at),
        )

    def close(self) -> None:
        """Let go of everything now, though a traceback may still refer to this."""
        self._free()
        vars(self).clear()

    def error(self, status: int) -> BaseException:
        raised = self._poll.raised
        return raised.pop() if raised else self._code.error(status, self._handle)

    def run_within(self, seconds: float) -> int:
        """As `run`, with a time limit."""
        model = self._code.model
        if not isinstance(seconds, Real) or not seconds >= 0:
            raise Error(f"timeout is {seconds!r}; give seconds from 0 up, or None")
        if not model.can_stop:
            message = "this library is from a release that cannot stop a run; compile it again"
            raise Error(message, ReturnCode.UNSUPPORTED)
        try:
            model.set_timeout(self._handle, int(min(float(seconds), _FOREVER) * 1e9))
            return self.run(*self.arguments)
        finally:
            model.set_timeout(self._handle, -1)

    def device_name(self) -> str:
        name: bytes = self._code.model.device_name(self._handle)
        return name.decode(errors="replace").strip()

    def begin_session(self) -> None:
        if status := self._code.model.begin_session(self._handle):
            raise self.error(status)

    def set_input_shape(self, index: int, shape: Shape) -> None:
        extents = _shape_format(len(shape)).pack(*shape)
        if status := self._set_input_shape(self.arguments[0], index, extents, len(shape)):
            raise self.error(status)

    def output_shape(self, index: int, rank: int) -> Shape:
        extents = (c_int64 * rank)()
        if status := self._get_output_shape(self.arguments[0], index, extents, rank):
            raise self.error(status)
        return tuple(extents[:])

    def copy_output(self, index: int, address: int) -> None:
        """Copy a result from where the run put it, unless that is the place."""
        held = (c_size_t * 2)()
        if status := self._code.model.get_output(self._handle, index, held):
            raise self.error(status)
        if address != held[0]:
            ctypes.memmove(address, held[0], held[1])

    def extents(self, count: int) -> list[int]:
        values: list[int] = self._code.model.extents(self._handle)[:count]
        return values

    def run_timed(self) -> list[tuple[int, int]]:
        model = self._code.model
        times = (c_int64 * (2 * model.step_count))()
        if status := model.run_timed(*self.arguments, times):
            raise self.error(status)
        return list(zip(times[::2], times[1::2], strict=True))
