"""Watches a compile: its progress, the time of each stage and pass, and its dumps."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from ..runtime.errors import Error, ReturnCode
from ..toolchain.errors import attempting, stage

Progress = Callable[[str, int, int], None]


@dataclass(frozen=True)
class Instrument:
    progress: Progress = lambda stage, done, total: None
    folder: Path | None = None  # for dumps
    timings: MutableMapping[str, float] = field(default_factory=dict)  # in seconds

    @contextmanager
    def stage(self, name: str, work: str) -> Iterator[None]:
        """Time the work as `name`. An internal error says that we failed to do `work`."""
        start = time.perf_counter()
        self.timings[name] = 0  # so that a stage is listed before its passes
        with stage(work):
            yield
        self.timings[name] = time.perf_counter() - start

    def dump(self, name: str, *lines: object) -> None:
        if self.folder:
            write_dump(self.folder, name, "".join(f"{line}\n" for line in lines))


def make_dump_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        message = f"cannot make the folder {folder}: {error.strerror}; give one that can be written"
        raise Error(message, ReturnCode.INVALID_PATH) from error


def write_dump(folder: Path, name: str, text: str) -> None:
    with attempting(f"write {folder / name}"):
        (folder / name).write_bytes(text.encode(errors="backslashreplace"))
