"""Makes a static archive that can share a program with other models' archives."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from ...runtime.elf import CLASSES, DATA_MEMBER, IDENTITY_BYTES
from ...toolchain import linker
from .data_object import DATA_SYMBOLS, HIDDEN, SYMBOL_TABLE

_ANY_MODEL = "nnkiln_get_model"
_LOCAL, _WEAK = 0, 2
_SECTIONS_AT, _SECTION_COUNT = 6, 12  # fields of the file's header
_KIND, _OFFSET, _SIZE, _LINK = 1, 4, 5, 6  # of a section's


def write_archive(code: Sequence[Path], data: Path, output: Path, function: str) -> None:
    """`output` and `data` are in a private folder. The weights never pass through the linker."""
    members = [output.with_name("nnkiln_code.o"), data.rename(output.with_name(DATA_MEMBER))]
    linker.link_partially(code, members[0])
    for member in members:
        _qualify_symbols(member, function)
    linker.archive(members, output)


def _qualify_symbols(path: Path, function: str) -> None:
    """Put the model's name before all that an object defines, in a new string table at its end."""
    with path.open("r+b") as file:

        def read(offset: int, size: int) -> bytes:
            return os.pread(file.fileno(), size, offset)

        layout = CLASSES[read(0, IDENTITY_BYTES)]
        header, row = (
            layout.file_header.unpack(read(0, layout.file_header.size)),
            layout.section_header,
        )
        table = read(header[_SECTIONS_AT], header[_SECTION_COUNT] * row.size)
        sections = list(map(list, row.iter_unpack(table)))
        (symbols,) = (section for section in sections if section[_KIND] == SYMBOL_TABLE)
        strings = sections[symbols[_LINK]]
        names = bytearray(read(strings[_OFFSET], strings[_SIZE]))
        file.seek(symbols[_OFFSET])
        for values in layout.symbol.iter_unpack(read(symbols[_OFFSET], symbols[_SIZE])):
            symbol = dict(zip(layout.symbol_fields, values, strict=True))
            name = names[symbol["name"] : names.index(0, symbol["name"])].decode()
            is_ours = symbol["section"] or name in DATA_SYMBOLS
            if name == _ANY_MODEL:
                symbol["info"] = _WEAK << 4 | symbol["info"] & 15
            elif is_ours and symbol["info"] >> 4 != _LOCAL and name != function:
                symbol.update(name=len(names), other=HIDDEN)
                names += f"{function}.{name}\0".encode()
            file.write(layout.symbol.pack(*symbol.values()))
        strings[_OFFSET], strings[_SIZE] = file.seek(0, os.SEEK_END), len(names)
        file.write(names)
        file.seek(header[_SECTIONS_AT])
        file.writelines(row.pack(*section) for section in sections)
