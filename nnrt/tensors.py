"""An executor's inputs and outputs: their descriptions, and the caller's memory for results."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..compiler.frontends.nnrt.enums import DataType
from ..runtime.arrays import Array, checked_output
from ..runtime.description import TensorInfo
from ..runtime.errors import Error, ReturnCode


@dataclass(frozen=True)
class TensorDesc:
    """An input or an output. An extent of -1 is dynamic."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def data_type(self) -> DataType:
        return DataType[self.dtype.name.upper()]

    @property
    def element_count(self) -> int:
        if -1 in self.shape:
            message = f'"{self.name}" has shape {list(self.shape)}; only a fixed one has a count'
            raise Error(message, ReturnCode.DYNAMIC_SHAPE)
        return math.prod(self.shape)

    @property
    def byte_size(self) -> int:
        """0 for a dynamic shape, as in NNRt."""
        return 0 if -1 in self.shape else self.element_count * self.dtype.itemsize


def describe(tensor: TensorInfo) -> TensorDesc:
    shape = tuple(-1 if isinstance(extent, str) else extent for extent in tensor.shape)
    return TensorDesc(tensor.name, tensor.dtype, shape)


def checked_buffer(value: Any, tensor: TensorInfo) -> Array:
    """Accept a dense, writable array of an output's dtype, in any shape."""
    return checked_output(value, tensor, getattr(value, "shape", describe(tensor).shape))


def front(buffer: Array, shape: tuple[int, ...], tensor: TensorInfo) -> Array:
    """Return the part of a buffer that a result of this shape goes into."""
    size = math.prod(shape)
    if buffer.size < size:
        raise Error(
            f'the array for output "{tensor.name}" holds {buffer.size} elements, but the result '
            f"has shape {list(shape)}; give one of at least {size}"
        )
    return buffer if buffer.shape == shape else buffer.reshape(-1)[:size].reshape(shape)
