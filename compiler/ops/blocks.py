"""Moves blocks of a feature map's pixels to or from its channels or its batch.

A layout gives each axis as its factors, outermost first: `n`, `h`, `w` and `c` are what remains of
the batch, height, width and channels, and `i` and `j` are the row and column within a block.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...ir.checks import require_at_most
from ...ir.graph import Tensor
from ...ir.symbolic import Extent, product
from .movement import narrow, reshape, strided_view, transpose
from .requirements import divided, require_rank

_SPATIAL = {"N": "n", "H": "hi", "W": "wj", "C": "c"}
_DEEP = {
    "DCR": {"N": "n", "H": "h", "W": "w", "C": "ijc"},
    "CRD": {"N": "n", "H": "h", "W": "w", "C": "cij"},
}
_BATCHED = {"N": "ijn", "H": "h", "W": "w", "C": "c"}
_NAMES = {"N": "the batch", "H": "the height", "W": "the width", "C": "the channels"}


def depth_to_space(x: Tensor, block: int, mode: str = "DCR", axes: str = "NHWC") -> Tensor:
    return _rearranged(x, (block, block), _DEEP[mode], _SPATIAL, axes)


def space_to_depth(x: Tensor, block: int, mode: str = "DCR", axes: str = "NHWC") -> Tensor:
    return _rearranged(x, (block, block), _SPATIAL, _DEEP[mode], axes)


def space_to_batch(padded: Tensor, block: Sequence[int]) -> Tensor:
    return _rearranged(padded, block, _SPATIAL, _BATCHED, "NHWC")


def batch_to_space(x: Tensor, block: Sequence[int], crops: Sequence[Sequence[Extent]]) -> Tensor:
    y = _rearranged(x, block, _BATCHED, _SPATIAL, "NHWC")
    for axis, (before, after) in enumerate(crops, 1):
        cut, extent = before + after, y.shape[axis]
        require_at_most(cut, extent, "crops cuts ", cut, f" from axis {axis}; it has ", extent)
        y = narrow(y, axis, before, extent - cut)
    return y


def _rearranged(
    x: Tensor, block: Sequence[int], old: dict[str, str], new: dict[str, str], axes: str
) -> Tensor:
    require_rank(x, 4, exact=True)
    rows, columns = block
    found = f"a block size of {rows} by {columns}"
    require_at_most(1, min(block), f"there is {found}; it must be positive")
    sides = {"i": rows, "j": columns}
    sizes: dict[str, Extent] = dict(sides)
    for axis, extent in zip(axes, x.shape, strict=True):
        divisor = math.prod(sides.get(factor, 1) for factor in old[axis])
        sizes[axis.lower()] = divided(extent, divisor, f"for {found}, {_NAMES[axis]}")

    def shape(layout: dict[str, str]) -> tuple[Extent, ...]:
        return tuple(product([sizes[factor] for factor in layout[axis]]) for axis in axes)

    before, after = ("".join(layout[axis] for axis in axes) for layout in (old, new))
    # Restated as `2 * (n // 2)`, a dynamic extent splits with no division left in the kernel.
    whole = strided_view(x, starts=(0,) * 4, steps=(1,) * 4, shape=shape(old))
    factors = reshape(whole, shape=tuple(sizes[factor] for factor in before))
    return reshape(transpose(factors, order=tuple(map(before.index, after))), shape=shape(new))
