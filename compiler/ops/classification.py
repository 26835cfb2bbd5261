"""Loops that classical models need: looking up keys, and probabilities from pairs of classes."""

from __future__ import annotations

from ...ir import scalar
from ...ir.graph import Tensor
from ...ir.operator import Kind, operator
from ...ir.te import Scalar, int64, to_tir
from .procedures import Array, Procedure, procedure

# LIBSVM's, which decide the digits of its answer. The tolerance is shared among the classes.
_MAX_SWEEPS = 100
_TOLERANCE = 0.005


@operator(Kind.OPAQUE)
def find_sorted(x: Tensor, keys: Tensor) -> Tensor:
    """Return where each element of a vector is among rising keys, or else their count."""
    count = to_tir(keys.shape[0])

    def search(p: Procedure, task: Scalar, x: Array, keys: Array, y: Array) -> None:
        first, length = p.variable(0), p.variable(count)
        with p.repeat_while(length.value > 1):
            half = p.let(length.value >> int64(1))
            is_later = scalar.less_equal(keys[first.value + half], x[task])
            first.set(scalar.select(is_later, first.value + half, first.value))
            length.set(length.value - half)
        y[task] = scalar.select(scalar.equal(keys[first.value], x[task]), first.value, count)

    return procedure([x, keys], [Tensor("int64", x.shape)], x.shape[0], search)[0]


@operator(Kind.OPAQUE)
def couple_pairs(q: Tensor) -> Tensor:
    """Return, for each matrix of `q [N, K, K]`, the probabilities `p` that minimise `p Q p`.

    This is the iteration of Wu, Lin and Weng (2004), for their second method of pairwise coupling.
    """
    rows, classes, _ = q.shape
    assert isinstance(classes, int)
    add, subtract, multiply, divide = scalar.add, scalar.subtract, scalar.multiply, scalar.divide
    zero = scalar.constant(0, q.dtype)

    def solve(p: Procedure, row: Scalar, q: Array, y: Array) -> None:
        gradient, objective = p.array(q.dtype, [classes]), p.variable(zero)
        with p.loop(classes) as i:
            y[row, i] = scalar.constant(1 / classes, q.dtype)
        sweeps = p.variable(_MAX_SWEEPS)
        with p.repeat_while(sweeps.value > 0):
            objective.set(zero)
            with p.loop(classes) as i:
                gradient[i] = zero
                with p.loop(classes) as j:
                    gradient[i] = add(gradient[i], multiply(q[row, i, j], y[row, j]))
                objective.set(add(objective.value, multiply(y[row, i], gradient[i])))
            error = p.variable(zero)
            with p.loop(classes) as i:
                gap = scalar.function("fabs", subtract(gradient[i], objective.value))
                error.set(scalar.maximum(error.value, gap))
            is_close = scalar.less(error.value, _TOLERANCE / classes)
            sweeps.set(scalar.select(is_close, 0, sweeps.value - 1))
            with p.when(scalar.logical_not(is_close)), p.loop(classes) as i:
                step = p.let(divide(subtract(objective.value, gradient[i]), q[row, i, i]))
                total = p.let(add(step, 1))
                y[row, i] = add(y[row, i], step)
                slope = add(multiply(step, q[row, i, i]), multiply(gradient[i], 2))
                moved = add(objective.value, multiply(step, slope))
                objective.set(divide(divide(moved, total), total))
                with p.loop(classes) as j:
                    gradient[j] = divide(add(gradient[j], multiply(step, q[row, i, j])), total)
                    y[row, j] = divide(y[row, j], total)

    return procedure([q], [Tensor(q.dtype, (rows, classes))], rows, solve)[0]
