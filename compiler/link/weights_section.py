"""Puts the weights into a library that was linked without them.

A linker maps its input and its output, so it would hold them twice more.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ...runtime.elf import WEIGHTS_SECTION, Elf, ElfClass
from ...runtime.errors import InternalError
from ...runtime.seal import add_seal
from ..program.arena import ALIGNMENT

PLACEHOLDER = memoryview(bytes(ALIGNMENT))

_SEGMENTS_AT, _SECTIONS_AT, _SEGMENT_COUNT = 5, 6, 10  # fields of the file's header
_KIND, _OFFSET, _SIZE = 1, 4, 5  # of a section's
_LOAD, _NO_BITS = 1, 8


def sealed_with_weights(path: Path, chunks: Sequence[memoryview]) -> list[memoryview]:
    """Return the parts of the finished library, so that its weights are written only once."""
    _make_hole(path, sum(map(len, chunks)))
    add_seal(path)
    with path.open("rb") as file:
        (_, front), (_, back) = Elf(file).around_weights()
    return [memoryview(front), *chunks, memoryview(back)]


def _make_hole(path: Path, size: int) -> None:
    """Grow the placeholder. Nothing lies after it in memory, so no address changes."""
    growth = size - len(PLACEHOLDER)
    with path.open("r+b") as file:
        elf = Elf(file)
        file_header, section_header = elf.layout.file_header, elf.layout.section_header
        (_, head), (end, tail) = elf.around_weights()
        front, back = bytearray(head), bytearray(tail)
        header = list(file_header.unpack_from(front))
        _grow_last_segment(front, elf.layout, end, growth)
        for at in range(elf.sections_at - end, len(back), section_header.size):
            section = list(section_header.unpack_from(back, at))
            if section[_OFFSET] >= end:
                section[_OFFSET] += growth
            elif section[_OFFSET] == len(front) and section[_KIND] != _NO_BITS:
                section[_SIZE] += growth
            section_header.pack_into(back, at, *section)
        header[_SECTIONS_AT] += growth
        file_header.pack_into(front, 0, *header)
        file.seek(0)
        file.write(front)
        file.seek(len(front) + size)
        file.write(back)


def _grow_last_segment(front: bytearray, layout: ElfClass, end: int, growth: int) -> None:
    header, row = layout.file_header.unpack_from(front), layout.segment_header
    places = (header[_SEGMENTS_AT] + i * row.size for i in range(header[_SEGMENT_COUNT]))
    *_, last = (at for at in places if row.unpack_from(front, at)[0] == _LOAD)
    segment, first = list(row.unpack_from(front, last)), layout.offset_field
    offset, _, _, stored, mapped = segment[first : first + 5]
    if offset + stored != end or stored != mapped:
        raise InternalError(f"the linker did not put {WEIGHTS_SECTION} last")
    segment[first + 3 : first + 5] = [stored + growth] * 2
    row.pack_into(front, last, *segment)
