"""What it takes to fork safely inside someone else's program."""

from __future__ import annotations

import ctypes
import faulthandler
import gc
import os
import signal
import sys
import tempfile
import threading
import time
from contextlib import nullcontext, suppress
from functools import cached_property, lru_cache
from pathlib import Path

_SET_PARENT_DEATH_SIGNAL = 1
_THREAD_CLOCK = 6  # Linux makes the id of a thread's clock from this and the thread's own
_OURS = f"{__name__.partition('.')[0]}."
_prctl = ctypes.CDLL(None).prctl


def others_are_asleep() -> bool:
    """Say whether no other Python thread is at work, which holds for the next few milliseconds.

    OpenBLAS never returns from a fork that comes while a thread is in a NumPy matmul.
    """
    ours = threading.get_native_id()
    others = [n for thread in threading.enumerate() if (n := thread.native_id) and n != ours]

    def clocks() -> list[int | None]:
        return list(map(_processor_time, others))

    # Reading a state lets other threads run. Reading the clocks does not, so it comes last.
    before = clocks()
    return all(state_and_ticks(n)[0] != "R" for n in others) and clocks() == before


def _processor_time(thread: int) -> int | None:
    with suppress(OSError):
        return time.clock_gettime_ns(~thread << 3 | _THREAD_CLOCK)
    return None  # it has ended


def state_and_ticks(task: int) -> tuple[str, int]:
    """Return Linux's letter for what a process or a thread is doing, and the time it has used."""
    try:
        state, *numbers = Path(f"/proc/{task}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return "", 0
    return state.decode(), int(numbers[10]) + int(numbers[11])


def memory_file() -> int:
    """Return the descriptor of a new file that has no name and, if possible, needs no disk."""
    if hasattr(os, "memfd_create"):  # a Python that was built for an old C library lacks it
        return os.memfd_create("nnkiln")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def detach(pipe: int, log: int) -> None:
    """Make a new child end with its parent, and keep no descriptors but these and its output."""
    _prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL))
    gc.freeze()  # the parent's garbage may have finalizers, which are not ours to run
    # Give up the signal handlers, sockets and locked files of the program that was forked.
    faulthandler.disable()
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    # They stay open, so that no object of the parent's can write to a file that reuses the number.
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in {int(path.name) for path in Path("/proc/self/fd").glob("*")} - {1, pipe, log}:
        os.dup2(nothing, descriptor)
    if pipe != 2:
        os.dup2(log, 2)
    sys.stderr = os.fdopen(log, "w", buffering=1, errors="backslashreplace")


def unlock_properties() -> None:
    """Call this before a fork. In Python 3.11 a `cached_property` has a lock, which another thread
    may hold. Ours can do without, as in later Pythons.
    """
    _unlock_properties_of(frozenset(name for name in list(sys.modules) if name.startswith(_OURS)))


@lru_cache(1)
def _unlock_properties_of(modules: frozenset[str]) -> None:
    values = [value for name in modules for value in list(vars(sys.modules[name]).values())]
    for kind in [value for value in values if isinstance(value, type)]:
        for member in vars(kind).values():
            if isinstance(member, cached_property) and kind.__module__.startswith(_OURS):
                vars(member)["lock"] = nullcontext()
