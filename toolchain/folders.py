"""Folders for a build's own files. One that a killed process left is removed by the next."""

from __future__ import annotations

import fcntl
import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from .errors import attempting

_NAME = re.compile(r"\.nnkiln-work-([0-9a-f]{8})-[0-9a-f]{12}")
# Another machine's lock does not show on a shared disk, so its folders go by their age.
_MAX_BUILD_SECONDS = 24 * 3600


def temporary_root() -> Path:
    with attempting("find a folder for temporary files (set TMPDIR)"):
        return Path(tempfile.gettempdir()).absolute()


@contextmanager
def work_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yield a private folder with an absolute path, by default among the temporary files."""
    where = "temporary files in {} (TMPDIR)" if parent is None else "in {}"
    parent = temporary_root() if parent is None else parent
    with attempting(f"write {where.format(parent)}"), locked_folder(parent) as folder:
        yield folder


@contextmanager
def locked_folder(parent: Path) -> Iterator[Path]:
    """As `work_folder`, for a caller that explains an `OSError` itself."""
    _sweep(parent)
    while True:
        folder = parent.absolute() / f".nnkiln-work-{_machine()}-{secrets.token_hex(6)}"
        try:
            folder.mkdir(0o700)
            with _holding(folder) as is_held:
                if is_held is not False and folder.exists():  # or else a sweep came between
                    yield folder
                    return
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def is_work_folder(folder: Path) -> bool:
    return _NAME.fullmatch(folder.name) is not None


def try_lock(descriptor: int) -> bool | None:
    """Return None if the file system has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


@contextmanager
def _holding(folder: Path) -> Iterator[bool | None]:
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except FileNotFoundError:
        yield False
        return
    try:
        yield try_lock(descriptor)
    finally:
        os.close(descriptor)


def _sweep(parent: Path) -> None:
    try:
        found = [*filter(None, map(_NAME.fullmatch, os.listdir(parent)))]  # noqa: PTH208 (quicker)
    except OSError:
        return
    for match in found:
        folder = parent / match[0]
        with suppress(OSError), _holding(folder) as is_held:
            is_old = time.time() - folder.stat().st_mtime > _MAX_BUILD_SECONDS
            if (is_held and match[1] == _machine()) or (is_held is not False and is_old):
                shutil.rmtree(folder, ignore_errors=True)


@cache
def _machine() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
    except OSError:
        return secrets.token_hex(4)
