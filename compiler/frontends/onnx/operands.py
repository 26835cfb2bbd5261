"""What converters ask of their operands: values known at compile time, and choices."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ....runtime.errors import Error, ReturnCode
from ....schedules.symbolic import Extent, Shape
from ...graph import Tensor, ancestors
from ...ops.definition import extents, known_value
from ...ops.requirements import as_scalar, non_negative
from ...passes.folding import constant_value
from .registry import unsupported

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
    if leaves := _unknown_leaves(tensor):
        problem = "depends on the data of an input, but ranks and axes are fixed at compile time"
        raise RankFromInputError(f"{role} {problem}", leaves)
    return known_numbers(tensor, role)


def known_axis(tensor: Tensor, role: str = "axis") -> int:
    return known_axes(as_scalar(tensor, role), role)[0]


def known_extents(tensor: Tensor, role: str) -> list[Extent]:
    """Return the elements of an operand that must be constant or follow from the input shapes."""
    value = known_value(tensor)
    if value is None:
        _require_constant(tensor, role)
        value = constant_value(tensor)
    if value is None:
        raise unsupported(f"{role} cannot be computed at compile time; store it as a constant")
    return list(value.ravel().tolist())


def known_numbers(tensor: Tensor, role: str) -> list[Any]:
    """Return the elements of an operand that must be constant."""
    if tensor.made_by(extents):
        raise unsupported(f"{role} depends on a dynamic extent; {_FIX_SHAPES}")
    return known_extents(tensor, role)


def known_number(tensor: Tensor, role: str) -> Any:
    return known_numbers(as_scalar(tensor, role), role)[0]


def known_shape(tensor: Tensor, role: str) -> Shape:
    return non_negative(tuple(known_extents(tensor, role)), role)


def _unknown_leaves(tensor: Tensor) -> list[Tensor]:
    tensors = [tensor, *(operand for node in ancestors([tensor]) for operand in node.inputs)]
    return [leaf for leaf in tensors if leaf.node is None and leaf.data is None]


def _require_constant(tensor: Tensor, role: str) -> None:
    nodes = ancestors([tensor])
    leaves = [tensor, *(operand for node in nodes for operand in node.inputs)]
    if any(leaf.node is None and leaf.data is None for leaf in leaves):
        raise unsupported(
            f"{role} depends on the data of an input; it must be a constant, or follow from the "
            "inputs' shapes"
        )
    is_dynamic = (not isinstance(n, int) for leaf in leaves for n in leaf.shape)
    if any(node.operator is extents for node in nodes) or any(is_dynamic):
        raise unsupported(
            f"{role} comes from a dynamic extent by more than integer arithmetic; {_FIX_SHAPES}"
        )


def require_choice(value: str | int, choices: Collection[str | int], name: str) -> None:
    if value not in choices:
        raise unsupported(f"{name} is {value!r}; it must be {' or '.join(map(repr, choices))}")
