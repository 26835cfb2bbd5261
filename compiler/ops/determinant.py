"""The determinants of square matrices."""

from __future__ import annotations

from ...ir import scalar
from ...ir.checks import require_equal
from ...ir.graph import FLOATS, Tensor
from ...ir.operator import Kind, operator, require_dtype
from ...ir.symbolic import product
from ...ir.te import Scalar, to_tir
from .movement import unravel
from .procedures import Array, Procedure, procedure
from .requirements import require_rank


@operator(Kind.OPAQUE)
def determinant(x: Tensor) -> Tensor:
    """By elimination with the largest pivot of each column, in float64."""
    require_dtype(x, FLOATS)
    require_rank(x, 2)
    *batch, rows, columns = x.shape
    n = require_equal(rows, columns, "the matrices are ", rows, " by ", columns, ", not square")

    def eliminate(p: Procedure, task: Scalar, x: Array, y: Array) -> None:
        at, a = unravel(task, batch), p.array("float64", [n, n])
        with p.loop(n) as i, p.loop(n, independent=True) as j:
            a[i, j] = scalar.cast(x[(*at, i, j)], "float64")
        total = p.variable(scalar.constant(1, "float64"))
        with p.loop(n) as k:
            best, after = p.variable(k), to_tir(n - 1) - k
            with p.loop(after) as i:
                size, other = (scalar.function("fabs", a[r, k]) for r in (best.value, k + 1 + i))
                with p.when(scalar.logical_or(scalar.less(size, other), scalar.is_nan(other))):
                    best.set(k + 1 + i)
            with p.when(scalar.less(k, best.value)):
                total.set(scalar.negative(total.value))
                with p.loop(n) as j:
                    held = p.let(a[k, j])
                    a[k, j] = a[best.value, j]
                    a[best.value, j] = held
            pivot = p.let(a[k, k])
            total.set(scalar.multiply(total.value, pivot))
            with p.when(scalar.logical_not(scalar.equal(pivot, 0))), p.loop(after) as i:
                factor = p.let(scalar.divide(a[k + 1 + i, k], pivot))
                with p.loop(after, independent=True) as j:
                    own = k + 1 + i, k + 1 + j
                    a[own] = scalar.subtract(a[own], scalar.multiply(factor, a[k, k + 1 + j]))
        y[at] = scalar.cast(total.value, x.dtype)

    return procedure([x], [Tensor(x.dtype, tuple(batch))], product(batch), eliminate)[0]
