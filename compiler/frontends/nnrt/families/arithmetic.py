"""Element-wise arithmetic on several inputs."""

from __future__ import annotations

from typing import Annotated

from .....ir.graph import FLOATS, Tensor
from .....ir.operator import normalize_axis
from ....ops import arithmetic
from ....ops import elementwise as e
from ....ops.arithmetic import affine, power
from ....ops.movement import expand_dims
from ....ops.reduction import widened
from ....ops.requirements import require_broadcasts, require_shape
from ..arrays import to_array
from ..enums import EltwiseMode, Op
from ..operands import AnyData, Numbers, tensor
from ..parameters import Activation, Float, Int, OutputQuant, Parameter, one_of
from ..products import activate
from ..quantization import requantized, requantized_in_float64
from ..registry import Family, builds

_ELTWISE = {EltwiseMode.PROD: e.multiply, EltwiseMode.SUM: e.add, EltwiseMode.MAX: e.maximum}


class Arithmetic(Family):
    @builds(Op.ADD, quantized=requantized)
    def add(
        self, a: Numbers, b: Numbers, *, activation_type: Activation = 0, quant: OutputQuant = None
    ) -> Tensor:
        """Return `act(a + b)`, with broadcasting. Integers wrap."""
        return activate(e.add(tensor(a), tensor(b)), activation_type)

    @builds(Op.SUB, quantized=requantized)
    def sub(
        self, a: Numbers, b: Numbers, *, activation_type: Activation = 0, quant: OutputQuant = None
    ) -> Tensor:
        """Return `act(a - b)`, with broadcasting. Integers wrap."""
        return activate(e.subtract(tensor(a), tensor(b)), activation_type)

    @builds(Op.MUL, quantized=requantized)
    def mul(
        self, a: Numbers, b: Numbers, *, activation_type: Activation = 0, quant: OutputQuant = None
    ) -> Tensor:
        """Return `act(a * b)`, with broadcasting. Integers wrap."""
        return activate(e.multiply(tensor(a), tensor(b)), activation_type)

    @builds(Op.DIV, quantized=requantized)
    def div(
        self, a: Numbers, b: Numbers, *, activation_type: Activation = 0, quant: OutputQuant = None
    ) -> Tensor:
        """Return `act(a / b)`, with broadcasting.

        Integers round toward zero, and an integer divisor of 0 fails the run.
        """
        return activate(arithmetic.divide(tensor(a), tensor(b)), activation_type)

    @builds(Op.MOD, quantized=requantized_in_float64)
    def mod(self, a: Numbers, b: Numbers, *, quant: OutputQuant = None) -> Tensor:
        """Return the remainder of `a / b`, which has the sign of `a`, with broadcasting.

        An integer divisor of 0 fails the run.
        """
        return arithmetic.remainder(tensor(a), tensor(b))

    @builds(Op.POW, quantized=requantized_in_float64)
    def pow(
        self,
        x: Numbers,
        exponent: Numbers,
        *,
        scale: Float = 1.0,
        shift: Float = 0.0,
        quant: OutputQuant = None,
    ) -> Tensor:
        """Return `(scale * x + shift) ** exponent`, with broadcasting.

        A negative base works with whole exponents. For integers, `scale` and `shift` must be
        values of their dtype, overflow wraps, and a negative power rounds toward zero.
        """
        base, times = tensor(x), tensor(exponent)
        dtype = base.dtype
        if dtype not in FLOATS:
            scale = to_array(scale, dtype, "parameter scale").item()
            shift = to_array(shift, dtype, "parameter shift").item()
        elif dtype == "float16" and (scale, shift) != (1, 0):
            # The power would magnify the rounding of a float16 base.
            base, times = e.cast(base, dtype="float32"), e.cast(times, dtype="float32")
        return e.cast(power(affine(base, scale, shift), times), dtype=dtype)

    @builds(Op.MAXIMUM, quantized=requantized)
    def maximum(self, a: AnyData, b: AnyData, *, quant: OutputQuant = None) -> Tensor:
        """Return the greater of `a` and `b`, with broadcasting. NaN wins."""
        greater = e.logical_or if tensor(a).dtype == "bool" else e.maximum
        return greater(tensor(a), tensor(b))

    @builds(Op.MINIMUM, quantized=requantized)
    def minimum(self, a: AnyData, b: AnyData, *, quant: OutputQuant = None) -> Tensor:
        """Return the lesser of `a` and `b`, with broadcasting. NaN wins."""
        lesser = e.logical_and if tensor(a).dtype == "bool" else e.minimum
        return lesser(tensor(a), tensor(b))

    @builds(Op.SQUARED_DIFFERENCE, quantized=requantized)
    def squared_difference(self, a: Numbers, b: Numbers, *, quant: OutputQuant = None) -> Tensor:
        """Return `(a - b) ** 2`, with broadcasting. Integers wrap."""
        return arithmetic.squared_difference(tensor(a), tensor(b))

    @builds(Op.ELTWISE, quantized=requantized)
    def eltwise(
        self,
        a: Numbers,
        b: Numbers,
        *,
        mode: Annotated[int, Parameter("int8", one_of(*EltwiseMode))] = 0,
        quant: OutputQuant = None,
    ) -> Tensor:
        """Return `a * b`, `a + b` or `maximum(a, b)`, by `mode`. Only `b` may broadcast."""
        require_broadcasts(tensor(b), tensor(a).shape, "input b")
        return _ELTWISE[EltwiseMode(mode)](tensor(a), tensor(b))

    @builds(Op.BIAS_ADD, quantized=requantized)
    def bias_add(self, x: Numbers, bias: Numbers, *, quant: OutputQuant = None) -> Tensor:
        """Return `x + bias`, where `bias` has the shape of the last axes of `x`."""
        data, term = tensor(x), tensor(bias)
        require_shape(term, data.shape[max(data.rank - term.rank, 0) :], "input bias")
        return e.add(data, term)

    @builds(Op.SCALE, quantized=requantized)
    def scale(
        self,
        x: Numbers,
        scale: Numbers,
        bias: Numbers,
        *,
        activation_type: Activation = 0,
        axis: Int,
        quant: OutputQuant = None,
    ) -> Tensor:
        """Return `act(x * scale + bias)`.

        `scale` and `bias` have one shape, which is that of some axes of `x` from `axis` on.
        """
        data, factor, term = tensor(x), tensor(scale), tensor(bias)
        first = normalize_axis(axis, data.rank)
        shape = data.shape[first : first + factor.rank]
        require_shape(factor, shape, "input scale")
        require_shape(term, shape, "input bias")
        later = range(factor.rank, data.rank - first)
        factor, term = (widened(expand_dims(values, later)) for values in (factor, term))
        y = e.add(e.multiply(widened(data), factor), term)
        return e.cast(activate(y, activation_type), dtype=data.dtype)
