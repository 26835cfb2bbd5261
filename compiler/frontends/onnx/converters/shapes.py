"""Operators that rearrange, repeat, join or pad a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from .....ir.checks import require_at_most, shape_text
from .....ir.graph import Tensor
from .....ir.operator import normalize_axes, normalize_axis, number
from .....ir.symbolic import (
    Extent,
    Shape,
    at_most,
    format_shape,
    is_negative,
    maximum,
    minimum,
    product,
)
from .....runtime.errors import Error
from ....ops import arranging, blocks, movement
from ....ops import elementwise as e
from ....ops.broadcasting import stretch, stretched_shapes
from ....ops.movement import PadMode, broadcast_to, expand_dims, narrow, reshape, transpose
from ....ops.requirements import as_scalar
from ...common.dynamic_shapes import is_from_data, named
from ...common.operands import known_axes, known_extents, known_shape, require_choice
from ..ranks import TwoRanksError, as_assumed
from ..registry import converter


@converter("Reshape")
def reshape_to(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    wanted = tuple(known_extents(shape, "the shape"))
    if any(map(_may_be_special, wanted)):
        return reshape(x, shape=_shape_at_run_time(x, wanted, zero_copies=not allowzero))
    if allowzero and 0 in wanted and -1 in wanted:
        raise Error(f"the shape is {format_shape(wanted)}; with allowzero, -1 cannot go with 0")
    return reshape(x, shape=movement.resolve_shape(x, wanted, zero_copies=not allowzero))


def _may_be_special(value: Extent) -> bool:
    return is_from_data(value) and not at_most(0, value)


def _shape_at_run_time(x: Tensor, wanted: Shape, zero_copies: bool) -> Shape:
    """As `resolve_shape`, where only the run can tell which extents are 0 or -1."""
    found = ("the shape is ", *shape_text(wanted))
    inferred = [is_negative(n) for n in wanted]
    message = (*found, "; it may hold one -1 and no other negative extent")
    require_at_most(sum(inferred), 1, *message)
    given = []
    for axis, n in enumerate(wanted):
        require_at_most(-1, n, *message)
        size = maximum(n, -n)  # so 1 for the extent that is inferred
        copies = 1 - minimum(size, 1) if zero_copies and (n == 0 or _may_be_special(n)) else 0
        if axis >= x.rank:
            remedy = f"; a 0 copies an extent, and the input has only {x.rank}"
            require_at_most(copies, 0, *found, remedy)
        given.append(size + copies * x.shape[axis] if axis < x.rank else size)
    sizes = named(given, "extent")
    require_at_most(sum(inferred), product(sizes), *found, "; -1 cannot go with an extent of 0")
    rest = x.size // product(sizes)
    return named([n + flag * (rest - 1) for n, flag in zip(sizes, inferred, strict=True)], "extent")


@converter("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return arranging.flatten(x, axis)


@converter("Squeeze")
def squeeze(x: Tensor, axes_input: Tensor | None = None, *, axes: Sequence[int] = ()) -> Tensor:
    if axes_input is not None:
        axes = known_axes(axes_input)
    return movement.squeeze(x, axes or [axis for axis in range(x.rank) if _is_one(x, axis)])


def _is_one(x: Tensor, axis: int) -> bool:
    extent = x.shape[axis]
    is_one = as_assumed(minimum(extent, 1) * is_negative(extent - 2))
    if isinstance(is_one, int):
        return bool(is_one)
    found = (f"axis {axis} has extent ", extent, "; with no axes given, it must ")
    demands = (*found, "not be 1"), (*found, "be 1")
    message = f"axis {axis} of {x} may be 1"
    raise TwoRanksError(message, (), is_one, demands, usual=0, squeezed=extent)


@converter("Unsqueeze")
def unsqueeze(x: Tensor, axes_input: Tensor | None = None, *, axes: Sequence[int] = ()) -> Tensor:
    return expand_dims(x, known_axes(axes_input) if axes_input else axes)


@converter("Transpose")
def permute(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return transpose(x, order=tuple(reversed(range(x.rank)) if perm is None else perm))


@converter("Concat")
def concat(*xs: Tensor, axis: int) -> Tensor:
    return movement.concat(*xs, axis=normalize_axis(axis, xs[0].rank))


@converter("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    own, wanted = stretched_shapes([x.shape, known_shape(shape, "the shape")])
    return broadcast_to(stretch(x, shape=own), shape=e.broadcast_shapes(own, wanted))


@converter("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    counts = known_shape(repeats, "repeats")
    if len(counts) != x.rank:
        raise Error(
            f"repeats is {format_shape(counts)}; it must have a number for each axis of {x}"
        )
    return arranging.tile(x, counts)


@converter("Pad")
def pad_by_attributes(
    x: Tensor, *, pads: Sequence[int], mode: str = "constant", value: float = 0.0
) -> Tensor:
    return _pad(x, pads, range(x.rank), mode, value)


@converter("Pad", since=11)
def pad(
    x: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    amounts = known_extents(pads, "pads")
    along = normalize_axes(known_axes(axes), x.rank, "axes") if axes else range(x.rank)
    if value is None or value.size == 0 or mode != "constant":
        return _pad(x, amounts, along, mode, 0)
    fill = as_scalar(value, "constant_value")
    if fill.data is not None:
        return _pad(x, amounts, along, mode, fill.data.item())
    inside = _pad(broadcast_to(number(True, "bool"), shape=x.shape), amounts, along, mode, False)
    return e.where(inside, _pad(x, amounts, along, mode, 0), fill)


def _pad(x: Tensor, pads: Sequence[Extent], axes: Sequence[int], mode: str, value: float) -> Tensor:
    """A negative amount crops, and does so before any padding."""
    require_choice(mode, ("constant", "reflect", "edge", "wrap"), "mode")
    if len(pads) != 2 * len(axes):
        raise Error(f"pads is {format_shape(pads)}; it must hold {2 * len(axes)} numbers")
    before: list[Extent] = [0] * x.rank
    after: list[Extent] = [0] * x.rank
    for axis, low, high in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        before[axis], after[axis] = maximum(low, 0), maximum(high, 0)
        start, extent = before[axis] - low, x.shape[axis]
        cropped = start + after[axis] - high
        message = ("pads removes ", cropped, f" elements of axis {axis}; it has only ", extent)
        require_at_most(cropped, extent, *message)
        parts = (before[axis], after[axis], start, extent - cropped)
        before[axis], after[axis], *window = named(parts, "pad") if is_from_data(*parts) else parts
        x = narrow(x, axis, window[0], window[1])
    return movement.pad(
        x, before=tuple(before), after=tuple(after), mode=cast(PadMode, mode), value=value
    )


@converter("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    require_choice(mode, ("DCR", "CRD"), "mode")
    return blocks.depth_to_space(x, blocksize, mode, "NCHW")


@converter("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    require_choice(mode, ("DCR", "CRD"), "mode")
    return blocks.space_to_depth(x, blocksize, mode, "NCHW")
