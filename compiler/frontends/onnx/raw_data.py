"""Parts a model file's weights from the rest, so that they are read once, straight into arrays.

Protobuf would copy them three times, which for a large model is most of the time to import it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import BinaryIO

from onnx import GraphProto, ModelProto, TensorProto

_VARINT, _DELIMITED = 0, 2  # protobuf's wire types
_FIXED_BYTES = {1: 8, 5: 4}
_GRAPH, _INITIALIZER, _RAW_DATA = (
    number << 3 | _DELIMITED
    for number in (
        ModelProto.GRAPH_FIELD_NUMBER,
        GraphProto.INITIALIZER_FIELD_NUMBER,
        TensorProto.RAW_DATA_FIELD_NUMBER,
    )
)
# A field takes as long here as protobuf does over a kilobyte. Any file may have this many more.
_BYTES_PER_FIELD = _SPARE_FIELDS = 1024


class LeftToProtobufError(Exception):
    """The file is malformed, or its fields are too small for this to pay."""


@dataclass(frozen=True)
class _Field:
    tag: int
    start: int
    content: range  # of the file's bytes


def without_raw_data(file: BinaryIO, size: int) -> tuple[bytes, list[range | None]]:
    """Return the model less its initializers' `raw_data`, and where each has that in the file."""
    places: list[range | None] = []
    counter = count()

    def copied(message: range, wanted: int, *inner: int) -> bytes:
        parts = []
        for field in _fields(file, message):
            if next(counter) > size // _BYTES_PER_FIELD + _SPARE_FIELDS:
                raise LeftToProtobufError
            if field.tag != wanted:
                file.seek(field.start)
                parts.append(file.read(field.content.stop - field.start))
            elif wanted == _RAW_DATA:
                places[-1] = field.content
            else:
                places.extend([None] if wanted == _INITIALIZER else [])
                content = copied(field.content, *inner)
                parts += [bytes([wanted]), _five_byte_varint(len(content)), content]
        return b"".join(parts)

    return copied(range(size), _GRAPH, _INITIALIZER, _RAW_DATA), places


def _fields(file: BinaryIO, message: range) -> Iterator[_Field]:
    start = message.start
    while start < message.stop:
        file.seek(start)
        tag = _varint(file)
        if tag & 7 in (_VARINT, _DELIMITED):
            length = _varint(file) * (tag & 7 == _DELIMITED)
        elif (length := _FIXED_BYTES.get(tag & 7, 0)) == 0:
            raise LeftToProtobufError
        content = range(first := file.tell(), first + length)
        if content.stop > message.stop:
            raise LeftToProtobufError
        yield _Field(tag, start, content)
        start = content.stop


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 64, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return value
    raise LeftToProtobufError


def _five_byte_varint(value: int) -> bytes:
    return bytes([*(value >> shift & 127 | 128 for shift in range(0, 28, 7)), value >> 28])
