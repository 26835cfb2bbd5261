"""Writes a library's description and weights as an ELF object.

Going through an assembler would copy the weights twice more, and limit their size.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from pathlib import Path

from ...runtime.description import ABI_VERSION, MAGIC, PREAMBLE, SECTION
from ...runtime.elf import FILE_HEADER, SECTION_HEADER, WEIGHTS_SECTION
from ..program.arena import ALIGNMENT

_SYMBOL = struct.Struct("<IBBHQQ")
_RELOCATABLE = 1
_PROGBITS, _SYMTAB, _STRTAB = 1, 2, 3
_ALLOC = 2
_GLOBAL_OBJECT, _HIDDEN = 0x11, 2

# The sections by number. The last is empty, and says that the stack need not be executable.
_SECTIONS = ("", ".strtab", ".symtab", SECTION, WEIGHTS_SECTION, ".note.GNU-stack")
_NAMES = "".join(f"{name}\0" for name in (*_SECTIONS, "kiln_description", "kiln_weights")).encode()


def write_data_object(
    path: Path, description: str, data: Sequence[memoryview], like: bytes
) -> None:
    """Write an object for the same processor and ABI as the object `like`."""
    text = description.encode()
    described = PREAMBLE.pack(MAGIC, ABI_VERSION, len(text)) + text + b"\0"
    symbols = (
        bytes(_SYMBOL.size)
        + _symbol("kiln_description", SECTION, PREAMBLE.size, len(text) + 1)
        + _symbol("kiln_weights", WEIGHTS_SECTION, 0, sum(map(len, data)))
    )
    strings = _SECTIONS.index(".strtab")
    # Each row: content, type, flags, linked section, first global symbol, bytes of an entry.
    sections: list[tuple[Sequence[memoryview], int, int, int, int, int]] = [
        ([memoryview(_NAMES)], _STRTAB, 0, 0, 0, 0),
        ([memoryview(symbols)], _SYMTAB, 0, strings, 1, _SYMBOL.size),
        ([memoryview(described)], _PROGBITS, _ALLOC, 0, 0, 0),
        (data, _PROGBITS, _ALLOC, 0, 0, 0),
        ([], _PROGBITS, 0, 0, 0, 0),
    ]
    identity, _, machine, version, _, _, _, abi_flags, *_ = FILE_HEADER.unpack_from(like)
    table = bytes(SECTION_HEADER.size)
    with path.open("wb") as file:
        file.seek(FILE_HEADER.size)
        for name, row in zip(_SECTIONS[1:], sections, strict=True):
            chunks, kind, flags, link, info, entry_bytes = row
            start = file.tell()
            file.writelines(chunks)
            size = file.tell() - start
            file.write(bytes(-size % ALIGNMENT))
            table += SECTION_HEADER.pack(
                _name(name), kind, flags, 0, start, size, link, info, ALIGNMENT, entry_bytes
            )
        table_at = file.tell()
        file.write(table)
        file.seek(0)
        file.write(
            FILE_HEADER.pack(
                *(identity, _RELOCATABLE, machine, version, 0, 0, table_at, abi_flags),
                *(FILE_HEADER.size, 0, 0, SECTION_HEADER.size, len(_SECTIONS), strings),
            )
        )


def _name(name: str) -> int:
    return _NAMES.index(f"\0{name}\0".encode()) + 1


def _symbol(name: str, section: str, offset: int, size: int) -> bytes:
    number = _SECTIONS.index(section)
    return _SYMBOL.pack(_name(name), _GLOBAL_OBJECT, _HIDDEN, number, offset, size)
