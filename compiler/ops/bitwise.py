"""Element-wise operators on the bits of numbers."""

from __future__ import annotations

import numpy as np
from tvm import ir, tirx

from ...ir import scalar
from ...ir.graph import INTEGERS, SIGNED, Tensor
from ...ir.operator import Kind, number, operator
from ...runtime.errors import Error
from . import elementwise as e

bitwise_and = e.elementwise("bitwise_and", tirx.BitwiseAnd, INTEGERS)
bitwise_or = e.elementwise("bitwise_or", tirx.BitwiseOr, INTEGERS)
bitwise_xor = e.elementwise("bitwise_xor", tirx.BitwiseXor, INTEGERS)


def bitwise_not(x: Tensor) -> Tensor:
    return bitwise_xor(x, number(-1 if x.dtype in SIGNED else np.iinfo(x.dtype).max, x.dtype))


shift = e.elementwise("shift", scalar.shift, INTEGERS)


@operator(Kind.ELEMENTWISE)
def reinterpret(x: Tensor, *, dtype: str) -> Tensor:
    """The same bits as another dtype. A bool is only ever 0 or 1, so other bytes become 1."""
    if np.dtype(dtype).itemsize != np.dtype(x.dtype).itemsize:
        raise Error(f"cannot read {x.dtype} as {dtype}; the two must have the same width")
    if dtype == x.dtype or {dtype, x.dtype} <= {"bool", *INTEGERS}:
        return e.cast(x, dtype=dtype)
    return e.pointwise(lambda v: ir.Call("tirx.reinterpret", [v], ret_ty=dtype), [x], dtype)
