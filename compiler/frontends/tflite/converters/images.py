"""Pools, resizes, and moving blocks of an `[N, H, W, C]` feature map."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from .....ir.graph import FLOATS, Tensor
from .....ir.problems import Window
from .....ir.symbolic import Shape, maximum, minimum
from .....runtime.errors import Error
from ....ops import blocks, convolution, resizing
from ....ops import elementwise as e
from ....ops.arithmetic import affine
from ....ops.movement import arange, expand_dims, squeeze
from ....ops.qlinear import round_away
from ....ops.reduction import mean
from ....ops.requirements import require_rank
from ...common.indices import counts, integers
from ...common.operands import exactly
from ..model import Entry, damaged
from ..registry import Takes, converter
from ..values import Value
from .shapes import pad_levels

SAME, VALID = 0, 1


def window_of(
    size: Sequence[int], strides: tuple[int, int], dilations: tuple[int, int] = (1, 1)
) -> Window:
    if min(*size, *strides, *dilations) < 1:
        found = f"{list(size)}, {list(strides)} and {list(dilations)}"
        raise damaged(f"the window's size, strides and dilations are {found}, not all positive")
    return Window(tuple(size), strides, dilations, (0, 0), (0, 0))


def padded(x: Tensor, window: Window, padding: int) -> Window:
    require_rank(x, 4, exact=True)
    if padding not in (SAME, VALID):
        raise damaged(f"the padding is number {padding}, which is neither SAME nor VALID")
    return convolution.same_padding(x.shape[1:3], window, "after") if padding == SAME else window


@converter("MAX_POOL_2D", takes=Takes.LEVELS)
def max_pool_2d(
    x: Tensor, *, padding: int, stride_h: int, stride_w: int, filter_height: int, filter_width: int
) -> Tensor:
    window = window_of((filter_height, filter_width), (stride_h, stride_w))
    return convolution.max_pool(x, window=padded(x, window, padding))


@converter("AVERAGE_POOL_2D", takes=Takes.STORED)
def average_pool_2d(
    x: Tensor, *, padding: int, stride_h: int, stride_w: int, filter_height: int, filter_width: int
) -> Tensor:
    """Ties are common among means of integers, so they are rounded as LiteRT does: away from 0."""
    window = padded(x, window_of((filter_height, filter_width), (stride_h, stride_w)), padding)
    real = x if x.dtype in FLOATS else e.cast(x, dtype="float32")
    is_global = window.size == x.shape[1:3] and not any((*window.before, *window.after))
    y = mean(real, (1, 2)) if is_global else convolution.average_pool(real, window=window)
    return y if x.dtype in FLOATS else round_away(y, x.dtype)


def _places(x: Tensor, size: Tensor, corners: bool, centres: bool) -> dict[int, Tensor]:
    """Scale each new position in just LiteRT's steps, whose rounding decides the nearest pixel."""
    require_rank(x, 4, exact=True)
    places = {}
    for axis, new in enumerate(exactly(2, counts(size, "the size"), "the size"), 1):
        corner = minimum(maximum(new - 1, 0), 1) if corners else 0
        sides = (resizing.as_float(n - corner, "float32") for n in (x.shape[axis], new))
        counted = affine(e.cast(arange(length=new), dtype="float32"), 1, 0.5 if centres else 0)
        places[axis] = e.multiply(counted, e.quotient(*sides))
    return places


@converter("RESIZE_BILINEAR")
def resize_bilinear(
    x: Tensor, size: Tensor, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    if align_corners and half_pixel_centers:
        raise Error("align_corners and half_pixel_centers are both set; set at most one")
    places = {
        axis: affine(place, 1, -0.5 if half_pixel_centers else 0)
        for axis, place in _places(x, size, align_corners, half_pixel_centers).items()
        if place.size != x.shape[axis]
    }
    return resizing.resize(x, places, linear=True)


@converter("RESIZE_NEAREST_NEIGHBOR", takes=Takes.LEVELS)
def resize_nearest_neighbor(
    x: Tensor, size: Tensor, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    places = {
        axis: e.floor(affine(e.cast(place, dtype="float64"), 1, 0.5 if align_corners else 0))
        for axis, place in _places(x, size, align_corners, half_pixel_centers).items()
    }
    return resizing.resize(x, places, linear=False)


@converter("DEPTH_TO_SPACE", takes=Takes.LEVELS)
def depth_to_space(x: Tensor, *, block_size: int) -> Tensor:
    return x if block_size == 1 else blocks.depth_to_space(x, block_size)


@converter("SPACE_TO_DEPTH", takes=Takes.LEVELS)
def space_to_depth(x: Tensor, *, block_size: int) -> Tensor:
    return x if block_size == 1 else blocks.space_to_depth(x, block_size)


def _in_blocks(
    apply: Callable[[Tensor, Sequence[int]], Tensor], x: Tensor, block: Tensor
) -> Tensor:
    """A sequence is a feature map of one column."""
    sides = integers(block, "the block")
    exactly(x.rank - 2, sides, "the block")
    if x.rank == 3:
        return squeeze(apply(expand_dims(x, [2]), (*sides, 1)), [2])
    return apply(x, sides)


def _margins(x: Tensor, margins: Tensor, role: str) -> Shape:
    require_rank(x, 3)
    return exactly(2 * (x.rank - 2), counts(margins, role), role)


@converter("SPACE_TO_BATCH_ND", takes=Takes.VALUES)
def space_to_batch_nd(
    x: Value, block: Value, paddings: Value, *, outputs: Sequence[Entry]
) -> Value:
    margins = (0, 0, *_margins(x.tensor, paddings.tensor, "the paddings"), 0, 0)
    y = _in_blocks(blocks.space_to_batch, pad_levels(x, margins), block.tensor)
    return Value.of_levels(y, outputs[0])


@converter("BATCH_TO_SPACE_ND", takes=Takes.LEVELS)
def batch_to_space_nd(x: Tensor, block: Tensor, crops: Tensor) -> Tensor:
    margins = _margins(x, crops, "the crops")
    pairs = list(zip(margins[::2], margins[1::2], strict=True))
    return _in_blocks(partial(blocks.batch_to_space, crops=pairs), x, block)
