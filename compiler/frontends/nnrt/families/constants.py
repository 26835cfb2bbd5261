"""Tensors that are made from a shape or from parameters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

import numpy as np

from .....ir.graph import Tensor
from .....ir.operator import number
from .....runtime.errors import Error
from ....ops.arithmetic import affine
from ....ops.elementwise import cast
from ....ops.movement import arange, broadcast_to
from ....ops.requirements import as_scalar, non_negative
from ..arrays import cast_number, dtype_name
from ..enums import DataType, Op
from ..operands import AnyData, ConstIndices, extents, tensor
from ..parameters import Condition, Int, Parameter, between
from ..quantization import kept, stored
from ..registry import Family, builds

_NOT_ZERO = Condition("positive or negative", bool)


class Constants(Family):
    @builds(Op.FILL, quantized=kept)
    def fill(self, value: AnyData, shape: ConstIndices) -> Tensor:
        """Return a tensor of `shape` that holds the one element of `value` throughout."""
        wanted = non_negative(extents(shape, "shape"), "input shape")
        return broadcast_to(as_scalar(tensor(value), "input value"), shape=wanted)

    @builds(Op.CONSTANT_OF_SHAPE, quantized=stored)
    def constant_of_shape(
        self,
        shape: ConstIndices,
        *,
        data_type: Annotated[int, Parameter("int64", between(1, int(max(DataType))))],
        value: Annotated[Sequence[float], Parameter("float32", shape=(1,))],
    ) -> Tensor:
        """Return a tensor of `shape` that holds `value[0]`, cast to the `DataType` `data_type`."""
        dtype = dtype_name(data_type)
        element = number(cast_number(value[0], dtype, "parameter value"), dtype)
        return broadcast_to(element, shape=non_negative(extents(shape, "shape"), "input shape"))

    @builds(Op.RANGE, quantized=stored)
    def range(
        self,
        x: AnyData,
        *,
        start: Int = 0,
        limit: Int = 0,
        delta: Annotated[int, Parameter("int64", _NOT_ZERO)] = 1,
    ) -> Tensor:
        """Return `arange(start, limit, delta)` as int32. It must not be empty. `x` is not read."""
        values, limits = range(start, limit, delta), np.iinfo("int32")
        found = f"start, limit and delta are {start}, {limit} and {delta}"
        if not values:
            raise Error(f"{found}; they must give at least one element")
        if not all(limits.min <= end <= limits.max for end in (values[0], values[-1])):
            raise Error(f"{found}; int32 must hold every element")
        return cast(affine(arange(length=len(values)), delta, start), dtype="int32")
