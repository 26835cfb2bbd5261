"""Reads the sections of a little-endian ELF library, without loading it."""

from __future__ import annotations

import os
import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

from .errors import Error, ReturnCode


class ElfClass(NamedTuple):
    """The structures for 32-bit or 64-bit addresses, whose fields differ in size and order."""

    file_header: struct.Struct
    section_header: struct.Struct
    segment_header: struct.Struct
    offset_field: int  # of a segment, whose two addresses and two sizes follow
    symbol: struct.Struct
    symbol_fields: tuple[str, ...]


CLASSES = {
    b"\x7fELF\x01\x01": ElfClass(
        file_header=struct.Struct("<16sHHIIIIIHHHHHH"),
        section_header=struct.Struct("<10I"),
        segment_header=struct.Struct("<8I"),
        offset_field=1,
        symbol=struct.Struct("<IIIBBH"),
        symbol_fields=("name", "value", "size", "info", "other", "section"),
    ),
    b"\x7fELF\x02\x01": ElfClass(
        file_header=struct.Struct("<16sHHIQQQIHHHHHH"),
        section_header=struct.Struct("<IIQQQQIIQQ"),
        segment_header=struct.Struct("<IIQQQQQQ"),
        offset_field=2,
        symbol=struct.Struct("<IBBHQQ"),
        symbol_fields=("name", "info", "other", "section", "value", "size"),
    ),
}
IDENTITY_BYTES = 6
ARCHIVE_MAGIC = b"!<arch>\n"
DATA_MEMBER = "nnkiln_data.o"  # of a static archive: it has the description and the weights
WEIGHTS_SECTION = ".nnkiln.weights"

_MEMBER_HEADER = struct.Struct("16s32x10s2x")
_SHARED_LIBRARY = 3
_ARCHITECTURES = {40: "armv7", 62: "x86_64", 183: "aarch64", 243: "riscv64"}


class Elf:
    """An open library. One that is cut short is refused here, as loading it would end in SIGBUS.

    Of a static archive, it is the member with the data.
    """

    def __init__(self, file: BinaryIO) -> None:
        self.file, self._start = file, 0
        self.size = os.fstat(file.fileno()).st_size
        self.is_archive = self.read(0, min(self.size, len(ARCHIVE_MAGIC))) == ARCHIVE_MAGIC
        if self.is_archive:
            self._start, self.size = self._data_member()
        identity = self.read(0, min(self.size, IDENTITY_BYTES))
        if identity not in CLASSES:
            raise invalid("it is not an ELF shared library; give the file that compile wrote")
        self.layout = layout = CLASSES[identity]
        header = layout.file_header.unpack(self.read(0, layout.file_header.size))
        _, kind, machine, _, _, segments_at, sections_at, _, _, _, segment_count = header[:11]
        section_count, names_index = header[12:]
        if kind != _SHARED_LIBRARY and not self.is_archive:
            raise invalid("it is an ELF file, but not a shared library")
        self.architecture = _ARCHITECTURES.get(machine, f"ELF machine {machine}")
        self.sections_at: int = sections_at
        segments = self.read(segments_at, segment_count * layout.segment_header.size)
        for segment in layout.segment_header.iter_unpack(segments):
            offset, _, _, size, *_ = segment[layout.offset_field :]
            self._require(offset + size)
        table = self.read(sections_at, section_count * layout.section_header.size)
        self._sections = [(x[0], x[4], x[5]) for x in layout.section_header.iter_unpack(table)]
        has_names = names_index < section_count
        self._names = self.read(*self._sections[names_index][1:]) if has_names else b""

    def read(self, offset: int, size: int) -> bytes:
        self._require(offset + size)
        self.file.seek(self._start + offset)
        return self.file.read(size)

    def section(self, name: str) -> bytes:
        if place := self._find(name):
            return self.read(*place)
        raise invalid(f"it has no {name} section, so nnkiln did not compile it")

    def weights(self) -> range:
        """Return their offsets in the file."""
        start, size = self._find(WEIGHTS_SECTION) or (0, 0)  # GNU ld drops an empty one
        self._require(start + size)
        return range(start, start + size)

    def around_weights(self) -> list[tuple[int, bytes]]:
        """Return the offset and the bytes of all that is before the weights, and after them."""
        weights = self.weights()
        end = weights.stop
        return [(0, self.read(0, weights.start)), (end, self.read(end, self.size - end))]

    def _data_member(self) -> tuple[int, int]:
        at = len(ARCHIVE_MAGIC)
        while at < self.size:
            name, digits = _MEMBER_HEADER.unpack(self.read(at, _MEMBER_HEADER.size))
            if not digits.strip().isdigit():
                break
            at, size = at + _MEMBER_HEADER.size, int(digits)
            self._require(at + size)
            if name.rstrip(b"/ ") == DATA_MEMBER.encode():
                return at, size
            at += size + size % 2
        raise invalid("it is a static archive, but nnkiln did not compile it")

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


def require_shared(elf: Elf) -> None:
    if elf.is_archive:
        raise invalid("it is a static archive, which only a linker can use; compile to a .so")


def needs_musl(path: Path) -> bool:
    """Say whether a library was linked against a musl, whose file has no version in its name."""
    with path.open("rb") as file:
        return b"\0libc.so\0" in Elf(file).section(".dynstr")


def invalid(reason: str) -> Error:
    return Error(reason, ReturnCode.INVALID_FILE)
