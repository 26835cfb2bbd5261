"""Discrete Fourier transforms. A last axis of 1 holds real numbers, and one of 2 complex ones."""

from __future__ import annotations

import math

import numpy as np

from ...ir import scalar
from ...ir.graph import FLOATS, Tensor, constant
from ...ir.operator import Kind, from_known, operator
from ...ir.symbolic import Extent, product
from ...ir.te import Scalar, int64, to_tir
from . import elementwise as e
from .arithmetic import affine
from .linear import dot
from .movement import arange, narrow, pad, reshape, stack, unravel
from .procedures import Array, Procedure, procedure
from .reduction import widened

# Up to this length a GEMM with the transform's matrix, at most 16 MB of float32, is quicker.
_MAX_PRODUCT = 1024

# Changes nothing. It marks a transform's result for the pass `complete-phases`, which removes it.
spectrum = e.elementwise("spectrum", lambda x: x, FLOATS)


def transform(x: Tensor, count: Extent, inverse: bool = False) -> Tensor:
    """Return the first `count` sums, unscaled, along the last axis but one. The dtype may widen."""
    *batch, length, parts = x.shape
    sign = 1 if inverse else -1
    if isinstance(length, int) and isinstance(count, int) and length <= _MAX_PRODUCT:
        rows = reshape(widened(x), shape=(product(batch), length * parts))
        sums = dot(rows, constant(_matrix(length, count, parts, sign), rows.dtype))
        return spectrum(reshape(sums, shape=(*batch, count, 2)))
    size = e.cast(from_known(length, "int64"), dtype="float64")
    turns = e.quotient(e.cast(arange(length=length), dtype="float64"), size)
    angles, none = affine(turns, sign * math.tau, 0), (0,) * x.rank
    roots = stack([e.cos(angles), e.sin(angles)], axis=1)
    full = pad(widened(x), before=none, after=(*none[1:], 2 - parts), mode="constant", value=0)
    return spectrum(narrow(fast_fourier(full, roots), x.rank - 2, 0, count))


def _matrix(length: int, count: int, parts: Extent, sign: int) -> np.ndarray:
    """Return what takes interleaved real and imaginary parts to the same."""
    roots = np.exp(sign * 1j * math.tau * np.arange(length) / length).view(np.float64)
    roots[np.abs(roots) < 1e-15] = 0  # so that a real signal's real sums have no imaginary part
    powers = roots.view(np.complex128)[np.outer(np.arange(length), np.arange(count)) % length]
    rows = np.stack([powers] if parts == 1 else [powers, 1j * powers], axis=1)
    return rows.view(np.float64).reshape(-1, 2 * count)


@operator(Kind.OPAQUE)
def fast_fourier(x: Tensor, roots: Tensor) -> Tensor:
    """Stockham's algorithm in float64, given the roots of unity: a pass for each prime factor."""
    *batch, length, _ = x.shape

    def row(p: Procedure, task: Scalar, x: Array, roots: Array, y: Array) -> None:
        at, n = unravel(task, batch), to_tir(length)
        sides = p.array("float64", [2, length, 2])
        with p.loop(length) as i, p.loop(2) as part:
            sides[0, i, part] = scalar.cast(x[(*at, i, part)], "float64")
        side, stride, rest, radix = map(p.variable, (0, 1, length, 2))
        with p.repeat_while(scalar.less(1, rest.value)):
            with p.repeat_while(scalar.less(0, rest.value % radix.value)):
                radix.set(radix.value + 1)
            rest.set(rest.value // radix.value)
            s, m, r = stride.value, rest.value, radix.value
            with p.loop(m) as q, p.loop(r) as k:
                first, step = p.let(s * k * q % n), p.let(s * k * m)
                with p.loop(s) as t:
                    real, imaginary = (p.variable(scalar.constant(0, "float64")) for _ in range(2))
                    power = p.variable(first)
                    with p.loop(r) as j:
                        source = side.value, t + s * (q + m * j)
                        term = sides[(*source, 0)], sides[(*source, 1)]
                        parts = _times(*term, roots[power.value, 0], roots[power.value, 1])
                        for total, part in zip((real, imaginary), parts, strict=True):
                            total.set(scalar.add(total.value, part))
                        raised = power.value + step
                        power.set(scalar.select(scalar.less(raised, n), raised, raised - n))
                    target = int64(1) - side.value, t + s * (r * q + k)
                    sides[(*target, 0)], sides[(*target, 1)] = real.value, imaginary.value
            side.set(int64(1) - side.value)
            stride.set(s * r)
        with p.loop(length) as i, p.loop(2) as part:
            y[(*at, i, part)] = scalar.cast(sides[side.value, i, part], x.dtype)

    return procedure([x, roots], [Tensor(x.dtype, x.shape)], product(batch), row)[0]


def _times(a: Scalar, b: Scalar, c: Scalar, d: Scalar) -> tuple[Scalar, Scalar]:
    """Return the parts of (a + bi)(c + di)."""
    real = scalar.subtract(scalar.multiply(a, c), scalar.multiply(b, d))
    return real, scalar.add(scalar.multiply(a, d), scalar.multiply(b, c))
