"""Puts the weights into a library that was linked without them.

A linker maps its input and its output, so it would hold them twice more.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ...runtime.elf import FILE_HEADER, SECTION_HEADER, SEGMENT_HEADER, WEIGHTS_SECTION, Elf
from ...runtime.errors import InternalError
from ..program.arena import ALIGNMENT

PLACEHOLDER = memoryview(bytes(ALIGNMENT))

_SEGMENTS_AT, _SECTIONS_AT, _SEGMENT_COUNT = 5, 6, 10  # fields of the file's header
_KIND, _OFFSET, _SIZE = 1, 4, 5  # of a section's
_LOAD, _NO_BITS = 1, 8


def fill_weights_section(path: Path, chunks: Sequence[memoryview]) -> None:
    """Replace the placeholder. Nothing lies after it in memory, so no address changes."""
    growth = sum(map(len, chunks)) - len(PLACEHOLDER)
    with path.open("r+b") as file:
        elf = Elf(file)
        (_, head), (end, tail) = elf.around_weights()
        front, back = bytearray(head), bytearray(tail)
        header = list(FILE_HEADER.unpack_from(front))
        _grow_last_segment(front, header[_SEGMENTS_AT], header[_SEGMENT_COUNT], end, growth)
        for at in range(elf.sections_at - end, len(back), SECTION_HEADER.size):
            section = list(SECTION_HEADER.unpack_from(back, at))
            if section[_OFFSET] >= end:
                section[_OFFSET] += growth
            elif section[_OFFSET] == len(front) and section[_KIND] != _NO_BITS:
                section[_SIZE] += growth
            SECTION_HEADER.pack_into(back, at, *section)
        header[_SECTIONS_AT] += growth
        FILE_HEADER.pack_into(front, 0, *header)
        file.seek(0)
        file.writelines([front, *chunks, back])


def _grow_last_segment(front: bytearray, table: int, count: int, end: int, growth: int) -> None:
    places = range(table, table + count * SEGMENT_HEADER.size, SEGMENT_HEADER.size)
    *_, last = (at for at in places if SEGMENT_HEADER.unpack_from(front, at)[0] == _LOAD)
    kind, flags, offset, *addresses, stored, mapped, alignment = SEGMENT_HEADER.unpack_from(
        front, last
    )
    if offset + stored != end or stored != mapped:
        raise InternalError(f"the linker did not put {WEIGHTS_SECTION} last")
    size = stored + growth
    SEGMENT_HEADER.pack_into(front, last, kind, flags, offset, *addresses, size, size, alignment)
