"""Opens a library's file, to read it or to bring it into the process."""

from __future__ import annotations

import ctypes
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .elf import Elf
from .errors import Error, ReturnCode

_EXECUTABLE = 0x10  # MFD_EXEC, without which Linux 6.3 and later may warn or refuse


@contextmanager
def open_library(path: str | os.PathLike[str]) -> Iterator[Elf]:
    """Open a file for reading, and put its path in any error from the block."""
    if not isinstance(path, str | os.PathLike):
        raise Error(f"the library is a {type(path).__name__}; give its path")
    try:
        # Opening a pipe would wait for a writer.
        with open(path, "rb", opener=lambda name, how: os.open(name, how | os.O_NONBLOCK)) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise ValueError("it is not a regular file")
            yield Elf(file)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise Error(f"cannot read {path}: {reason}", ReturnCode.INVALID_PATH) from None
    except Error as error:
        raise Error(f"cannot use {path}: {error}", error.code) from None


def dlopen(path: Path, elf: Elf) -> ctypes.CDLL:
    """Load the library that is open as `elf`."""
    path = path.absolute()
    # dlopen would expand $ORIGIN, $LIB and $PLATFORM.
    return _dlopen_anew(_through_proc(elf.file.fileno()) if "$" in str(path) else path)


def dlopen_code(elf: Elf) -> tuple[ctypes.CDLL, int]:
    """Load a copy without weights, which nothing that is done to the file can reach.

    Also return its descriptor, to be closed last, since a debugger reads the library through it.
    """
    try:
        descriptor = os.memfd_create("nnkiln", os.MFD_CLOEXEC | _EXECUTABLE)
    except OSError:
        descriptor = os.memfd_create("nnkiln")
    try:
        with open(descriptor, "wb", closefd=False) as copy:
            for offset, part in elf.around_weights():
                copy.seek(offset)
                copy.write(part)
        return _dlopen_anew(_through_proc(descriptor)), descriptor
    except BaseException:
        os.close(descriptor)
        raise


def _through_proc(descriptor: int) -> Path:
    # Not /proc/self, which a debugger would take for its own.
    return Path("/proc", Path("/proc/self").readlink(), "fd", str(descriptor))


def _dlopen_anew(path: Path) -> ctypes.CDLL:
    # dlopen answers a path that it has seen with the old library, even if the file is new.
    # It compares the text, so a random run of "/." and "//" makes it look at the file.
    detour = "".join("/." if byte & 1 else "//" for byte in os.urandom(64))
    try:
        return ctypes.CDLL(f"{path.parent}{detour}/{path.name}")
    except OSError as error:
        raise OSError(str(error).replace(detour, "")) from None
