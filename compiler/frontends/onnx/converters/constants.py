"""Tensors that come from attributes and extents, not from data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from onnx import TensorProto

from .....ir.checks import require_at_most
from .....ir.graph import FLOATS, Tensor, constant
from .....ir.operator import extents, from_known, number
from .....ir.symbolic import Expr, Extent, ceil_div, is_negative, maximum
from .....runtime.errors import Error
from ....evaluate import is_constant
from ....ops import elementwise as e
from ....ops.movement import BEYOND_ANY_EXTENT, arange, broadcast_to
from ....ops.reduction import widened
from ....ops.requirements import as_scalar
from ...common.dynamic_shapes import is_from_data, named, read_as_extents
from ...common.operands import known_extents, known_shape, require_choice
from ..registry import converter

_RANGE_RULE = "; start, limit and delta must be finite, and delta must not be 0"


@converter("Constant")
def stored_constant(
    *,
    value: Tensor | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Tensor:
    given = [value] if value else []
    given += [constant(v, "float32") for v in (value_float, value_floats) if v is not None]
    given += [constant(v, "int64") for v in (value_int, value_ints) if v is not None]
    if len(given) != 1:
        raise Error(f"it has {len(given)} values among its attributes; it must have one")
    return given[0]


@converter("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    fill = as_scalar(value, "value") if value else number(0, "float32")
    return broadcast_to(fill, shape=known_shape(shape, "the shape"))


@converter("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return from_known(x.shape[start:end], "int64")


@converter("Size")
def size_of(x: Tensor) -> Tensor:
    return from_known(x.size, "int64")


@converter("Range")
def number_range(
    start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = TensorProto.FLOAT
) -> Tensor:
    if start.dtype == "float16":
        require_choice(stash_type, [TensorProto.FLOAT], "stash_type")
    roles = {"start": start, "limit": limit, "delta": delta}
    scalars = [as_scalar(tensor, role) for role, tensor in roles.items()]
    first, last, step = map(_bound, scalars, roles)
    offset, end, stride = map(widened, scalars)
    length = None if None in (first, last, step) else _range_length(first, last, step)
    if length is None:
        length = _measured_length(offset, end, stride)
    positions = e.cast(arange(length=length), dtype=offset.dtype)
    steps = positions if step == 1 else e.multiply(positions, stride)
    return e.cast(steps if first == 0 else e.add(steps, offset), dtype=start.dtype)


def _bound(tensor: Tensor, role: str) -> Any:
    """Return a number, an extent, or None for a float that only the run can tell.

    A range of floats often ends at an extent that was cast.
    """
    node = tensor.made_by(e.cast)
    if node and node.inputs[0].made_by(extents) and tensor.dtype in ("float32", "float64"):
        tensor = node.inputs[0]
    if tensor.dtype in FLOATS and not is_constant(tensor):
        return None
    return known_extents(tensor, role)[0]


def _range_length(first: Any, limit: Any, step: Any) -> Extent | None:
    """Return None if it takes more than integer arithmetic on extents."""
    numbers = [value for value in (first, limit, step) if not isinstance(value, Expr)]
    if step == 0 or not all(map(math.isfinite, numbers)):
        raise Error(f"the range is from {first} to {limit} by {step}{_RANGE_RULE}")
    if any(value != int(value) for value in numbers):
        return max(math.ceil((limit - first) / step), 0) if len(numbers) == 3 else None
    first, limit, step = (x if isinstance(x, Expr) else int(x) for x in (first, limit, step))
    stride = maximum(step, -step)
    require_at_most(1, stride, "delta is 0; it must be positive or negative")
    length = maximum(ceil_div((limit - first) * (1 - 2 * is_negative(step)), stride), 0)
    return named([length], "length")[0] if is_from_data(length) else length


def _measured_length(start: Tensor, limit: Tensor, delta: Tensor) -> Extent:
    wide = [e.cast(x, dtype="float64") for x in (e.subtract(limit, start), delta)]
    count = e.ceil(e.quotient(*wide))
    is_sound = e.less(e.absolute(count), number(BEYOND_ANY_EXTENT, "float64"))
    count = e.where(is_sound, e.maximum(count, number(0, "float64")), number(-1, "float64"))
    (length,) = read_as_extents(count, "value")
    require_at_most(0, length, f"the range has no end{_RANGE_RULE}")
    return named([maximum(length, 0)], "length")[0]
