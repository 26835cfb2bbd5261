"""The stored form of a compilation, which docs/nnrt.md specifies. Users keep these files."""

from __future__ import annotations

import hashlib
import os
import struct
from dataclasses import dataclass
from pathlib import Path

from ..runtime.errors import Error, ReturnCode
from ..toolchain.publishing import publish

FILE_NAME = "model.nnkiln-cache"
MAX_VERSION = 2**32 - 1

_MAGIC = b"NNKCACHE"
_PLAIN_FORMAT = 1
_FORMAT_WITH_DIGEST = 2
# Magic, format, the user's version, device id, bytes of library. A checksum follows.
_HEADER = struct.Struct("<8sIIQQ")
_DIGEST_BYTES = hashlib.sha256().digest_size
_DIGEST_AT = _HEADER.size + _DIGEST_BYTES
_LIBRARY_AT = {_PLAIN_FORMAT: _DIGEST_AT, _FORMAT_WITH_DIGEST: _DIGEST_AT + _DIGEST_BYTES}


@dataclass(frozen=True)
class Entry:
    version: int
    device: int
    library: bytes | memoryview
    digest: bytes = b""  # of the model, if the C API made the cache

    def encode(self) -> bytes:
        format = _FORMAT_WITH_DIGEST if self.digest else _PLAIN_FORMAT
        header = _HEADER.pack(_MAGIC, format, self.version, self.device, len(self.library))
        checksum = _checksum(header + self.digest, self.library)
        return b"".join([header, checksum, self.digest, self.library])


def decode(data: bytes, origin: str) -> Entry:
    if len(data) < _DIGEST_AT or not data.startswith(_MAGIC):
        raise unusable(origin, "it is not an nnkiln compilation cache")
    _, found, version, device, size = _HEADER.unpack_from(data)
    if found not in _LIBRARY_AT:
        raise unusable(origin, f"it has format {found}, but this nnkiln reads formats 1 and 2")
    digest, library = data[_DIGEST_AT : _LIBRARY_AT[found]], memoryview(data)[_LIBRARY_AT[found] :]
    if len(library) != size:
        raise unusable(origin, f"its library is {len(library)} bytes, but should be {size}")
    if data[_HEADER.size : _DIGEST_AT] != _checksum(data[: _HEADER.size] + digest, library):
        raise unusable(origin, "its checksum is wrong")
    return Entry(version, device, library, digest)


def unusable(origin: str, reason: str) -> Error:
    message = f"cannot use {origin}: {reason}; build it again from the model"
    return Error(message, ReturnCode.INVALID_FILE)


def file_in(directory: str | os.PathLike[str]) -> Path:
    if not isinstance(directory, str | os.PathLike):
        raise Error(f"cache_dir is {directory!r}; it must be a path")
    # Not `Path.is_dir`, which takes "" for the working directory.
    if not (os.path.isdir(directory) and os.access(directory, os.X_OK)):  # noqa: PTH112
        message = f"cache_dir is {os.fspath(directory)!r}; it must be a directory that exists"
        raise Error(f"{message} and can be entered", ReturnCode.INVALID_PATH)
    return Path(directory, FILE_NAME)


def read(file: Path) -> Entry | None:
    """Return None if there is no such file."""
    try:
        return decode(file.read_bytes(), str(file))
    except FileNotFoundError:
        return None
    except OSError as error:
        raise unusable(str(file), str(error.strerror)) from None


def write(file: Path, entry: Entry) -> None:
    """Readers see the whole of the old file or the whole of the new one, even after a crash."""
    try:
        publish({file: entry.encode()}, durably=True)
    except OSError as error:
        message = f"cannot write {file}: {error.strerror}; give a cache_dir that can be written"
        raise Error(message, ReturnCode.SAVE_CACHE_EXCEPTION) from None


def _checksum(header: bytes, library: bytes | memoryview) -> bytes:
    digest = hashlib.sha256(header)
    digest.update(library)
    return digest.digest()
