"""Operators that pick elements by position."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

from .....ir.graph import Tensor
from .....ir.operator import normalize_axis
from .....ir.symbolic import format_shape
from .....runtime.errors import Error
from ....ops import gathering, guards, slicing
from ....ops.requirements import as_scalar, non_negative
from ..enums import Op
from ..operands import AnyData, ConstIndices, Indices, extents, integer, integers, tensor
from ..parameters import Condition, Int, IntList, Parameter, at_least
from ..quantization import kept
from ..registry import Family, builds

Mask = Annotated[int, Parameter("int64", at_least(0))]
_ONE_BIT = Condition("0 or a power of two", lambda mask: mask >= 0 and mask.bit_count() <= 1)


class Indexing(Family):
    @builds(Op.SLICE, quantized=kept)
    def slice(
        self, x: AnyData, begin: ConstIndices, size: ConstIndices, *, axes: IntList | None = None
    ) -> Tensor:
        """Keep `size[i]` elements from `begin[i]` on axis `axes[i]`, or without `axes` on axis `i`.

        A size of -1 runs to the end. Nothing is clamped, and the other axes are kept whole.
        """
        return slicing.slice_(tensor(x), extents(begin, "begin"), extents(size, "size"), axes)

    @builds(Op.CROP, quantized=kept)
    def crop(
        self,
        x: AnyData,
        shape: ConstIndices,
        *,
        axis: Int = 0,
        offset: Annotated[
            Sequence[int] | None, Parameter("int64", at_least(0), shape=(-1,))
        ] = None,
    ) -> Tensor:
        """Take a window whose extents are the values of `shape`.

        It starts at `offset[i]` on axis `axis + i`, and at 0 on earlier axes. A single offset
        serves all the axes from `axis` on.
        """
        y, sizes = tensor(x), non_negative(extents(shape, "shape"), "input shape")
        if len(sizes) != y.rank:
            found = f"input shape is {format_shape(sizes)}"
            raise Error(f"{found}; it must have an extent for each axis of {y}")
        first = normalize_axis(axis, y.rank)
        offsets, count = list(offset or [0]), y.rank - first
        if len(offsets) not in (1, count):
            wanted = f"one value, or one for each axis from {first} to {y.rank - 1}"
            raise Error(f"parameter offset is {offsets}; it must hold {wanted}")
        for i, start in enumerate([0] * first + offsets * (count // len(offsets))):
            y = slicing.window(y, i, start, sizes[i], "offset and shape")
        return y

    @builds(Op.GATHER, quantized=kept)
    def gather(self, x: AnyData, indices: Indices, axis: ConstIndices) -> Tensor:
        """Return `np.take(x, indices, axis)`.

        Negative indices count from the end, and one that is out of range fails the run.
        """
        return guards.gather(tensor(x), tensor(indices), integer(axis, "axis"))

    @builds(Op.GATHER_ND, quantized=kept)
    def gather_nd(self, x: AnyData, indices: Indices) -> Tensor:
        """Index the leading axes of `x` by each row of `indices`, whose last extent is fixed.

        The result has the shape `indices.shape[:-1] + x.shape[indices.shape[-1]:]`. Negative
        indices count from the end, and one that is out of range fails the run.
        """
        return gathering.gather_nd(tensor(x), tensor(indices))

    @builds(Op.ONE_HOT, quantized=kept)
    def one_hot(
        self,
        indices: Indices,
        depth: ConstIndices,
        on_value: AnyData,
        off_value: AnyData,
        *,
        axis: Int = -1,
    ) -> Tensor:
        """Insert an `axis` of extent `depth`, with `on_value` at each index and else `off_value`.

        `axis` counts in the result. An index that is negative or too large gives only `off_value`.
        """
        as_scalar(tensor(depth), "input depth")
        (extent,) = non_negative(extents(depth, "depth"), "input depth")
        return gathering.one_hot(tensor(indices), extent, tensor(on_value), tensor(off_value), axis)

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
        masks = slicing.Masks(begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask)
        return slicing.strided_slice(tensor(x), starts, stops, steps, masks)
