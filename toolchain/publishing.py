"""Puts finished files in their places, so that nobody ever sees a part of one."""

from __future__ import annotations

import fcntl
import os
import shutil
import stat
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

from .folders import is_work_folder, locked_folder, try_lock

# A writer holds the folder's lock for two renames. Whoever holds it longer is not one of ours.
_PATIENCE_SECONDS, _PAUSE_SECONDS = 2.0, 0.005
_PIECE_BYTES = 1 << 20


def publish(files: Mapping[Path, Path | bytes], durably: bool = False) -> None:
    """Give each path in one folder its bytes, or a finished file's. An `OSError` changes none.

    Two callers do not mix their files. `durably` is for what must outlast a loss of power.
    """
    (folder,) = {path.parent for path in files}
    with ExitStack() as stack:
        # The slow part is done on files with no name, of which a killed process leaves nothing.
        sources = [_whole(folder, content, durably, stack) for content in files.values()]
        stage = stack.enter_context(locked_folder(folder))
        drafts = {path: stage / str(position) for position, path in enumerate(files)}
        for (path, builder), file in zip(drafts.items(), sources, strict=True):
            if not (file and _give_name(file, builder)):
                with _create(builder, os.O_CREAT, files[path]) as named:
                    _fill(named, files[path], durably)
        # A work folder has one writer, which holds its lock already.
        with nullcontext() if is_work_folder(folder) else _turn(folder):
            _replace_all(drafts)


def _whole(folder: Path, content: Path | bytes, durably: bool, stack: ExitStack) -> BinaryIO | None:
    """Return an open file with the content, which can be given a name in the folder."""
    if isinstance(content, Path) and not durably and _is_as_a_copy_would_be(content, folder):
        return stack.enter_context(content.open("rb"))
    try:
        file = stack.enter_context(_create(folder, os.O_TMPFILE, content))
    except OSError:
        return None  # not every file system has them
    _fill(file, content, durably)
    return file


def _is_as_a_copy_would_be(file: Path, folder: Path) -> bool:
    """A copy would take on the folder's disk, and perhaps its group, access list or label."""
    ours, theirs = file.stat(), folder.stat()
    group = theirs.st_gid if theirs.st_mode & stat.S_ISGID else os.getegid()
    with suppress(OSError):
        has_attributes = os.listxattr(file) or os.listxattr(folder)
        return (ours.st_dev, ours.st_gid) == (theirs.st_dev, group) and not has_attributes
    return False


def _create(path: Path, flags: int, content: Path | bytes) -> BinaryIO:
    is_program = isinstance(content, Path) and content.stat().st_mode & 0o100
    return os.fdopen(os.open(path, flags | os.O_WRONLY, 0o777 if is_program else 0o666), "wb")


def _fill(file: BinaryIO, content: Path | bytes, durably: bool) -> None:
    if isinstance(content, Path):
        with content.open("rb") as source:
            shutil.copyfileobj(source, file, _PIECE_BYTES)
    else:
        file.write(content)
    file.flush()
    if durably:
        os.fsync(file.fileno())


def _give_name(file: BinaryIO, path: Path) -> bool:
    try:
        # An absolute path ignores `src_dir_fd`, but with none Python would not follow the link.
        os.link(f"/proc/self/fd/{file.fileno()}", path, src_dir_fd=file.fileno())
    except OSError:
        return False
    return True


@contextmanager
def _turn(folder: Path) -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(PermissionError):  # a folder may be writable and not readable
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while (is_held := try_lock(descriptor)) is False and time.monotonic() < deadline:
                time.sleep(_PAUSE_SECONDS)
            if is_held:  # closing is not enough if another thread has forked meanwhile
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield


def _replace_all(drafts: Mapping[Path, Path]) -> None:
    """The last rename decides: unless it is made, the earlier ones are undone."""
    *earlier, (_, last) = drafts.items()
    for path, builder in earlier:
        with suppress(FileNotFoundError, PermissionError):
            shutil.copyfile(path, builder.with_suffix(".old"), follow_symlinks=False)
    try:
        for path, builder in drafts.items():
            builder.replace(path)
    finally:
        for path, builder in earlier:
            if last.exists() and not builder.exists():
                try:
                    builder.with_suffix(".old").replace(path)
                except FileNotFoundError:
                    path.unlink()
