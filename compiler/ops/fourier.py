"""Discrete Fourier transforms. A last axis of 1 holds real numbers, and one of 2 complex ones.

A fixed length is split into factors, each of which is a matmul (Cooley and Tukey's algorithm). One
with a large prime factor becomes a convolution of a length that has none (Bluestein's).
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...ir.graph import FLOATS, Tensor, constant
from ...ir.operator import number
from ...ir.symbolic import Extent, estimate, product
from . import elementwise as e
from .linear import dot
from .movement import narrow, pad, reshape, transpose
from .radix_two import fourier_of_any_length
from .reduction import widened

# The largest factor that is one matmul, and the size that factors aim to be under.
_MAX_FACTOR, _USUAL_FACTOR = 128, 64
# For so many rows, one matmul up to this length beats the passes over memory between two.
_MANY_ROWS, _MAX_LENGTH_FOR_MANY = 32, 512
# Past this length the twiddle factors would be tens of megabytes of the library.
_MAX_FACTORED = 1 << 20

# Changes nothing. It marks a transform's result for the pass `complete-phases`, which removes it.
spectrum = e.elementwise("spectrum", lambda x: x, FLOATS)


def transform(x: Tensor, count: Extent, inverse: bool = False) -> Tensor:
    """Return the first `count` sums, unscaled, along the last axis but one. The dtype may widen."""
    *batch, length, parts = x.shape
    sign, rows = 1 if inverse else -1, reshape(widened(x), shape=(product(batch), length, parts))
    if not isinstance(length, int) or not isinstance(count, int) or length > _MAX_FACTORED:
        sums = narrow(fourier_of_any_length(rows, sign=sign), 1, 0, count)
    elif length <= (_MAX_LENGTH_FOR_MANY if estimate(rows.shape[0]) >= _MANY_ROWS else _MAX_FACTOR):
        matrix = _matrix(length, parts, sign)[:, :, :, :count].transpose(1, 0, 3, 2)
        flat = reshape(rows, shape=(rows.shape[0], length * parts))
        sums = dot(flat, constant(matrix.reshape(-1, 2 * count), rows.dtype))
    else:
        factors = _factors(length)
        sums = _by_factors(rows, factors, sign) if factors else _by_convolution(rows, length, sign)
        sums = narrow(sums, 1, 0, count)
        if parts == 1:  # the first and middle sums of a real signal are real
            is_real = np.outer(2 * np.arange(count) % length == 0, [False, True])
            sums = e.where(constant(is_real), number(0, sums.dtype), sums)
    return spectrum(reshape(sums, shape=(*batch, count, 2)))


def _roots(powers: NDArray[Any], length: int, sign: int) -> NDArray[Any]:
    roots: NDArray[Any] = np.exp(sign * 1j * math.tau * (powers % length) / length).view(np.float64)
    roots[np.abs(roots) < 1e-15] = 0  # so that a real signal's real sums have no imaginary part
    return roots.view(np.complex128)


def _matrix(length: int, parts: Extent, sign: int) -> NDArray[Any]:
    """Return the transform as `[part, sample, part of the sum, frequency]`."""
    roots = _roots(np.outer(np.arange(length), np.arange(length)), length, sign)
    return np.stack(
        [np.stack([x.real, x.imag], 1) for x in (roots, 1j * roots)[: 1 + (parts != 1)]]
    )


def _factors(length: int) -> list[int]:
    """Return factors of about one size, or none if a prime is too large."""
    divisors = [n for n in range(2, _MAX_FACTOR + 1) if length % n == 0]
    if length <= _USUAL_FACTOR or divisors == [length]:
        return [length]
    ideal = length ** (1 / math.ceil(math.log(length, _USUAL_FACTOR)))
    first = min(divisors, key=lambda n: abs(math.log(n / ideal)), default=0)
    rest = _factors(length // first) if first else []
    return sorted([first, *rest]) if rest else []


def _by_factors(x: Tensor, factors: list[int], sign: int) -> Tensor:
    """Each factor but the last multiplies from the left, so that samples stay in the lanes."""
    (rows, _, parts), length = x.shape, math.prod(factors)
    y, count = transpose(x, order=(0, 2, 1)), rows
    for factor in factors[:-1]:
        matrix = _matrix(factor, parts, sign).transpose(3, 2, 0, 1).reshape(2 * factor, -1)
        length //= factor
        y = dot(constant(matrix, x.dtype), reshape(y, shape=(count, parts * factor, length)))
        twiddles = _roots(np.outer(np.arange(factor), np.arange(length)), factor * length, sign)
        y = _times(reshape(y, shape=(count, factor, 2, length)), twiddles, axis=-2)
        count, parts = count * factor, 2
    matrix = _matrix(length, parts, sign).reshape(-1, 2 * length)
    y = dot(reshape(y, shape=(count, parts * length)), constant(matrix, x.dtype))
    # The first factor's frequency is the lowest digit of the whole one.
    digits, last = reshape(y, shape=(rows, *factors[:-1], 2, length)), len(factors)
    ordered = transpose(digits, order=(0, last + 1, *range(last - 1, 0, -1), last))
    return reshape(ordered, shape=(rows, math.prod(factors), 2))


def _by_convolution(x: Tensor, length: int, sign: int) -> Tensor:
    size = min(n << max(math.ceil(math.log2((2 * length - 1) / n)), 0) for n in (1, 3, 5))
    chirp = _roots(np.arange(length) ** 2, 2 * length, sign)
    kernel = np.concatenate([chirp, np.zeros(size - 2 * length + 1), chirp[:0:-1]]).conj()
    if x.shape[-1] == 1:
        y = e.multiply(x, constant(np.stack([chirp.real, chirp.imag], -1), x.dtype))
    else:
        y = _times(x, chirp)
    y = pad(y, before=(0, 0, 0), after=(0, size - length, 0), mode="constant", value=0)
    y = _times(_by_factors(y, _factors(size), -1), np.fft.fft(kernel) / size)
    return _times(narrow(_by_factors(y, _factors(size), 1), 1, 0, length), chirp)


def _times(x: Tensor, factors: NDArray[Any], axis: int = -1) -> Tensor:
    """Multiply complex numbers, whose parts are along `axis`."""
    swapped = narrow(x, x.rank + axis, 1, 2, step=-1)
    crossed = constant(np.stack([-factors.imag, factors.imag], axis), x.dtype)
    straight = constant(np.stack([factors.real] * 2, axis), x.dtype)
    return e.add(e.multiply(x, straight), e.multiply(swapped, crossed))
