"""How a builder declares an operand, `x: Annotated[Operand, Input(FLOATS)]`, and reads it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, TypeAlias

from numpy.typing import ArrayLike, NDArray

from ....ir.graph import DTYPES, FLOATS, NUMBERS, Tensor
from ....ir.operator import known_value
from ....ir.symbolic import Extent, Shape, format_shape
from ....runtime.errors import Error
from ..common.operands import known_extents
from .values import QuantParam, Value

# What a user may pass. By the time that a builder runs, it is a `Value`.
Operand: TypeAlias = Value | ArrayLike | Extent | Sequence[Extent]


@dataclass(frozen=True, eq=False)
class Input:
    """An operand. It is optional if its default is None.

    The `shared` operands of an operator have one dtype. A `const` one must be known when the
    model is built. With `at_least`, it is a sequence of that many operands or more.
    """

    dtypes: tuple[str, ...]
    _: KW_ONLY
    shared: bool = True
    const: bool = False
    at_least: int | None = None


INDEX_DTYPES = ("int32", "int64")
# Whole numbers that stand for themselves. Narrower integers usually stand for quantised reals.
PLAIN_WHOLE = ("bool", *INDEX_DTYPES)

AnyData: TypeAlias = Annotated[Operand, Input(DTYPES)]
Numbers: TypeAlias = Annotated[Operand, Input(NUMBERS)]
Floats: TypeAlias = Annotated[Operand, Input(FLOATS)]
Bools: TypeAlias = Annotated[Operand, Input(("bool",), shared=False)]
Indices: TypeAlias = Annotated[Operand, Input(INDEX_DTYPES, shared=False)]
ConstIndices: TypeAlias = Annotated[Operand, Input(INDEX_DTYPES, shared=False, const=True)]


def tensor(operand: Operand) -> Tensor:
    """Return an operand as the core operators take it."""
    assert isinstance(operand, Value)
    return operand.tensor


def quant_of(operand: Operand) -> QuantParam | None:
    assert isinstance(operand, Value)
    return operand.quant


def known(operand: Operand) -> NDArray[Any]:
    """Return the elements of a `const` operand. Those that come from SHAPE may be dynamic."""
    array = known_value(tensor(operand))
    assert array is not None
    return array


def extents(operand: Operand, name: str) -> Shape:
    """Return a `const` operand that is a list of ints and dynamic extents."""
    x = tensor(operand)
    if x.rank > 1:
        raise Error(f"input {name} has shape {format_shape(x.shape)}; it must be a flat list")
    return tuple(known_extents(x, f"input {name}"))


def integers(operand: Operand, name: str) -> tuple[int, ...]:
    """Return a `const` operand that is a list of ints."""
    values = extents(operand, name)
    fixed = tuple(value for value in values if isinstance(value, int))
    if len(fixed) < len(values):
        raise Error(f"input {name} is {format_shape(values)}; it must not hold a dynamic extent")
    return fixed


def integer(operand: Operand, name: str) -> int:
    """Return a `const` operand that is one int."""
    values = integers(operand, name)
    if len(values) != 1:
        raise Error(f"input {name} is {format_shape(values)}; it must hold one value")
    return values[0]
