"""Puts finished files in their places, so that nobody ever sees a part of one."""

from __future__ import annotations

import fcntl
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TypeAlias

from .folders import is_work_folder, locked_folder, try_lock

# A writer holds the folder's lock for two renames. Whoever holds it longer is not one of ours.
_LOCK_TIMEOUT_SECONDS = 2.0
_POLL_SECONDS = 0.005
# A library runs from the page cache: as quickly after aligned writes of this size as after a
# copy, and up to a tenth slower after ragged ones.
_BLOCK = 1 << 20

# Plain bytes, or a library: as a finished file, or in parts.
Content: TypeAlias = bytes | Path | list[memoryview]


def publish(files: Mapping[Path, Content], durably: bool = False) -> None:
    """Give each path in one folder its content. An `OSError` changes none.

    Two callers do not mix their files. `durably` is for what must outlast a loss of power.
    """
    (folder,) = {path.parent for path in files}
    with locked_folder(folder) as staging:
        staged = {path: staging / str(position) for position, path in enumerate(files)}
        for path, content in files.items():
            _write(staged[path], content, durably)
        # A work folder has one writer, which holds its lock already.
        with nullcontext() if is_work_folder(folder) else _locked(folder):
            _replace_all(staged)


def _write(path: Path, content: Content, durably: bool) -> None:
    """A copy, unlike a moved file, takes on the group and the access list of its new folder."""
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        path.touch(0o777)  # a library is executable, as far as the umask allows
        if isinstance(content, Path):
            shutil.copyfile(content, path)
        else:
            _write_in_blocks(path, content)
    if durably:
        with path.open("rb") as file:
            os.fsync(file.fileno())


def _write_in_blocks(path: Path, parts: list[memoryview]) -> None:
    block, used = memoryview(bytearray(_BLOCK)), 0
    with path.open("wb") as file:
        for part in parts:
            while count := min(len(part), _BLOCK - used):
                block[used : used + count], part = part[:count], part[count:]
                if (used := (used + count) % _BLOCK) == 0:
                    file.write(block)
        file.write(block[:used])


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(PermissionError):  # a folder may be writable and not readable
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
            while (is_held := try_lock(descriptor)) is False and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            if is_held:  # closing is not enough if another thread has forked meanwhile
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield


def _replace_all(staged: Mapping[Path, Path]) -> None:
    """The last rename decides: unless it is made, the earlier ones are undone."""
    *earlier, (_, last) = staged.items()
    for path, new in earlier:
        with suppress(FileNotFoundError, PermissionError):
            shutil.copyfile(path, new.with_suffix(".old"), follow_symlinks=False)
    try:
        for path, new in staged.items():
            new.replace(path)
    finally:
        for path, new in earlier:
            if last.exists() and not new.exists():
                try:
                    new.with_suffix(".old").replace(path)
                except FileNotFoundError:
                    path.unlink()
