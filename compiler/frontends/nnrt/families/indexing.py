"""Operators that pick elements by position."""

from __future__ import annotations

from typing import Annotated

from .....runtime.errors import Error
from .....schedules.symbolic import Extent, maximum, minimum
from ....checks import require_at_most
from ....graph import Tensor
from ....ops.movement import expand_dims, narrow, slice_axis, squeeze
from ..enums import Op
from ..operands import AnyData, ConstIndices, extents, integers, tensor
from ..parameters import Condition, Parameter, at_least
from ..quantization import kept
from ..registry import Family, builds

Mask = Annotated[int, Parameter("int64", at_least(0))]
_ONE_BIT = Condition("0 or a power of two", lambda mask: mask >= 0 and mask.bit_count() <= 1)


class Indexing(Family):
    @builds(Op.STRIDED_SLICE, quantized=kept)
    def strided_slice(
        self,
        x: AnyData,
        begin: ConstIndices,
        end: ConstIndices,
        strides: ConstIndices,
        *,
        begin_mask: Mask = 0,
        end_mask: Mask = 0,
        ellipsis_mask: Annotated[int, Parameter("int64", _ONE_BIT)] = 0,
        new_axis_mask: Mask = 0,
        shrink_axis_mask: Mask = 0,
    ) -> Tensor:
        """Index `x` as NumPy does, with one item for each entry `i` of the three lists.

        The first of these masks that has bit `i` set decides the item: `ellipsis_mask` gives
        `...`, `new_axis_mask` gives `None`, and `shrink_axis_mask` gives the integer `begin[i]`.
        Otherwise it is `begin[i]:end[i]:strides[i]`, without a bound whose bit is set in
        `begin_mask` or `end_mask`. Bounds are clamped. Strides may be negative but not 0.
        """
        starts, stops = extents(begin, "begin"), extents(end, "end")
        steps = integers(strides, "strides")
        if not len(starts) == len(stops) == len(steps):
            found = f"{len(starts)}, {len(stops)} and {len(steps)}"
            raise Error(f"begin, end and strides hold {found} values; they must have one length")
        if 0 in steps:
            raise Error(f"input strides is {list(steps)}; each must be positive or negative")
        y = tensor(x)
        indexing = sum(not (ellipsis_mask | new_axis_mask) >> i & 1 for i in range(len(steps)))
        spare = y.rank - indexing
        if spare < 0:
            raise Error(f"begin, end and strides index {indexing} axes; x has only {y.rank}")
        axis = 0
        for i, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
            if ellipsis_mask >> i & 1:
                axis += spare
            elif new_axis_mask >> i & 1:
                y = expand_dims(y, [axis])
                axis += 1
            elif shrink_axis_mask >> i & 1:
                y = _pick(y, axis, start, f"begin[{i}]")
            else:
                first = None if begin_mask >> i & 1 else start
                y = slice_axis(y, axis, first, None if end_mask >> i & 1 else stop, step)
                axis += 1
        return y


def _pick(x: Tensor, axis: int, index: Extent, name: str) -> Tensor:
    """Take one position of an axis, and remove the axis."""
    extent = x.shape[axis]
    message = (f"{name} is ", index, " on an axis that is removed; it must be from ", -extent)
    require_at_most(-extent, index, *message, " to ", extent - 1)
    require_at_most(index, extent - 1, *message, " to ", extent - 1)
    is_negative = minimum(maximum(-index, 0), 1)
    return squeeze(narrow(x, axis, index + is_negative * extent, 1), [axis])
