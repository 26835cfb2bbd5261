"""Mathematical functions of one input, and casts."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Annotated, TypeAlias

from .....ir.graph import FLOATS, Tensor
from .....ir.operator import number
from .....runtime.errors import Error
from ....ops import elementwise as e
from ....ops.arithmetic import affine
from ....ops.normalization import rsqrt
from ....ops.reduction import widened
from ..arrays import dtype_name
from ..enums import Op
from ..operands import (
    PLAIN_WHOLE,
    AnyData,
    ConstIndices,
    Floats,
    Input,
    Numbers,
    Operand,
    integer,
    tensor,
)
from ..parameters import Condition, Float, OutputQuant, Parameter
from ..quantization import requantized, requantized_in_float64, stored
from ..registry import Family, builds

_BASE = Condition("positive, or -1 for e", lambda base: base > 0 or base == -1)

Reals: TypeAlias = Annotated[Operand, Input((*FLOATS, *PLAIN_WHOLE))]


class Functions(Family):
    @builds(Op.ABS, quantized=requantized)
    def abs(self, x: Numbers, *, quant: OutputQuant = None) -> Tensor:
        """Return `abs(x)`. A signed dtype's lowest integer stays as it is."""
        return e.absolute(tensor(x))

    @builds(Op.NEG, quantized=requantized)
    def neg(self, x: Numbers, *, quant: OutputQuant = None) -> Tensor:
        """Return `-x`. Integers wrap."""
        return e.negative(tensor(x))

    @builds(Op.SQUARE, quantized=requantized)
    def square(self, x: Numbers, *, quant: OutputQuant = None) -> Tensor:
        """Return `x * x`. Integers wrap."""
        return e.multiply(tensor(x), tensor(x))

    @builds(Op.SQRT, quantized=requantized)
    def sqrt(self, x: Floats, *, quant: OutputQuant = None) -> Tensor:
        """Return the square root, which is NaN below 0."""
        return e.sqrt(tensor(x))

    @builds(Op.RSQRT, quantized=requantized)
    def rsqrt(self, x: Floats, *, quant: OutputQuant = None) -> Tensor:
        """Return `1 / sqrt(x)`, which is infinite at 0 and NaN below it."""
        return rsqrt(tensor(x))

    @builds(Op.RECIPROCAL, quantized=requantized)
    def reciprocal(self, x: Reals, *, quant: OutputQuant = None) -> Tensor:
        """Return `1 / x`, which is infinite at 0. Bools and integers give float32."""
        return _of_real(lambda real: e.quotient(number(1, real.dtype), real), tensor(x))

    @builds(Op.LOG, quantized=requantized)
    def log(self, x: Floats, *, quant: OutputQuant = None) -> Tensor:
        """Return the natural logarithm, which is `-inf` at 0 and NaN below it."""
        return e.log(tensor(x))

    @builds(Op.EXP, quantized=requantized)
    def exp(
        self,
        x: Floats,
        *,
        base: Annotated[float, Parameter("float32", _BASE)] = -1.0,
        scale: Float = 1.0,
        shift: Float = 0.0,
        quant: OutputQuant = None,
    ) -> Tensor:
        """Return `base ** (scale * x + shift)`. A `base` of -1 stands for e."""
        exponent = affine(widened(tensor(x)), scale, shift)
        if base in (1, math.inf):
            # Their logarithms would make NaN of `1 ** inf` and of `inf ** 0`.
            y = e.float_power(number(base, exponent.dtype), exponent)
        else:
            y = e.exp(affine(exponent, 1 if base == -1 else math.log(base), 0))
        return e.cast(y, dtype=tensor(x).dtype)

    @builds(Op.SIN, quantized=requantized)
    def sin(self, x: Reals, *, quant: OutputQuant = None) -> Tensor:
        """Return the sine of `x`, which is in radians. Bools and integers give float32."""
        return _of_real(e.sin, tensor(x))

    @builds(Op.COS, quantized=requantized)
    def cos(self, x: Reals, *, quant: OutputQuant = None) -> Tensor:
        """Return the cosine of `x`, which is in radians. Bools and integers give float32."""
        return _of_real(e.cos, tensor(x))

    @builds(Op.ERF, quantized=requantized)
    def erf(self, x: Floats, *, quant: OutputQuant = None) -> Tensor:
        """Return the error function of `x`."""
        return e.erf(tensor(x))

    @builds(Op.CEIL, quantized=requantized_in_float64)
    def ceil(self, x: Floats, *, quant: OutputQuant = None) -> Tensor:
        """Round up to a whole number."""
        return e.ceil(tensor(x))

    @builds(Op.FLOOR, quantized=requantized_in_float64)
    def floor(self, x: Floats, *, quant: OutputQuant = None) -> Tensor:
        """Round down to a whole number."""
        return e.floor(tensor(x))

    @builds(Op.ROUND, quantized=requantized_in_float64)
    def round(self, x: Floats, *, quant: OutputQuant = None) -> Tensor:
        """Round to the nearest whole number. Ties go to the even one."""
        return e.round_to_even(tensor(x))

    @builds(Op.CAST, quantized=stored)
    def cast(self, x: AnyData, type: ConstIndices) -> Tensor:
        """Convert to the dtype whose `DataType` number is `type`.

        A float becomes an integer by rounding toward zero, by way of int32, or int64 if the dtype
        needs it. NaN and what does not fit there become its lowest value. Integers wrap. To bool
        is `x != 0`. Of a quantised tensor, the stored integers are converted.
        """
        code = integer(type, "type")
        try:
            dtype = dtype_name(code)
        except Error:
            raise Error(f"input type is {code}; it must be an nnrt.DataType, 1 to 12") from None
        return e.cast(tensor(x), dtype=dtype)


def _of_real(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    if x.dtype in FLOATS:
        return function(x)
    # Float32 would round an integer above 2**24 by whole radians.
    return e.cast(function(e.cast(x, dtype="float64")), dtype="float32")
