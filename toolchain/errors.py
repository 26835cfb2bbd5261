"""Says whose fault a failure is: the model's, the machine's (such as a full disk), or ours."""

from __future__ import annotations

import errno
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from ..runtime.errors import Error, InternalError, ReturnCode

# How zig, LLVM and the C library spell each.
_SPELLINGS = {
    errno.ENOSPC: ("No space left", "NoSpaceLeft"),
    errno.EDQUOT: ("quota exceeded", "Quota exceeded", "DiskQuota"),
    errno.EFBIG: ("File too large", "FileTooBig", "File size limit exceeded"),
    errno.EMFILE: ("Too many open files", "ProcessFdQuotaExceeded"),
    errno.ENOMEM: ("Cannot allocate memory", "OutOfMemory", "out of memory", "std::bad_alloc"),
}
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class ResourceError(Error):
    """The machine lacked something. The same work may well succeed later."""


def resource_error(doing: str, error: OSError | MemoryError) -> ResourceError:
    """`doing` completes "cannot ...", as "write model.so" does."""
    if isinstance(error, MemoryError) or error.errno == errno.ENOMEM:
        return ResourceError(f"cannot {doing}: there is not enough memory", ReturnCode.MEMORY_ERROR)
    advice = "; make room there, or choose another place" if error.errno in _FULL else ""
    return ResourceError(f"cannot {doing}: {error.strerror or error}{advice}", ReturnCode.FAILED)


def shortage_in(report: str, status: int = 0) -> OSError | None:
    """Return what a tool or a worker ran out of, going by its stderr and its exit status."""
    if status == -signal.SIGXFSZ:
        return OSError(errno.EFBIG, os.strerror(errno.EFBIG))
    for number, spellings in _SPELLINGS.items():
        if any(spelling in report for spelling in spellings):
            return OSError(number, os.strerror(number))
    return None


@contextmanager
def attempting(doing: str) -> Iterator[None]:
    """Turn the system's refusals into an `Error` that begins "cannot " and `doing`."""
    try:
        yield
    except OSError as error:
        if error.errno is None:  # not the system's, but such as a `TimeoutError` from an alarm
            raise
        raise resource_error(doing, error) from error


@contextmanager
def stage(work: str) -> Iterator[None]:
    """Let only an `Error` out of the work, which is named as in "link the library"."""
    try:
        yield
    except (Error, Warning, TimeoutError):  # the last two come of the user's filters and alarms
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            where = f" ({error.filename})" if error.filename else ""
            raise resource_error(work + where, error) from error
        if isinstance(error, MemoryError) or "std::bad_alloc" in str(error):
            raise resource_error(work, MemoryError()) from error
        raise InternalError(f"failed to {work}: {type(error).__name__}: {error}") from error
