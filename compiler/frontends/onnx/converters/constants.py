"""Tensors that come from attributes and extents, not from data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from onnx import TensorProto

from .....runtime.errors import Error
from .....schedules.symbolic import Expr, Extent, ceil_div, maximum
from ....graph import Tensor, constant
from ....ops import elementwise as e
from ....ops.arithmetic import affine
from ....ops.definition import extents, from_known, number
from ....ops.movement import arange, broadcast_to
from ....ops.reduction import widened
from ....ops.requirements import as_scalar
from ..operands import known_extents, known_number, known_shape, require_choice
from ..registry import converter, unsupported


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
    first, step = _bound(start, "start"), known_number(delta, "delta")
    offset = widened(as_scalar(start, "start"))
    positions = arange(length=_range_length(first, _bound(limit, "limit"), step))
    steps = affine(e.cast(positions, dtype=offset.dtype), step, 0)
    return e.cast(steps if first == 0 else e.add(steps, offset), dtype=start.dtype)


def _bound(tensor: Tensor, role: str) -> Any:
    """Return a number or an extent. A range of floats often ends at an extent that was cast."""
    node = tensor.made_by(e.cast)
    if node and node.inputs[0].made_by(extents) and tensor.dtype in ("float32", "float64"):
        tensor = node.inputs[0]
    return known_extents(as_scalar(tensor, role), role)[0]


def _range_length(first: Any, limit: Any, step: float) -> Extent:
    numbers = [value for value in (first, limit, step) if not isinstance(value, Expr)]
    found = f"the range is from {first} to {limit} by {step}"
    if step == 0 or not all(map(math.isfinite, numbers)):
        raise Error(f"{found}; all must be finite, and delta must not be 0")
    if any(value != int(value) for value in numbers):
        if len(numbers) < 3:
            raise unsupported(f"{found}; with a dynamic bound, the others must be whole numbers")
        return max(math.ceil((limit - first) / step), 0)
    first, limit = (value if isinstance(value, Expr) else int(value) for value in (first, limit))
    return maximum(ceil_div(limit - first if step > 0 else first - limit, abs(int(step))), 0)
