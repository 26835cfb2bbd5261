"""What converters ask of their operands: extents, values known at compile time, and choices."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ....ir.graph import FLOATS, Tensor
from ....ir.limits import MAX_PARTS, MAX_RUN_TIME_EXTENTS, past_limit
from ....ir.operator import known_value
from ....ir.symbolic import Extent, Shape, format_shape, maximum
from ....runtime.errors import Error, ReturnCode
from ...evaluate import constant_value, is_constant
from ...ops.requirements import as_scalar, non_negative
from .dynamic_shapes import (
    Unknown,
    elements_of,
    inputs_behind,
    is_from_data,
    named,
    read_as_extents,
)
from .unsupported import unsupported

_FIX_SHAPES = "fix the input extents that it comes from with --shape"


class RankFromInputError(Error):
    """The values of the graph inputs named in `inputs` decide a rank or an axis.

    No one library serves all such values. The model compiles once those inputs are constants.
    """

    def __init__(self, message: str, leaves: Sequence[Tensor] = ()) -> None:
        super().__init__(message, ReturnCode.UNSUPPORTED)
        self.inputs: tuple[str, ...] = ()
        self._leaves = leaves

    def name_inputs(self, inputs: Mapping[str, Tensor]) -> None:
        self.inputs = tuple(name for name, tensor in inputs.items() if tensor in self._leaves)
        self._leaves = ()
        listed = " and ".join(f'"{name}"' for name in self.inputs)
        if listed:
            self.args = (f"{self.args[0]}; store {listed} in the model as a constant",)


def known_axes(tensor: Tensor, role: str = "axes") -> list[int]:
    """Return the elements of an operand that decides a rank or an axis."""
    if tensor.size == 0:
        return []
    if leaves := inputs_behind(tensor):
        problem = "depends on the data of an input, but ranks and axes are fixed at compile time"
        raise RankFromInputError(f"{role} {problem}", leaves)
    return known_numbers(tensor, role)


def known_axis(tensor: Tensor, role: str = "axis") -> int:
    return known_axes(as_scalar(tensor, role), role)[0]


def known_extents(tensor: Tensor, role: str) -> list[Extent]:
    """Return an operand's elements, as numbers or as extents, which data may decide.

    One that only the run can tell may have any sign. A float among those is cast to int64.
    """
    _check_length(tensor, role)
    if (value := known_value(tensor)) is not None:
        return list(value.ravel().tolist())
    if tensor.dtype in FLOATS and is_constant(tensor):
        return known_numbers(tensor, role)
    if not all(isinstance(extent, int) for extent in tensor.shape):
        problem = f"{role} is {tensor}, but its length must be fixed, as ranks are; {_FIX_SHAPES}"
        raise RankFromInputError(problem, inputs_behind(tensor))
    return [
        read_as_extents(x.tensor, "value")[x.position] if isinstance(x, Unknown) else x
        for x in elements_of(tensor)
    ]


def known_numbers(tensor: Tensor, role: str) -> list[Any]:
    """Return the elements of an operand that must be constant."""
    _check_length(tensor, role)
    value = constant_value(tensor)
    if value is not None:
        return list(value.ravel().tolist())
    if inputs_behind(tensor):
        raise unsupported(f"{role} depends on the data of an input; it must be a constant")
    raise unsupported(f"{role} depends on a dynamic extent; {_FIX_SHAPES}")


def known_number(tensor: Tensor, role: str) -> Any:
    return known_numbers(as_scalar(tensor, role), role)[0]


def known_shape(tensor: Tensor, role: str) -> Shape:
    """As `known_extents`, for elements that must not be negative."""
    values = non_negative(tuple(known_extents(tensor, role)), role)
    plain = iter(named([maximum(n, 0) for n in values if is_from_data(n)], "extent"))
    return tuple(next(plain) if is_from_data(n) else n for n in values)


def known_count(tensor: Tensor, role: str) -> Extent:
    return known_shape(as_scalar(tensor, role), role)[0]


def known_flag(tensor: Tensor, role: str) -> Extent:
    """Return a bool as 0 or 1."""
    (flag,) = elements_of(as_scalar(tensor, role))
    if isinstance(flag, Unknown):
        return read_as_extents(flag.tensor, "flag", signed=False)[flag.position]
    return flag


def require_choice(value: str | int, choices: Collection[str | int], name: str) -> None:
    if value not in choices:
        raise unsupported(f"{name} is {value!r}; it must be {' or '.join(map(repr, choices))}")


def exactly(count: int, values: Sequence[Extent], role: str) -> Shape:
    if len(values) != count:
        raise Error(f"{role} is {format_shape(values)}; it must hold {count} numbers")
    return tuple(values)


def _check_length(operand: Tensor, role: str) -> None:
    """A model can declare any length, and each element becomes a Python object."""
    limit = MAX_RUN_TIME_EXTENTS if operand.data is None else MAX_PARTS
    if isinstance(operand.size, int) and operand.size > limit:
        raise past_limit(f"the length of {role} is {operand.size:,}", limit, "use fewer numbers")
