"""Element-wise arithmetic on several inputs."""

from __future__ import annotations

from ....graph import FLOATS, Tensor
from ....ops.arithmetic import affine, power
from ....ops.elementwise import cast
from ..arrays import to_array
from ..enums import Op
from ..operands import Numbers, tensor
from ..parameters import Float
from ..registry import Family, builds


class Arithmetic(Family):
    @builds(Op.POW)
    def pow(
        self, x: Numbers, exponent: Numbers, *, scale: Float = 1.0, shift: Float = 0.0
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
            base, times = cast(base, dtype="float32"), cast(times, dtype="float32")
        return cast(power(affine(base, scale, shift), times), dtype=dtype)
