"""Reads one section of a 64-bit little-endian ELF library, without loading it."""

from __future__ import annotations

import os
import struct
from pathlib import Path
from typing import BinaryIO

from .errors import Error, ReturnCode

IDENTITY = b"\x7fELF\x02\x01"
FILE_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
SECTION_HEADER = struct.Struct("<IIQQQQIIQQ")
_SEGMENT_HEADER = struct.Struct("<IIQQQQQQ")
_SHARED_LIBRARY = 3
_ARCHITECTURES = {62: "x86_64", 183: "aarch64", 243: "riscv64"}


def read_section(file: BinaryIO, name: str) -> tuple[str, bytes]:
    """Return the library's architecture and the section's bytes.

    A library that is cut short is refused here, as loading it would end in SIGBUS.
    """
    file_bytes = os.fstat(file.fileno()).st_size

    def require(end: int) -> None:
        if end > file_bytes:
            raise _invalid(f"it is cut short: it has {file_bytes} bytes of at least {end}")

    def read(offset: int, size: int) -> bytes:
        require(offset + size)
        file.seek(offset)
        return file.read(size)

    if file.read(len(IDENTITY)) != IDENTITY:
        raise _invalid("it is not a 64-bit ELF shared library")
    header = FILE_HEADER.unpack(read(0, FILE_HEADER.size))
    _, kind, machine, _, _, segments_at, sections_at, _, _, _, segment_count = header[:11]
    section_count, names_index = header[12:]
    if kind != _SHARED_LIBRARY:
        raise _invalid("it is an ELF file, but not a shared library")
    segments = read(segments_at, segment_count * _SEGMENT_HEADER.size)
    for _, _, offset, _, _, size, _, _ in _SEGMENT_HEADER.iter_unpack(segments):
        require(offset + size)
    table = read(sections_at, section_count * SECTION_HEADER.size)
    sections = [(row[0], row[4], row[5]) for row in SECTION_HEADER.iter_unpack(table)]
    names = read(*sections[names_index][1:]) if names_index < section_count else b""
    for name_at, offset, size in sections:
        if names.startswith(name.encode() + b"\0", name_at):
            return _ARCHITECTURES.get(machine, f"ELF machine {machine}"), read(offset, size)
    raise _invalid(f"it has no {name} section, so nnkiln did not compile it")


def needs_musl(path: Path) -> bool:
    """Say whether a library was linked against a musl, whose file has no version in its name."""
    with path.open("rb") as file:
        return b"\0libc.so\0" in read_section(file, ".dynstr")[1]


def _invalid(reason: str) -> Error:
    return Error(reason, ReturnCode.INVALID_FILE)
