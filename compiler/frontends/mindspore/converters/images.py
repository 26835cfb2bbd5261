"""Pools, and moving blocks of an `[N, H, W, C]` feature map."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .....ir.checks import require_at_most
from .....ir.graph import FLOATS, Tensor
from .....ir.operator import number
from .....ir.problems import Window
from .....ir.symbolic import Extent, Shape, at_most, ceil_div, maximum
from ....ops import blocks, convolution, reduction
from ....ops import elementwise as e
from ....ops.movement import expand_dims, pad, squeeze
from ....ops.requirements import non_negative, require_rank
from ...common.indices import counts, integers
from ...common.operands import exactly, require_choice
from ..registry import chosen, converter
from ..windows import is_same, window_of


def _register_pool(kind: str, is_max: bool) -> None:
    @converter(kind)
    def pool(
        x: Tensor,
        *,
        kernel_size: Sequence[int],
        strides: Sequence[int],
        pad: Sequence[int],
        pad_mode: int,
        round_mode: int,
        is_global: bool,
    ) -> Tensor:
        image = expand_dims(x, [2]) if x.rank == 3 else x
        require_rank(image, 4, exact=True)
        if is_global:
            y = _over_all(image, is_max)
        else:
            window = window_of(kernel_size, strides, (), pad)
            if is_same(pad_mode):
                window = convolution.same_padding(image.shape[1:3], window, "after")
            else:
                rounds_up = chosen(round_mode, (False, True), "round_mode")
                window = _to_last_window(image.shape[1:3], window, rounds_up)
            y = _pooled(image, window, is_max)
        return squeeze(y, [2]) if x.rank == 3 else y


_register_pool("MaxPoolFusion", is_max=True)
_register_pool("AvgPoolFusion", is_max=False)


def _over_all(x: Tensor, is_max: bool) -> Tensor:
    return reduction.reduce(x, axes=(1, 2), reducer="max") if is_max else reduction.mean(x, (1, 2))


def _to_last_window(image: Shape, window: Window, rounds_up: bool) -> Window:
    """There is always one window, and rounding up keeps one that starts past the input."""
    after: list[Extent] = []
    for axis, n in enumerate(image):
        stride, given = window.strides[axis], window.after[axis]
        room = n + window.before[axis] + given - window.spans[axis]
        if rounds_up:
            given += ceil_div(maximum(room, 0), stride) * stride - room
        elif isinstance(room, int):
            given += max(-room, 0)
        after.append(given)
    return replace(window, after=tuple(after))


def _pooled(x: Tensor, window: Window, is_max: bool) -> Tensor:
    if window.size == x.shape[1:3] and not any((*window.before, *window.after)):
        return _over_all(x, is_max)
    # In each pair the first is at most the second, unless some window lies wholly in the padding.
    pairs: list[tuple[Extent, Extent]] = []
    for axis, count in enumerate(convolution.output_shape(x, window)):
        last = (count - 1) * window.strides[axis] - window.before[axis]
        pairs.append((window.before[axis] + 1, window.spans[axis]))
        if not at_most(window.after[axis] + 1, window.spans[axis]):
            pairs.append((last + 1, x.shape[axis + 1]))
    if not is_max:
        for pair in pairs:
            require_at_most(*pair, "a window lies wholly in the padding, and so has no average")
        return convolution.average_pool(x, window=window)
    y = convolution.max_pool(x, window=window)
    if x.dtype not in FLOATS or all(at_most(*pair) for pair in pairs):
        return y
    return e.maximum(y, number(np.finfo(x.dtype).min, x.dtype))


@converter("DepthToSpace")
def depth_to_space(x: Tensor, *, block_size: int, mode: str) -> Tensor:
    require_choice(mode or "DCR", ("DCR", "CRD"), "mode")
    return x if block_size == 1 else blocks.depth_to_space(x, block_size, mode or "DCR")


@converter("SpaceToDepth")
def space_to_depth(x: Tensor, *, block_size: int) -> Tensor:
    return x if block_size == 1 else blocks.space_to_depth(x, block_size)


def _block(operand: Tensor | None, attribute: Sequence[int]) -> Sequence[int]:
    sides = integers(operand, "the block") if operand else attribute
    exactly(2, sides, "the block")
    return sides


def _margins(operand: Tensor | None, attribute: Shape, role: str) -> Shape:
    return exactly(4, counts(operand, role) if operand else non_negative(attribute, role), role)


@converter("SpaceToBatch", "SpaceToBatchND")
def space_to_batch(
    x: Tensor,
    block: Tensor | None = None,
    margins: Tensor | None = None,
    *,
    block_shape: Sequence[int],
    paddings: Shape,
) -> Tensor:
    require_rank(x, 4, exact=True)
    amounts = (0, 0, *_margins(margins, paddings, "the paddings"), 0, 0)
    padded = pad(x, before=amounts[::2], after=amounts[1::2], mode="constant", value=0)
    return blocks.space_to_batch(padded, _block(block, block_shape))


@converter("BatchToSpace", "BatchToSpaceND")
def batch_to_space(
    x: Tensor,
    block: Tensor | None = None,
    margins: Tensor | None = None,
    *,
    block_shape: Sequence[int],
    crops: Shape,
) -> Tensor:
    amounts = _margins(margins, crops, "the crops")
    return blocks.batch_to_space(x, _block(block, block_shape), [amounts[:2], amounts[2:]])
