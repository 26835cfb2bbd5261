"""Reads a model that the C API recorded, by making the same calls of `Model`.

Numbers are little-endian uint32s, and an array is its count followed by its elements:

    the format, 1
    a count of tensors, each: dtype, kind, name (bytes), shape (int32), data (bytes),
        scales (float64), zero points (int32)
    a count of operations, each: operator, parameters, inputs, outputs
    the model's inputs, and its outputs
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...compiler.frontends.nnrt.enums import Op, TensorType
from ...compiler.frontends.nnrt.model import Model
from ...compiler.frontends.nnrt.values import QuantParam
from ...runtime.errors import Error, ReturnCode

_FORMAT = 1


class _Reader:
    def __init__(self, record: bytes) -> None:
        self._record, self._position = record, 0

    def number(self) -> int:
        return int(self._take("<u4", 1)[0])

    def array(self, dtype: str) -> NDArray[Any]:
        return self._take(dtype, self.number())

    def indices(self) -> list[int]:
        return list(map(int, self.array("<u4")))

    def _take(self, dtype: str, count: int) -> NDArray[Any]:
        items = np.frombuffer(self._record, dtype, count, self._position)
        self._position += items.nbytes
        return items


def read_model(record: bytes) -> Model:
    """Return the finished model. Finishing it checks the dtypes and shapes, which C has not."""
    reader, model = _Reader(record), Model()
    try:
        if (found := reader.number()) != _FORMAT:
            raise ValueError(f"it has format {found}, not {_FORMAT}")
        for _ in range(reader.number()):
            _add_tensor(reader, model)
        for _ in range(reader.number()):
            op = Op(reader.number())
            model.add_operation(op, reader.indices(), reader.indices(), reader.indices())
        model.specify_inputs_and_outputs(reader.indices(), reader.indices())
    except ValueError as error:
        raise Error(
            f"this nnkiln cannot read the program's model: {error}; "
            "build the program's libraries again with `nnkiln ndk`",
            ReturnCode.UNSUPPORTED,
        ) from None
    model.finish()
    return model


def _add_tensor(reader: _Reader, model: Model) -> None:
    dtype, kind = reader.number(), TensorType(reader.number())
    name = reader.array("u1").tobytes().decode(errors="replace")
    shape = reader.array("<i4").tolist()
    data = reader.array("u1").tobytes() or None
    scales, zero_points = reader.array("<f8"), reader.array("<i4")
    quant = QuantParam(scales, zero_points) if scales.size else None
    model.add_tensor(dtype, shape, name=name, data=data, kind=kind, quant=quant)
