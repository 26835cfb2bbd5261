"""Running totals along an axis."""

from __future__ import annotations

import math
from collections.abc import Callable

from tvm import tirx

from ...ir import scalar
from ...ir.graph import FLOATS, NUMBERS, Tensor
from ...ir.operator import Kind, operator, require_dtype
from ...ir.symbolic import at_most, ceil_div, minimum, product
from ...ir.te import Scalar, to_tir
from .movement import unravel
from .procedures import Array, Procedure, procedure

# A longer sum would drift, and is kept in float64.
_SHORT_SUM = 256
# Of columns in a task. Their totals and two rows stay in L1; narrower strips are slow to stream.
_STRIP = 1024


def _log_add_exp(a: Scalar, b: Scalar) -> Scalar:
    # Equal infinities would have a difference of NaN.
    gap = scalar.select(scalar.equal(a, b), 0, scalar.function("fabs", scalar.subtract(a, b)))
    rest = scalar.function("log1p", scalar.function("exp", scalar.negative(gap)))
    return scalar.add(scalar.maximum(a, b), rest)


# How each takes in an element, and what it starts from.
_TOTALS: dict[str, tuple[Callable[[Scalar, Scalar], Scalar], float]] = {
    "sum": (scalar.add, 0),
    "product": (scalar.multiply, 1),
    "log_sum_exp": (_log_add_exp, -math.inf),
}


@operator(Kind.OPAQUE)
def running_total(
    x: Tensor, *, axis: int, combine: str, exclusive: bool = False, reverse: bool = False
) -> Tensor:
    """Combine the elements up to each position, or with `reverse` from it."""
    require_dtype(x, NUMBERS)
    take_in, start = _TOTALS[combine]
    outer, length, inner = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    is_long_sum = combine != "product" and x.dtype in FLOATS and not at_most(length, _SHORT_SUM)
    dtype = "float64" if is_long_sum else x.dtype

    columns = product(inner)
    strips = ceil_div(columns, _STRIP)

    def scan(p: Procedure, task: Scalar, x: Array, y: Array) -> None:
        is_wide, (*row, strip) = columns != 1, unravel(task, (*outer, strips))
        first = strip * _STRIP
        count = columns if strips == 1 else tirx.min(to_tir(columns) - first, _STRIP)
        totals = p.array(dtype, [minimum(columns, _STRIP)] if is_wide else [])
        with p.loop(count, independent=True) as j:
            totals[(j,) if is_wide else ()] = scalar.constant(start, dtype)
        with p.loop(length) as i, p.loop(count, independent=True) as j:
            step = to_tir(length - 1) - i if reverse else i
            own = (j,) if is_wide else ()
            at = (*row, step, *unravel(first + j, inner))
            if exclusive:
                y[at] = scalar.cast(totals[own], x.dtype)
            totals[own] = take_in(totals[own], scalar.cast(x[at], dtype))
            if not exclusive:
                y[at] = scalar.cast(totals[own], x.dtype)

    return procedure([x], [Tensor(x.dtype, x.shape)], product(outer) * strips, scan)[0]
