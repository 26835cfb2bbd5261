"""Keeps whole libraries in the cache, as files that can be loaded where they lie."""

from __future__ import annotations

import fcntl
import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from . import cache

# A file may change again within one tick of its file system's clock, and FAT's lasts this long.
_SETTLED_NANOSECONDS = 2 * 10**9


def key_of(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def file_digest(path: Path) -> str:
    """Return a file's SHA-256. It is read only if it may have changed since the last time."""
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        times = (status.st_mtime_ns, status.st_ctime_ns)
        key = key_of(os.path.realpath(path), status.st_dev, status.st_ino, status.st_size, times)
        if known := cache.load("manifests", key):
            return known.decode()
        is_settled = time.time_ns() - max(times) > _SETTLED_NANOSECONDS
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if is_settled:
        cache.save("manifests", key, digest.encode())
    return digest


def find(key: str) -> Path | None:
    """Return None if the library is missing or damaged. It may still go before it is opened."""
    path, recorded = cache.path_of("libraries", key), cache.load("manifests", key)
    if path is None or recorded is None:
        return None
    stamp, digest = recorded.decode().split()
    try:
        status = path.stat()
        if stamp != _stamp(status) and not (path.is_file() and digest == file_digest(path)):
            return None
    except OSError:
        return None
    with suppress(OSError):  # a read-only cache serves too
        os.utime(path, ns=(time.time_ns(), status.st_mtime_ns))
    return path


def keep(key: str, library: Path) -> Path | None:
    """Move a library from `cache.cache_directory()` into the cache, if there is room for it."""
    with suppress(OSError):
        with library.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            os.fsync(file.fileno())  # or else a crash could leave the stamp on lost pages
        recorded = f"{_stamp(library.stat())} {digest}".encode()
        if cache.save("manifests", key, recorded):
            return cache.move_in("libraries", key, library)
    return None


@contextmanager
def alone(key: str) -> Iterator[None]:
    """Wait until no other process or thread is building `key`, if the cache can be locked."""
    with ExitStack() as stack:
        with suppress(OSError):
            path = cache.cache_directory() / f".{key}.lock"
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            # Closing is not enough if another thread has forked meanwhile.
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            stack.callback(_remove, path)  # whoever comes later finds the library
        yield


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_size},{status.st_mtime_ns}"
