"""Operators that move blocks of an NHWC feature map to or from its channels or its batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

from .....ir.graph import Tensor
from ....ops import blocks
from ....ops.movement import pad
from ....ops.requirements import require_rank
from ..enums import DepthToSpaceMode, Op
from ..operands import AnyData, tensor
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
        return blocks.depth_to_space(tensor(x), block_size, DepthToSpaceMode(mode).name)

    @builds(Op.SPACE_TO_DEPTH, quantized=kept)
    def space_to_depth(self, x: AnyData, *, block_size: Side) -> Tensor:
        """Undo `depth_to_space` in mode 0. `block_size` must divide the height and the width."""
        return blocks.space_to_depth(tensor(x), block_size)

    @builds(Op.SPACE_TO_BATCH_ND, quantized=kept)
    def space_to_batch_nd(self, x: AnyData, *, block_shape: Sides, paddings: Margins) -> Tensor:
        """Make an image of each position within the blocks of `x [N, H, W, C]`.

        `paddings` is `[[top, bottom], [left, right]]`, and adds zeros to give `xp`. With
        blocks of `[bh, bw]`, `y[(i * bw + j) * N + n, h, w]` is `xp[n, h * bh + i, w * bw + j]`.
        """
        require_rank(tensor(x), 4, "input x", exact=True)
        (top, bottom), (left, right) = paddings
        before, after = (0, top, left, 0), (0, bottom, right, 0)
        zero = stored_number(0, x, "the padding")
        padded = pad(tensor(x), before=before, after=after, mode="constant", value=zero)
        return blocks.space_to_batch(padded, block_shape)

    @builds(Op.BATCH_TO_SPACE_ND, quantized=kept)
    def batch_to_space_nd(self, x: AnyData, *, block_size: Sides, crops: Margins) -> Tensor:
        """Undo `space_to_batch_nd`, and cut off `crops = [[top, bottom], [left, right]]`."""
        return blocks.batch_to_space(tensor(x), block_size, crops)
