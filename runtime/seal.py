"""Checksums of a library: the seal of its code and tables, and that of its weights.

Damage under the seal would end the process in `dlopen`.
The seal lies just before the section table, in no section, and holds the file's size. So `strip`
drops it, and it lapses if a tool adds to the file. Weights are left out: reading them all would
take longer than loading.
"""

from __future__ import annotations

import struct
import zlib
from pathlib import Path

from .description import Description
from .elf import Elf, invalid
from .errors import Error, ReturnCode

# The magic, whose last byte is the version; the size of the file; and the CRC-32 of the rest of it.
_SEAL = struct.Struct("<8sQQ")
_MAGIC = b"NNKSEAL\1"
_SECTIONS_AT_FIELD = 6
_BYTES_AT_A_TIME = 1 << 20


def add_seal(path: Path) -> None:
    """Seal a library that has just been linked, by moving its section table along."""
    with path.open("r+b") as file:
        elf = Elf(file)
        header = list(elf.layout.file_header.unpack(elf.read(0, elf.layout.file_header.size)))
        *_, entry_bytes, section_count, _ = header
        table_bytes = entry_bytes * section_count
        table = elf.read(elf.sections_at, table_bytes)
        is_last = elf.sections_at + table_bytes == elf.size
        seal_at = elf.sections_at if is_last else elf.size + -elf.size % 8
        size = seal_at + _SEAL.size + table_bytes
        header[_SECTIONS_AT_FIELD] = seal_at + _SEAL.size
        file.seek(0)
        file.write(elf.layout.file_header.pack(*header))
        file.seek(seal_at)
        file.write(bytes(_SEAL.size) + table)
        file.flush()
        checksum = _checksum(Elf(file))
        file.seek(seal_at)
        file.write(_SEAL.pack(_MAGIC, size, checksum))


def check_seal(elf: Elf) -> None:
    """Refuse a library that has changed under its seal. One without a seal passes."""
    if elf.sections_at < _SEAL.size:
        return
    magic, size, checksum = _SEAL.unpack(elf.read(elf.sections_at - _SEAL.size, _SEAL.size))
    if magic == _MAGIC and size == elf.size and checksum != _checksum(elf):
        raise invalid(
            "it does not match its checksum, so it is damaged; copy it or compile it again. "
            "If you mean to edit a library, `strip` it first, which drops the checksum"
        )


def check_weights(elf: Elf, description: Description) -> None:
    if description.weights_crc32 is None:
        message = "it is from a release that kept no checksum of the weights; compile it again"
        raise Error(message, ReturnCode.UNSUPPORTED)
    weights, checksum = elf.weights(), 0
    for start in weights[::_BYTES_AT_A_TIME]:
        checksum = zlib.crc32(
            elf.read(start, min(_BYTES_AT_A_TIME, weights.stop - start)), checksum
        )
    if checksum != description.weights_crc32:
        raise invalid(
            "its weights do not match their checksum, so it is damaged; copy it or compile it again"
        )


def _checksum(elf: Elf) -> int:
    (_, front), (back_at, back) = elf.around_weights()
    table_at = elf.sections_at - back_at
    unsealed = back[: max(0, table_at - _SEAL.size)] + back[table_at:]
    return zlib.crc32(unsealed, zlib.crc32(front))
