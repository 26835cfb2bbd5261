"""The primitives that go between real numbers and 8 bits."""

from __future__ import annotations

from .....ir.graph import Tensor
from .....ir.operator import number, require_dtype
from ....ops import elementwise as e
from ....ops.arithmetic import affine, clip
from ....ops.reduction import reduce
from ...common.model_files import damaged
from ...common.unsupported import unsupported
from ..model import Operation
from ..registry import chosen, converter
from ..schema import DTYPES

_EMPTY_RANGE = 0.01  # what MindSpore Lite puts in the place of 0


@converter("QuantDTypeCast")
def quant_dtype_cast(x: Tensor, *, dst_t: int, operation: Operation) -> Tensor:
    """Operands are dequantised, and results quantised, for every node alike."""
    dtype = chosen(dst_t, DTYPES, "dst_t")
    is_ready = all(y.quant and y.dtype == dtype for y in operation.outputs)
    if x.dtype != "float32" or not (dtype in ("float16", "float32") or is_ready):
        raise damaged(f"it casts to {dtype}, and its integers have no scale")
    return x


@converter("DynamicQuant")
def dynamic_quant(x: Tensor, *, symmetric: bool, dst_type: int, activation_channel: bool) -> Tensor:
    """Round to 8 bits over the tensor's own range, and give the numbers that those stand for."""
    if activation_channel or DTYPES.get(dst_type) != "int8":
        raise unsupported("it must quantise to int8, with one scale for the whole tensor")
    require_dtype(x, ["float32"])
    axes = tuple(range(x.rank))
    if symmetric:
        high = reduce(e.absolute(x), axes=axes, reducer="max")
        low, steps = e.negative(high), 254
    else:
        high = e.relu(reduce(x, axes=axes, reducer="max"))
        low, steps = reduce(x, axes=axes, reducer="min"), 255
    span = e.subtract(high, low)
    span = e.where(e.less(number(0, x.dtype), span), span, number(_EMPTY_RANGE, x.dtype))
    scale = e.quotient(span, number(steps, x.dtype))
    zero = number(0, x.dtype)
    if not symmetric:
        zero = e.round_to_even(affine(e.quotient(low, scale), -1, -128))
    levels = clip(e.round_to_even(e.add(e.quotient(x, scale), zero)), -128, 127)
    return e.multiply(e.subtract(levels, zero), scale)
