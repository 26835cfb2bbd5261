"""Lays out a program's weights, in the order in which a run reads them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...runtime.errors import InternalError
from .arena import ALIGNMENT, named_buffers
from .program import Buffer, Step, Storage

_SAMPLED = 4096  # about how many bytes of a weight say which others it may equal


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
    stored: dict[tuple[int, bytes], list[tuple[int, memoryview]]] = defaultdict(list)
    chunks: list[memoryview] = []
    size = 0
    for step in steps:
        for buffer in named_buffers(step):
            if buffer.storage is not storage or buffer in offsets:
                continue
            content = _content(buffer, step)
            # Hashing all of each would take as long as writing the library.
            alike = stored[len(content), content[:: len(content) // _SAMPLED | 1].tobytes()]
            offsets[buffer] = next((at for at, x in alike if np.array_equal(x, content)), size)
            if offsets[buffer] == size:
                alike.append((size, content))
                padding = -len(content) % alignment
                chunks += [content, memoryview(bytes(padding))]
                size += len(content) + padding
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
