"""Writes a library's description and weights as an ELF object.

Going through an assembler would copy the weights twice more, and limit their size.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ...runtime.description import ABI_VERSION, MAGIC, PREAMBLE, SECTION
from ...runtime.elf import CLASSES, IDENTITY_BYTES, WEIGHTS_SECTION, ElfClass
from ..program.arena import ALIGNMENT

DATA_SYMBOLS = ("kiln_description", "kiln_weights")
_RELOCATABLE = 1
_PROGBITS, SYMBOL_TABLE, _STRTAB = 1, 2, 3
_ALLOC = 2
_GLOBAL_OBJECT, HIDDEN = 0x11, 2

# The sections by number. The last is empty, and says that the stack need not be executable.
_SECTIONS = ("", ".strtab", ".symtab", SECTION, WEIGHTS_SECTION, ".note.GNU-stack")
_NAMES = "".join(f"{name}\0" for name in (*_SECTIONS, *DATA_SYMBOLS)).encode()


def write_data_object(
    path: Path, descriptions: Sequence[bytes], data: Sequence[memoryview], like: bytes
) -> None:
    """Write an object for the same processor and ABI as the object `like`."""
    layout, text = CLASSES[like[:IDENTITY_BYTES]], b"\0".join(descriptions)
    file_header, section_header = layout.file_header, layout.section_header
    described = PREAMBLE.pack(MAGIC, ABI_VERSION, len(descriptions[0])) + text + b"\0"
    symbols = (
        bytes(layout.symbol.size)
        + _symbol(layout, "kiln_description", SECTION, PREAMBLE.size, len(text) + 1)
        + _symbol(layout, "kiln_weights", WEIGHTS_SECTION, 0, sum(map(len, data)))
    )
    strings = _SECTIONS.index(".strtab")
    # Each row: content, type, flags, linked section, first global symbol, bytes of an entry.
    sections: list[tuple[Sequence[memoryview], int, int, int, int, int]] = [
        ([memoryview(_NAMES)], _STRTAB, 0, 0, 0, 0),
        ([memoryview(symbols)], SYMBOL_TABLE, 0, strings, 1, layout.symbol.size),
        ([memoryview(described)], _PROGBITS, _ALLOC, 0, 0, 0),
        (data, _PROGBITS, _ALLOC, 0, 0, 0),
        ([], _PROGBITS, 0, 0, 0, 0),
    ]
    identity, _, machine, version, _, _, _, abi_flags, *_ = file_header.unpack_from(like)
    table = bytes(section_header.size)
    with path.open("wb") as file:
        file.seek(file_header.size)
        for name, row in zip(_SECTIONS[1:], sections, strict=True):
            chunks, kind, flags, link, info, entry_bytes = row
            start = file.tell()
            file.writelines(chunks)
            size = file.tell() - start
            file.write(bytes(-size % ALIGNMENT))
            table += section_header.pack(
                _name(name), kind, flags, 0, start, size, link, info, ALIGNMENT, entry_bytes
            )
        table_at = file.tell()
        file.write(table)
        file.seek(0)
        file.write(
            file_header.pack(
                *(identity, _RELOCATABLE, machine, version, 0, 0, table_at, abi_flags),
                *(file_header.size, 0, 0, section_header.size, len(_SECTIONS), strings),
            )
        )


def _name(name: str) -> int:
    return _NAMES.index(f"\0{name}\0".encode()) + 1


def _symbol(layout: ElfClass, name: str, section: str, offset: int, size: int) -> bytes:
    fields = {"name": _name(name), "section": _SECTIONS.index(section), "value": offset}
    fields |= {"size": size, "info": _GLOBAL_OBJECT, "other": HIDDEN}
    return layout.symbol.pack(*(fields[key] for key in layout.symbol_fields))
