"""Operators that move blocks of an `[N, H, W, C]` image to or from its channels or its batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

from .....ir.checks import require_at_most
from .....ir.graph import Tensor
from .....ir.symbolic import Extent, Shape, product
from ....ops.movement import narrow, pad, reshape, strided_view, transpose
from ....ops.requirements import divided, require_rank
from ..enums import DepthToSpaceMode, Op
from ..operands import AnyData, Operand, tensor
from ..parameters import Parameter, at_least, one_of
from ..quantization import kept, stored_number
from ..registry import Family, builds

Side = Annotated[int, Parameter("int64", at_least(2))]
Sides = Annotated[Sequence[int], Parameter("int64", at_least(1), shape=(2,))]
Margins = Annotated[Sequence[Sequence[int]], Parameter("int64", at_least(0), shape=(2, 2))]


class Blocks(Family):
    @builds(Op.DEPTH_TO_SPACE, quantized=kept)
    def depth_to_space(
        self,
        x: AnyData,
        *,
        block_size: Side,
        mode: Annotated[int, Parameter("int32", one_of(*DepthToSpaceMode))] = 0,
    ) -> Tensor:
        """Spread the channels of `x [N, H, W, D * b * b]` into `[N, H * b, W * b, D]`.

        With `b = block_size`, `y[n, h * b + i, w * b + j, c]` is channel `(i * b + j) * D + c` of
        `x[n, h, w]` in mode 0 (DCR), and channel `(c * b + i) * b + j` in mode 1 (CRD).
        """
        (n, h, w, channels), b = _image_shape(x), block_size
        c = divided(channels, b * b, f"for a block_size of {b}, the channels")
        if mode == DepthToSpaceMode.DCR:
            blocks = _reordered(tensor(x), (n, h, w, (b, b, c)), (0, 1, 3, 2, 4, 5))
        else:
            blocks = _reordered(tensor(x), (n, h, w, (c, b, b)), (0, 1, 4, 2, 5, 3))
        return reshape(blocks, shape=(n, h * b, w * b, c))

    @builds(Op.SPACE_TO_DEPTH, quantized=kept)
    def space_to_depth(self, x: AnyData, *, block_size: Side) -> Tensor:
        """Undo `depth_to_space` in mode 0. `block_size` must divide the height and the width."""
        (n, height, width, c), b = _image_shape(x), block_size
        h = divided(height, b, f"for a block_size of {b}, the height")
        w = divided(width, b, f"for a block_size of {b}, the width")
        blocks = _reordered(tensor(x), (n, (h, b), (w, b), c), (0, 1, 3, 2, 4, 5))
        return reshape(blocks, shape=(n, h, w, b * b * c))

    @builds(Op.SPACE_TO_BATCH_ND, quantized=kept)
    def space_to_batch_nd(self, x: AnyData, *, block_shape: Sides, paddings: Margins) -> Tensor:
        """Make an image of each position within the blocks of `x [N, H, W, C]`.

        `paddings` is `[[top, bottom], [left, right]]`, and adds zeros to give `xp`. With
        blocks of `[bh, bw]`, `y[(i * bw + j) * N + n, h, w]` is `xp[n, h * bh + i, w * bw + j]`.
        """
        n, _, _, c = _image_shape(x)
        (bh, bw), ((top, bottom), (left, right)) = block_shape, paddings
        padded = pad(
            tensor(x),
            before=(0, top, left, 0),
            after=(0, bottom, right, 0),
            mode="constant",
            value=stored_number(0, x, "the padding"),
        )
        h = divided(padded.shape[1], bh, "for this block_shape, the height with its paddings")
        w = divided(padded.shape[2], bw, "for this block_shape, the width with its paddings")
        blocks = _reordered(padded, (n, (h, bh), (w, bw), c), (2, 4, 0, 1, 3, 5))
        return reshape(blocks, shape=(bh * bw * n, h, w, c))

    @builds(Op.BATCH_TO_SPACE_ND, quantized=kept)
    def batch_to_space_nd(self, x: AnyData, *, block_size: Sides, crops: Margins) -> Tensor:
        """Undo `space_to_batch_nd`, and cut off `crops = [[top, bottom], [left, right]]`."""
        (batch, h, w, c), (bh, bw) = _image_shape(x), block_size
        n = divided(batch, bh * bw, "for this block_size, the batch")
        blocks = _reordered(tensor(x), ((bh, bw, n), h, w, c), (2, 3, 0, 4, 1, 5))
        y = reshape(blocks, shape=(n, h * bh, w * bw, c))
        for axis, (before, after) in enumerate(crops, 1):
            cut, extent = before + after, y.shape[axis]
            require_at_most(cut, extent, f"crops cuts {cut} cells of axis {axis}; it has ", extent)
            y = narrow(y, axis, before, extent - cut)
        return y


def _image_shape(x: Operand) -> Shape:
    require_rank(tensor(x), 4, "input x", exact=True)
    return tensor(x).shape


def _reordered(x: Tensor, axes: Sequence[Extent | Shape], order: tuple[int, ...]) -> Tensor:
    """Split each axis that is given as a tuple into those factors, and transpose."""
    factors = [axis if isinstance(axis, tuple) else (axis,) for axis in axes]
    # Restated as `2 * (n // 2)`, a dynamic extent splits with no division left in the kernel.
    whole = strided_view(x, starts=(0,) * 4, steps=(1,) * 4, shape=tuple(map(product, factors)))
    return transpose(reshape(whole, shape=sum(factors, ())), order=order)
