"""Operators that pick elements by position."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

from .....ir.checks import require_at_most
from .....ir.graph import Tensor
from .....ir.operator import normalize_axes, normalize_axis
from .....ir.symbolic import Extent, format_shape, maximum
from .....runtime.errors import Error
from ....ops import elementwise as e
from ....ops import gathering, guards
from ....ops.arranging import select
from ....ops.movement import expand_dims, narrow, replaced, slice_axis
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
        y, sizes = tensor(x), extents(size, "size")
        starts = non_negative(extents(begin, "begin"), "input begin")
        if axes is None and len(starts) > y.rank:
            raise Error(f"input begin holds {len(starts)} values; x has only {y.rank} axes")
        along = normalize_axes(range(len(starts)) if axes is None else axes, y.rank, "axes")
        if not len(starts) == len(sizes) == len(along):
            found = f"{len(starts)}, {len(sizes)} and {len(along)}"
            raise Error(f"begin, size and axes hold {found} values; they must have one length")
        for axis, start, length in zip(along, starts, sizes, strict=True):
            length = maximum(y.shape[axis] - start, 0) if length == -1 else length
            require_at_most(0, length, "input size holds ", length, "; each must be -1 or more")
            y = _window(y, axis, start, length, "begin and size")
        return y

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
            y = _window(y, i, start, sizes[i], "offset and shape")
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
        chosen = expand_dims(e.cast(tensor(indices), dtype="int64"), [axis])
        axis %= chosen.rank
        is_on = e.equal(chosen, gathering.positions(replaced(chosen.shape, axis, extent), axis))
        on = as_scalar(tensor(on_value), "input on_value")
        return e.where(is_on, on, as_scalar(tensor(off_value), "input off_value"))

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
                y = select(y, axis, start, f"begin[{i}]")
            else:
                first = None if begin_mask >> i & 1 else start
                y = slice_axis(y, axis, first, None if end_mask >> i & 1 else stop, step)
                axis += 1
        return y


def _window(x: Tensor, axis: int, start: Extent, length: Extent, names: str) -> Tensor:
    end, extent = start + length, x.shape[axis]
    require_at_most(end, extent, f"{names} reach ", end, f" on axis {axis}; x has only ", extent)
    return narrow(x, axis, start, length)
