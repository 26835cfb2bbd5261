"""Operators that read shapes, make tensors from them, or arrange data in new ones."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .....ir.graph import Tensor
from .....ir.operator import from_known, normalize_axes, normalize_axis, number
from .....ir.symbolic import Shape
from ....ops import arranging, movement
from ....ops import elementwise as e
from ....ops.broadcasting import stretched_shapes, stretched_to
from ....ops.requirements import as_scalar, require_shape
from ...common.indices import counts, extents, integer, integers
from ...common.operands import exactly
from ...common.ranges import arithmetic_range
from ..model import Entry, damaged
from ..registry import Takes, converter
from ..values import Value


@converter("SHAPE", takes=Takes.STORED)
def shape(x: Tensor, *, outputs: Sequence[Entry]) -> Tensor:
    is_wide = outputs[0].dtype == "int64"
    return from_known(x.shape, "int64") if is_wide else arranging.shape_as_int32(x)


@converter("RANK", takes=Takes.STORED)
def rank(x: Tensor) -> Tensor:
    return from_known(x.rank, "int32")


@converter("FILL", takes=Takes.LEVELS)
def fill(shape: Tensor, value: Tensor) -> Tensor:
    return broadcast_to(as_scalar(value, "the value"), shape)


@converter("ZEROS_LIKE")
def zeros_like(x: Tensor) -> Tensor:
    return movement.broadcast_to(number(0, x.dtype), shape=x.shape)


converter("RANGE")(arithmetic_range)


@converter("RESHAPE", takes=Takes.LEVELS)
def reshape(x: Tensor, shape: Tensor | None = None, *, new_shape: Shape = ()) -> Tensor:
    if shape and shape.rank == 1:
        wanted = extents(shape, "the shape")
    else:  # old converters give it as an option, in which [0] is a scalar's
        wanted = () if new_shape == (0,) else new_shape
    return movement.reshape(x, shape=movement.resolve_shape(x, wanted, zero_copies=False))


@converter("EXPAND_DIMS", takes=Takes.LEVELS)
def expand_dims(x: Tensor, axis: Tensor) -> Tensor:
    return movement.expand_dims(x, [integer(axis, "the axis")])


@converter("SQUEEZE", takes=Takes.LEVELS)
def squeeze(x: Tensor, *, squeeze_dims: Sequence[int] = ()) -> Tensor:
    axes = {normalize_axis(axis, x.rank) for axis in squeeze_dims}
    return movement.squeeze(x, sorted(axes)) if axes else arranging.squeeze_all(x)


@converter("TRANSPOSE", takes=Takes.LEVELS)
def transpose(x: Tensor, order: Tensor) -> Tensor:
    axes = normalize_axes(integers(order, "the order"), x.rank, "the order")
    return movement.transpose(x, order=axes)


@converter("BROADCAST_TO", takes=Takes.LEVELS)
def broadcast_to(x: Tensor, shape: Tensor) -> Tensor:
    wanted = counts(shape, "the shape")
    return movement.broadcast_to(stretched_to(x, wanted, "the input"), shape=wanted)


@converter("BROADCAST_ARGS")
def broadcast_args(a: Tensor, b: Tensor) -> Tensor:
    shapes = stretched_shapes([extents(a, "a shape"), extents(b, "a shape")])
    return from_known(e.broadcast_shapes(*shapes), a.dtype)


@converter("TILE", takes=Takes.LEVELS)
def tile(x: Tensor, multiples: Tensor) -> Tensor:
    return arranging.tile(x, counts(multiples, "multiples"))


@converter("REVERSE_V2", takes=Takes.LEVELS)
def reverse(x: Tensor, axes: Tensor) -> Tensor:
    for axis in normalize_axes(integers(axes, "the axes"), x.rank):
        x = movement.slice_axis(x, axis, None, None, -1)
    return x


@converter("CONCATENATION", takes=Takes.LEVELS)
def concatenation(*xs: Tensor, axis: int = 0) -> Tensor:
    return movement.concat(*xs, axis=normalize_axis(axis, xs[0].rank))


@converter("PACK", takes=Takes.LEVELS)
def pack(*xs: Tensor, axis: int = 0) -> Tensor:
    return movement.stack(xs, axis)


@converter("UNPACK", takes=Takes.LEVELS)
def unpack(x: Tensor, *, axis: int = 0, outputs: Sequence[Entry]) -> list[Tensor]:
    axis = normalize_axis(axis, x.rank)
    parts = arranging.split(x, axis, (1,) * len(outputs), "the outputs")
    return [movement.squeeze(part, [axis]) for part in parts]


@converter("SPLIT", takes=Takes.LEVELS)
def split(axis: Tensor, x: Tensor, *, outputs: Sequence[Entry]) -> list[Tensor]:
    if not outputs:
        raise damaged("it has no outputs")
    along = normalize_axis(integer(axis, "the axis"), x.rank)
    return arranging.split_evenly(x, along, len(outputs))


@converter("SPLIT_V", takes=Takes.LEVELS)
def split_v(x: Tensor, sizes: Tensor, axis: Tensor) -> list[Tensor]:
    along = normalize_axis(integer(axis, "the axis"), x.rank)
    parts = list(extents(sizes, "the sizes"))
    if parts.count(-1) == 1:
        parts[parts.index(-1)] = x.shape[along] - sum(parts) - 1
    return arranging.split(x, along, tuple(parts))


def pad_levels(x: Value, margins: Shape, filler: Value | None = None) -> Tensor:
    """Pad with `filler`, or else with zeros. `margins` has a pair of numbers for each axis."""
    margins = exactly(2 * x.tensor.rank, margins, "the paddings")

    def pad(tensor: Tensor, value: float) -> Tensor:
        before, after = margins[::2], margins[1::2]
        return movement.pad(tensor, before=before, after=after, mode="constant", value=value)

    value = as_scalar(filler.levels if filler else x.zero, "the value to pad with")
    if value.data is not None:
        return pad(x.levels, value.data.item())
    inside = pad(movement.broadcast_to(number(True, "bool"), shape=x.tensor.shape), False)
    return e.where(inside, pad(x.levels, 0), value)


@converter("PAD", "PADV2", takes=Takes.VALUES)
def pad(
    x: Value, paddings: Value, filler: Value | None = None, *, outputs: Sequence[Entry]
) -> Value:
    return Value.of_levels(
        pad_levels(x, counts(paddings.tensor, "the paddings"), filler), outputs[0]
    )


@converter("MIRROR_PAD", takes=Takes.LEVELS)
def mirror_pad(x: Tensor, paddings: Tensor, *, mode: int = 0) -> Tensor:
    if mode not in (0, 1):
        raise damaged(f"the mode is number {mode}, which is neither REFLECT nor SYMMETRIC")
    require_shape(paddings, (x.rank, 2), "the paddings")
    margins = counts(paddings, "the paddings")
    mirror: movement.PadMode = "symmetric" if mode else "reflect"
    zero = np.zeros((), x.dtype).item()
    return movement.pad(x, before=margins[::2], after=margins[1::2], mode=mirror, value=zero)
