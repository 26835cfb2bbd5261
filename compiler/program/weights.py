"""Lays out a program's weights, in the order in which a run reads them."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...runtime.errors import InternalError
from .arena import ALIGNMENT, named_buffers
from .program import Buffer, Step, Storage


@dataclass(frozen=True)
class Weights:
    offsets: dict[Buffer, int]
    chunks: list[memoryview]  # the bytes, padding included
    bytes: int


def lay_out_weights(
    steps: Sequence[Step], storage: Storage = Storage.WEIGHT, alignment: int = ALIGNMENT
) -> Weights:
    """Store each distinct run of bytes once."""
    offsets: dict[Buffer, int] = {}
    by_digest: dict[bytes, int] = {}
    chunks: list[memoryview] = []
    size = 0
    for step in steps:
        for buffer in named_buffers(step):
            if buffer.storage is not storage or buffer in offsets:
                continue
            content = _content(buffer, step)
            digest = hashlib.sha256(content).digest()
            if digest not in by_digest:
                by_digest[digest] = size
                padding = -len(content) % alignment
                chunks += [content, memoryview(bytes(padding))]
                size += len(content) + padding
            offsets[buffer] = by_digest[digest]
    return Weights(offsets, chunks, size)


def _content(buffer: Buffer, step: Step) -> memoryview:
    data = buffer.data
    if data is None or data.dtype.name != buffer.dtype or data.nbytes != buffer.bytes:
        found = "no data" if data is None else f"data of {data.dtype} {list(data.shape)}"
        raise InternalError(
            f"a weight of kernel {step.kernel} is {buffer.dtype} {list(buffer.shape)}, "
            f"but has {found}"
        )
    return np.ascontiguousarray(data, buffer.dtype).reshape(-1).view(np.uint8).data
