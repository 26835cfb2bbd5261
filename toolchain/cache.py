"""Keeps the results of earlier builds, up to a size. Any entry may go or be damaged at any time.

An entry is one file, which is read whole and checked, so no build depends on it staying there.
Libraries are the exception, and `library_cache.py` checks them.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..runtime.errors import Error, ReturnCode

Kind = Literal["kernels", "runtime", "libraries", "manifests"]

_FORMAT = b"nnkiln cache entry 2\n"  # a checksum and the content follow
_KINDS: tuple[Kind, ...] = ("kernels", "runtime", "libraries", "manifests")
# With the middle part, an entry is still being written, or its writer was killed.
_NAME = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{8})?\.nnkiln")

# This file has a byte for each block in use, so that writers add to it with no lock, and the
# folder, which may hold 100,000 entries, is listed only when it is full.
_TALLY = "usage.nnkiln"
_BLOCK_BYTES = 4096
_SHARE_KEPT = 0.8

_DEFAULT_LIMIT = "5G"  # a session keeps its whole library, and a large model's has a few gigabytes
_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}


@dataclass(frozen=True)
class CacheFacts:
    """What the cache holds now. Sizes are those on the disk, in whole blocks."""

    folder: str | None  # None for a user with no home
    entries: int
    bytes: int
    limit_bytes: int
    removed_entries: int = 0
    removed_bytes: int = 0


@dataclass(frozen=True, order=True)
class _Entry:
    used: int
    blocks: int
    path: Path


def cache(*, clear: bool = False) -> CacheFacts:
    """Describe the cache of built kernels and of sessions' libraries, after emptying it if `clear`.

    Only nnkiln's own files are counted or removed. Compilations may be running meanwhile.
    """
    folder, limit = _folder(), size_limit()
    if folder is None:
        return CacheFacts(None, 0, 0, limit)
    removed: list[_Entry] = []
    entries = list(_entries(folder))
    if clear:
        with suppress(OSError):
            (folder / _TALLY).unlink()
        for entry in entries:
            try:
                entry.path.unlink(missing_ok=True)
            except OSError as error:
                message = f"cannot clear the cache {folder}: {error.strerror}"
                raise Error(message, ReturnCode.INVALID_PATH) from None
        removed, entries = entries, []
    return CacheFacts(
        str(folder), len(entries), _bytes(entries), limit, len(removed), _bytes(removed)
    )


def path_of(kind: Kind, key: str) -> Path | None:
    folder = _folder()
    return folder and folder / kind / f"{key}.nnkiln"


def load(kind: Kind, key: str) -> bytes | None:
    """Return None if the entry is missing or damaged. `key` is a SHA-256 in hexadecimal."""
    if (path := path_of(kind, key)) is None:
        return None
    stored = b""
    with suppress(OSError):
        if path.is_file():  # reading a pipe would never end
            stored = path.read_bytes().removeprefix(_FORMAT)
    checksum, content = stored[:32], stored[32:]
    if checksum != _checksum(key, content):
        return None
    with suppress(OSError):  # a read-only cache serves too
        os.utime(path)
    return content


def save(kind: Kind, key: str, content: bytes) -> bool:
    """Say whether it was kept. A cache that cannot be written only costs time."""
    folder, stored = _folder(), _FORMAT + _checksum(key, content) + content
    blocks = _blocks(len(stored))
    if folder is None or blocks * _BLOCK_BYTES > size_limit() * _SHARE_KEPT:
        return False
    partial = folder / kind / f"{key}.{os.urandom(4).hex()}.nnkiln"
    try:
        partial.parent.mkdir(parents=True, exist_ok=True)
        _make_room(folder, blocks)
        partial.write_bytes(stored)
        partial.replace(partial.with_name(f"{key}.nnkiln"))
    except OSError:
        return False
    finally:
        with suppress(OSError):
            partial.unlink()
    return True


def move_in(kind: Kind, key: str, file: Path) -> Path | None:
    """Make a file of the same disk an entry as it is, unless it is too large."""
    path, blocks = path_of(kind, key), _blocks(file.stat().st_size)
    if path is None or blocks * _BLOCK_BYTES > size_limit() * _SHARE_KEPT:
        return None
    path.parent.mkdir(exist_ok=True)
    _make_room(path.parents[1], blocks)
    return file.replace(path)


def trim() -> None:
    """Bring the cache within its limit, which may have been lowered."""
    if folder := _folder():
        with suppress(OSError):
            _make_room(folder, 0)


def size_limit() -> int:
    text = os.environ.get("NNKILN_CACHE_SIZE") or _DEFAULT_LIMIT
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) *([KMGT]?)B?", text.strip().upper())
    if match is None:
        raise Error(f"NNKILN_CACHE_SIZE is {text!r}; give a size such as 500M or 2G, or 0 for none")
    return int(float(match[1]) * _UNITS[match[2]])


def cache_directory() -> Path:
    """Return the cache's folder if it can be written to, or else that for temporary files."""
    with suppress(OSError):
        if folder := _folder():
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK | os.X_OK):
                return folder
    from .folders import temporary_root  # a session that finds its library starts without it

    return temporary_root()


def _folder() -> Path | None:
    try:
        chosen = os.environ.get("NNKILN_CACHE_DIR") or (
            Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nnkiln"
        )
        return Path(chosen).absolute()
    except (OSError, RuntimeError):  # the second is for a user with no home
        return None


def _make_room(folder: Path, blocks: int) -> None:
    """Count `blocks` more. If they do not fit, remove the entries that were used longest ago."""
    limit = size_limit() // _BLOCK_BYTES
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK
    tally = os.open(folder / _TALLY, flags, 0o666)
    try:
        counted = os.fstat(tally).st_size
        if counted == 0 or counted + blocks > limit:
            entries = sorted(_entries(folder), reverse=True)
            used = sum(entry.blocks for entry in entries)
            wanted = limit if used + blocks <= limit and counted == 0 else limit * _SHARE_KEPT
            while entries and used + blocks > wanted:
                oldest = entries.pop()
                used -= oldest.blocks
                with suppress(OSError):
                    oldest.path.unlink()
            os.ftruncate(tally, used + max(os.fstat(tally).st_size - counted, 0))
        os.write(tally, bytes(blocks))
    finally:
        os.close(tally)


def _entries(folder: Path) -> Iterator[_Entry]:
    """Yield what nnkiln wrote. The folder may be one that the user keeps other things in."""
    for kind in _KINDS:
        with suppress(OSError), os.scandir(folder / kind) as listing:
            for file in listing:
                with suppress(OSError):
                    if _NAME.fullmatch(file.name) and not file.is_dir():
                        facts = file.stat(follow_symlinks=False)
                        # A library's time of writing must stay, as it shows that it is unchanged.
                        used = facts.st_atime_ns if kind == "libraries" else facts.st_mtime_ns
                        yield _Entry(used, _blocks(facts.st_size), Path(file.path))


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _blocks(size: int) -> int:
    return -(-size // _BLOCK_BYTES)


def _bytes(entries: list[_Entry]) -> int:
    return sum(entry.blocks for entry in entries) * _BLOCK_BYTES
