"""What converters ask of their operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from ....ir.graph import Tensor
from ....ir.operator import known_value, require_dtype
from ....ir.symbolic import Extent, Shape, format_shape, maximum
from ....runtime.errors import Error
from ...evaluate import constant_value
from ...ops.requirements import as_scalar, non_negative
from ..common.dynamic_shapes import Unknown, elements_of, is_measured, measure, named
from ..common.lists import check_length
from .model import unsupported

_INDEX_DTYPES = ("int32", "int64")


def known(tensor: Tensor, role: str) -> NDArray[Any]:
    """Return the elements of an operand that must be constant or follow from the input shapes."""
    check_length(tensor, role)
    value = known_value(tensor)
    if value is None:
        value = constant_value(tensor)
    if value is None:
        raise unsupported(
            f"{role} is not known until the run; it must be a constant or follow from the inputs' "
            "shapes, which --shape can fix"
        )
    return value


def extents(tensor: Tensor, role: str) -> Shape:
    """Return an operand's elements. Those that data decides are read in the run."""
    require_dtype(tensor, _INDEX_DTYPES, role)
    check_length(tensor, role)
    if known_value(tensor) is not None or not isinstance(tensor.size, int):
        return tuple(known(tensor, role).ravel().tolist())
    return tuple(
        measure(x.tensor, "value")[x.position] if isinstance(x, Unknown) else x
        for x in elements_of(tensor)
    )


def counts(tensor: Tensor, role: str) -> Shape:
    """As `extents`, for elements that must not be negative."""
    values = non_negative(extents(tensor, role), role)
    return tuple(named([maximum(n, 0)], "extent")[0] if is_measured(n) else n for n in values)


def integers(tensor: Tensor, role: str) -> tuple[int, ...]:
    require_dtype(tensor, _INDEX_DTYPES, role)
    values = known(tensor, role).ravel().tolist()
    fixed = tuple(value for value in values if isinstance(value, int))
    if len(fixed) < len(values):
        raise unsupported(f"{role} is {format_shape(values)}; fix its extents with --shape")
    return fixed


def integer(tensor: Tensor, role: str) -> int:
    return integers(as_scalar(tensor, role), role)[0]


def exactly(count: int, values: Sequence[Extent], role: str) -> Shape:
    if len(values) != count:
        raise Error(f"{role} is {format_shape(values)}; it must hold {count} numbers")
    return tuple(values)
