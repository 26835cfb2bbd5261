"""The transforms of Winograd's F(4, 3) and F(2, 3). An axis with one tap is left as it is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..emit.values import Value
from .arithmetic import Arithmetic
from .packing import to_panels

# F(4, 3) interpolates at 0, +-A, +-B and infinity. These lose fewer digits than the usual 1 and 2,
# and with A * B = 1 they need no more operations.
_A, _B = 2 / 3, 3 / 2
# On integers only F(2, 3) is exact. Its filters are scaled to whole numbers, and the results back.
INTEGER_SCALE = 4
MAX_INTEGER_CHANNELS = 2**31 // (INTEGER_SCALE * 9 * 255 * 128)


def input_transform(d: Sequence[Value]) -> list[Value]:
    if len(d) == 1:
        return list(d)
    if len(d) == 4:
        return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]]
    squares = _A * _A + _B * _B
    result = [d[2].fma(-squares, d[0] + d[4])]
    for point, other in (_A, _B), (_B, _A):
        even, odd = d[2].fma(-other * other, d[4]), d[1].fma(-other * other, d[3])
        result += [odd.fma(point, even), odd.fma(-point, even)]
    return [*result, d[3].fma(-squares, d[1] + d[5])]


def output_transform(m: Sequence[Value]) -> list[Value]:
    if len(m) == 1:
        return list(m)
    if len(m) == 4:
        return [m[0] + m[1] + m[2], m[1] - m[2] + m[3]]
    even_a, odd_a, even_b, odd_b = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + even_a + even_b,
        odd_a.fma(_A, odd_b * _B),
        even_a.fma(_A**2, even_b * _B**2),
        odd_a.fma(_A**3, odd_b.fma(_B**3, m[5])),
    ]


def filter_transform(side: int, g: Sequence[Value]) -> list[Value]:
    """The outer taps come first, so that the points at +A and -A share their sum."""
    if len(g) == 1:
        return list(g)
    result = []
    for row in _filter_transform(side).tolist():
        (first, scale), *rest = [(g[i], row[i]) for i in (0, 2, 1) if row[i]]
        total = first if scale == 1 else first * scale
        for tap, factor in rest:
            total = tap.fma(factor, total)
        result.append(total)
    return result


def both_axes(
    transform: Callable[[Sequence[Value]], list[Value]],
    points: Sequence[int],
    read: Callable[[int, int], Value],
    write: Callable[[int, int, Value], None],
) -> None:
    rows = [transform([read(i, j) for j in range(points[1])]) for i in range(points[0])]
    for j, column in enumerate(zip(*rows, strict=True)):
        for i, value in enumerate(transform(column)):
            write(i, j, value)


def _filter_transform(side: int) -> NDArray[np.float64]:
    if side == 1:
        return np.ones((1, 1))
    if side == 2:
        return np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
    points = [0, _A, -_A, _B, -_B]
    scales = [np.prod([p - other for other in points if other != p]) for p in points]
    rows = [[1 / s, p / s, p * p / s] for p, s in zip(points, scales, strict=True)]
    return np.array([*rows, [0, 0, 1]])


@dataclass(frozen=True)
class TransformedFilters:
    """`weight [O, kh, kw, C]` as `[panels, points, steps over C, columns]`."""

    arithmetic: Arithmetic
    sides: tuple[int, ...]
    columns: int

    def __call__(self, weight: NDArray[Any]) -> NDArray[Any]:
        inputs = weight.shape[-1]
        panels = to_panels(weight.reshape(len(weight), -1).T, self.columns)
        taps = panels.reshape(len(panels), -1, inputs * self.columns)
        scale = INTEGER_SCALE if self.arithmetic.unit > 1 else 1
        matrix = scale * np.kron(*map(_filter_transform, self.sides))
        # Panel by panel, since all of them in float64 would set a large model's peak memory.
        shape = (-1, 1, inputs, self.columns)
        return np.stack([self.arithmetic.rows((matrix @ x).reshape(shape)) for x in taps])
