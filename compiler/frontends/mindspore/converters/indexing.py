"""Primitives that pick or place elements by position."""

from __future__ import annotations

from collections.abc import Sequence

from .....ir.graph import Tensor
from .....ir.operator import from_known, normalize_axes, normalize_axis, number
from .....ir.symbolic import Extent, Shape
from .....runtime.errors import Error
from ....ops import elementwise as e
from ....ops import gathering, guards, scatter, slicing
from ....ops.arranging import select
from ....ops.movement import BEYOND_ANY_EXTENT, reshape, slice_axis, transpose
from ....ops.requirements import as_scalar, non_negative, require_rank, require_shape
from ...common.indices import counts, extents, integer, integers
from ...common.operands import exactly
from ...common.selection import nonzero
from ..registry import converter
from .elementwise import alike

_MAX_INT32 = 2**31 - 1


@converter("SliceFusion")
def slice_(x: Tensor, begin: Tensor, size: Tensor, *, axes: Sequence[int]) -> Tensor:
    return slicing.slice_(x, extents(begin, "begin"), extents(size, "size"), axes or None)


@converter("StridedSlice")
def strided_slice(
    x: Tensor,
    begin: Tensor,
    end: Tensor,
    fourth: Tensor | None = None,
    fifth: Tensor | None = None,
    *,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> Tensor:
    """Four inputs are TensorFlow's, and end in the strides. Five are ONNX's: axes, then steps."""
    starts, stops = _bounds(begin, "begin"), _bounds(end, "end")
    masks = slicing.Masks(begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask)
    steps = _listed(fifth or fourth, "the strides") or (1,) * len(starts)
    if fifth is None:
        return slicing.strided_slice(x, starts, stops, steps, masks)
    axes = normalize_axes(_listed(fourth, "the axes") or range(len(starts)), x.rank, "the axes")
    if any(masks) or 0 in steps or not len(starts) == len(stops) == len(axes) == len(steps):
        raise Error(
            "with five inputs its lists must have one length, with no mask and no step of 0"
        )
    for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True):
        x = slice_axis(x, axis, start, stop, step)
    return x


def _listed(operand: Tensor | None, role: str) -> tuple[int, ...]:
    return integers(operand, role) if operand and operand.size != 0 else ()


def _bounds(operand: Tensor, role: str) -> Shape:
    """The converter clamps an open end to int32. Opened again, it leaves an extent as it is."""

    def opened(n: Extent) -> Extent:
        if isinstance(n, int) and abs(n) >= _MAX_INT32:
            return BEYOND_ANY_EXTENT if n > 0 else -BEYOND_ANY_EXTENT
        return n

    return tuple(map(opened, extents(operand, role)))


@converter("Crop")
def crop(x: Tensor, like: Tensor, *, axis: int, offsets: Shape) -> Tensor:
    """Take a window of the shape of `like`. A single offset serves all axes from `axis` on."""
    require_rank(like, x.rank, "the second input", exact=True)
    first = normalize_axis(axis, x.rank)
    count, given = x.rank - first, non_negative(offsets or (0,), "offsets")
    starts = exactly(count, given * count if len(given) == 1 else given, "offsets")
    for i, start in enumerate((0,) * first + starts):
        x = slicing.window(x, i, start, like.shape[i], "offsets and the second input")
    return x


@converter("Gather")
def gather(x: Tensor, indices: Tensor, axis: Tensor) -> Tensor:
    return guards.gather(x, indices, integer(axis, "the axis"))


@converter("GatherNd")
def gather_nd(x: Tensor, indices: Tensor) -> Tensor:
    return gathering.gather_nd(x, indices)


@converter("GatherD")
def gather_elements(x: Tensor, axis: Tensor, indices: Tensor) -> Tensor:
    along = normalize_axis(integer(axis, "the axis"), x.rank)
    return gathering.gather_elements(x, indices, along)


@converter("OneHot")
def one_hot(
    indices: Tensor, depth: Tensor, on: Tensor, off: Tensor | None = None, *, axis: int
) -> Tensor:
    """With three inputs it is ONNX's: the last holds off and on, and an index may be negative."""
    (extent,) = counts(as_scalar(depth, "the depth"), "the depth")
    if off is None:
        pair = reshape(on, shape=(2,))
        off, on = (select(pair, 0, i, "the values") for i in range(2))
        is_negative = e.less(indices, number(0, indices.dtype))
        wrapped = e.add(indices, e.cast(from_known(extent, "int64"), dtype=indices.dtype))
        indices = e.where(is_negative, wrapped, indices)
    return gathering.one_hot(indices, extent, on, off, axis)


@converter("Where")
def where(condition: Tensor, a: Tensor | None = None, b: Tensor | None = None) -> Tensor:
    """With one input, it lists the set elements, one in each row."""
    if a is None:
        return transpose(non_zero(condition), order=(1, 0))
    if b is None:
        raise Error("it has 2 inputs; it must have 1 or 3")
    return e.where(e.cast(condition, dtype="bool"), *alike(a, b))


@converter("NonZero")
def non_zero(x: Tensor) -> Tensor:
    return e.cast(nonzero(x), dtype="int32")


@converter("Triu")
def upper_triangle(x: Tensor, k: Tensor | None = None) -> Tensor:
    return gathering.triangle(x, k, upper=True)


@converter("Tril")
def lower_triangle(x: Tensor, k: Tensor | None = None) -> Tensor:
    return gathering.triangle(x, k, upper=False)


@converter("ScatterNd")
def scatter_nd(indices: Tensor, updates: Tensor, shape: Tensor) -> Tensor:
    return scatter.scatter_nd(indices, updates, counts(shape, "the shape"))


def _register_update(kind: str, combiner: scatter.Combiner) -> None:
    @converter(kind)
    def update(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
        places = scatter.slice_places(indices, updates, x.shape)
        return scatter.place_slices(x, updates, *places, shape=x.shape, axis=0, combiner=combiner)


_register_update("ScatterNdUpdate", "last")
_register_update("TensorScatterAdd", "sum")


@converter("ScatterElements")
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int) -> Tensor:
    places = gathering.element_places(x, indices, normalize_axis(axis, x.rank))
    require_shape(updates, indices.shape, "the updates")
    return scatter.place_slices(x, updates, *places, shape=x.shape, axis=0, combiner="last")


@converter("SparseToDense")
def sparse_to_dense(indices: Tensor, shape: Tensor, values: Tensor, default: Tensor) -> Tensor:
    return scatter.sparse_to_dense(indices, counts(shape, "the shape"), values, default)
