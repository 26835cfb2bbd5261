"""Reads the sections of a 64-bit little-endian ELF library, without loading it."""

from __future__ import annotations

import os
import struct
from pathlib import Path
from typing import BinaryIO

from .errors import Error, ReturnCode

IDENTITY = b"\x7fELF\x02\x01"
FILE_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
SECTION_HEADER = struct.Struct("<IIQQQQIIQQ")
SEGMENT_HEADER = struct.Struct("<IIQQQQQQ")
_SHARED_LIBRARY = 3
_ARCHITECTURES = {62: "x86_64", 183: "aarch64", 243: "riscv64"}

WEIGHTS_SECTION = ".nnkiln.weights"


class Elf:
    """An open library. One that is cut short is refused here, as loading it would end in SIGBUS."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.size = os.fstat(file.fileno()).st_size
        if self.read(0, min(self.size, len(IDENTITY))) != IDENTITY:
            raise invalid("it is not a 64-bit ELF shared library; give the file that compile wrote")
        header = FILE_HEADER.unpack(self.read(0, FILE_HEADER.size))
        _, kind, machine, _, _, segments_at, sections_at, _, _, _, segment_count = header[:11]
        section_count, names_index = header[12:]
        if kind != _SHARED_LIBRARY:
            raise invalid("it is an ELF file, but not a shared library")
        self.architecture = _ARCHITECTURES.get(machine, f"ELF machine {machine}")
        self.sections_at: int = sections_at
        segments = self.read(segments_at, segment_count * SEGMENT_HEADER.size)
        for _, _, offset, _, _, size, _, _ in SEGMENT_HEADER.iter_unpack(segments):
            self._require(offset + size)
        table = self.read(sections_at, section_count * SECTION_HEADER.size)
        self._sections = [(row[0], row[4], row[5]) for row in SECTION_HEADER.iter_unpack(table)]
        has_names = names_index < section_count
        self._names = self.read(*self._sections[names_index][1:]) if has_names else b""

    def read(self, offset: int, size: int) -> bytes:
        self._require(offset + size)
        self.file.seek(offset)
        return self.file.read(size)

    def section(self, name: str) -> bytes:
        if place := self._find(name):
            return self.read(*place)
        raise invalid(f"it has no {name} section, so nnkiln did not compile it")

    def around_weights(self) -> list[tuple[int, bytes]]:
        """Return the offset and the bytes of all that is before the weights, and after them."""
        start, size = self._find(WEIGHTS_SECTION) or (0, 0)  # GNU ld drops an empty one
        end = start + size
        self._require(end)
        return [(0, self.read(0, start)), (end, self.read(end, self.size - end))]

    def _find(self, name: str) -> tuple[int, int] | None:
        for name_at, offset, size in self._sections:
            if self._names.startswith(name.encode() + b"\0", name_at):
                return offset, size
        return None

    def _require(self, end: int) -> None:
        if end > self.size:
            raise invalid(
                f"it is cut short: it has {self.size} bytes of at least {end}; copy it again"
            )


def needs_musl(path: Path) -> bool:
    """Say whether a library was linked against a musl, whose file has no version in its name."""
    with path.open("rb") as file:
        return b"\0libc.so\0" in Elf(file).section(".dynstr")


def invalid(reason: str) -> Error:
    return Error(reason, ReturnCode.INVALID_FILE)
