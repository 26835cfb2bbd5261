"""Operators that read shapes, or arrange data in new ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

from ....checks import require_at_most
from ....graph import DTYPES, Tensor
from ....ops import movement
from ....ops.definition import from_known
from ..enums import Op
from ..operands import AnyData, Input, Operand, tensor
from ..parameters import Int
from ..quantization import kept, stored
from ..registry import Family, builds

TwoOrMore = Annotated[Sequence[Operand], Input(DTYPES, at_least=2)]

_LARGEST_INT32 = 2**31 - 1


class Shaping(Family):
    @builds(Op.SHAPE, quantized=stored)
    def shape(self, x: AnyData) -> Tensor:
        """Return the extents of `x`, as int32. The result may serve as a constant operand."""
        extents = tensor(x).shape
        for axis, extent in enumerate(extents):
            limit = f"; the int32 result holds at most {_LARGEST_INT32}"
            require_at_most(extent, _LARGEST_INT32, f"axis {axis} has extent ", extent, limit)
        return from_known(extents, "int32")

    @builds(Op.STACK, quantized=kept)
    def stack(self, xs: TwoOrMore, *, axis: Int = 0) -> Tensor:
        """Join tensors of one shape along a new `axis`, which counts in the result."""
        return movement.stack([tensor(x) for x in xs], axis)
