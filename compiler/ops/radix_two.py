"""A Fourier transform whose length is known only in the run, in float64."""

from __future__ import annotations

import math
from typing import TypeAlias

from tvm import tirx

from ...ir import scalar
from ...ir.graph import Tensor
from ...ir.operator import Kind, operator
from ...ir.te import Scalar, int64, to_tir
from .procedures import Array, Procedure, procedure

_Complex: TypeAlias = tuple[Scalar, Scalar]


@operator(Kind.OPAQUE)
def fourier_of_any_length(x: Tensor, *, sign: int) -> Tensor:
    """From `[rows, n, 1 or 2]` to `[rows, n, 2]`.

    A power of two is transformed as it is, and any other by Bluestein's convolution with a chirp.
    """
    rows, length, parts = x.shape

    def row(p: Procedure, task: Scalar, x: Array, y: Array) -> None:
        n, zero, size = to_tir(length), scalar.constant(0, "float64"), p.variable(1)
        with p.repeat_while(
            scalar.logical_and(
                scalar.logical_not(scalar.equal(size.value, n)), size.value < 2 * n - 1
            )
        ):
            size.set(2 * size.value)
        m, is_plain = size.value, scalar.equal(size.value, n)
        sides = p.array("float64", [2, 2, 4 * length])
        roots, chirp, kernel = (p.array("float64", [2, k * length]) for k in (2, 1, 4))
        with p.loop(m // 2, independent=True) as i:
            _put(roots, (), i, _root(i, m, sign))
        with p.loop(length, independent=True) as i:
            _put(
                chirp, (), i, _root(scalar.select(is_plain, int64(0), i * i % (2 * n)), 2 * n, sign)
            )
        side = p.variable(0)
        held = (side.value,)
        # The three transforms are of the chirp, of the signal, and of their product, conjugated.
        with p.loop(3) as stage, p.when(scalar.logical_or(scalar.equal(stage, 1), m > n)):
            with p.when(stage < 2), p.loop(m, independent=True) as i:
                _put(sides, held, i, (zero, zero))
            with p.when(stage < 1), p.loop(length) as i:
                for place in i, scalar.select(i > 0, m - i, i):
                    _put(sides, held, place, _conjugate(_get(chirp, (), i)))
            with p.when(scalar.equal(stage, 1)), p.loop(length) as i:
                real, last = (scalar.cast(x[task, i, part], "float64") for part in (0, parts - 1))
                _put(
                    sides, held, i, _times((real, zero if parts == 1 else last), _get(chirp, (), i))
                )
            with p.when(stage > 1), p.loop(m) as i:
                product = _times(_get(sides, held, i), _get(kernel, (), i))
                _put(sides, held, i, _conjugate((p.let(product[0]), p.let(product[1]))))
            _stockham(p, sides, side, roots, m)
            with p.when(stage < 1), p.loop(m, independent=True) as i:
                _put(kernel, (), i, _get(sides, held, i))
        with p.loop(length) as i:
            sums = _get(sides, held, i)
            convolved = _times(_conjugate(sums), _get(chirp, (), i))
            for part in range(2):
                scaled = scalar.divide(convolved[part], scalar.cast(m, "float64"))
                y[task, i, part] = scalar.cast(scalar.select(is_plain, sums[part], scaled), y.dtype)

    return procedure([x], [Tensor(x.dtype, (rows, length, 2))], rows, row)[0]


def _stockham(p: Procedure, sides: Array, side: Array, roots: Array, size: Scalar) -> None:
    """Transform one of two buffers by way of the other, and say in `side` which has the result."""
    stride, half = p.variable(1), p.let(size // 2)
    with p.repeat_while(stride.value < size):
        source, target, low = p.let(side.value), p.let(1 - side.value), p.let(stride.value - 1)
        with p.loop(half) as i:
            start = p.let(tirx.BitwiseAnd(i, tirx.BitwiseNot(low)))
            a, b = ([p.let(x) for x in _get(sides, (source,), j)] for j in (i, i + half))
            _put(sides, (target,), i + start, (scalar.add(a[0], b[0]), scalar.add(a[1], b[1])))
            difference = scalar.subtract(a[0], b[0]), scalar.subtract(a[1], b[1])
            turned = _times(difference, _get(roots, (), start))
            _put(sides, (target,), i + start + stride.value, turned)
        side.set(target)
        stride.set(2 * stride.value)


def _root(power: Scalar, order: Scalar, sign: int) -> _Complex:
    turns = scalar.divide(scalar.cast(power, "float64"), scalar.cast(order, "float64"))
    angle = scalar.multiply(turns, sign * math.tau)
    return scalar.function("cos", angle), scalar.function("sin", angle)


def _get(array: Array, outer: tuple[Scalar, ...], i: Scalar) -> _Complex:
    return array[(*outer, 0, i)], array[(*outer, 1, i)]


def _put(array: Array, outer: tuple[Scalar, ...], i: Scalar, value: _Complex) -> None:
    array[(*outer, 0, i)], array[(*outer, 1, i)] = value


def _conjugate(x: _Complex) -> _Complex:
    return x[0], scalar.negative(x[1])


def _times(x: _Complex, y: _Complex) -> _Complex:
    (a, b), (c, d) = x, y
    real = scalar.subtract(scalar.multiply(a, c), scalar.multiply(b, d))
    return real, scalar.add(scalar.multiply(a, d), scalar.multiply(b, c))
