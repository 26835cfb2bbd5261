"""How a builder declares a parameter: `axis: Annotated[int, Parameter("int64")] = 0`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import Enum, IntEnum
from typing import Annotated, Any, TypeAlias

from ....ir.symbolic import Shape, format_shape
from ....runtime.errors import Error, ReturnCode
from .arrays import to_array
from .enums import FuseType
from .values import QuantParam


@dataclass(frozen=True)
class Condition:
    """What each number of a parameter must be. `text` follows the words "must be"."""

    text: str
    holds: Callable[[Any], bool]


def at_least(low: float) -> Condition:
    return Condition(f"at least {low}", lambda value: value >= low)


def between(low: float, high: float) -> Condition:
    return Condition(f"from {low} to {high}", lambda value: low <= value <= high)


def one_of(*choices: int) -> Condition:
    *others, last = (f"{int(c)} ({c.name})" if isinstance(c, IntEnum) else str(c) for c in choices)
    return Condition(f"{', '.join(others)} or {last}" if others else last, choices.__contains__)


@dataclass(frozen=True)
class Guess:
    """The value of a parameter that was left out, and a warning if another may have been meant."""

    value: int
    doubt: str = ""


@dataclass(frozen=True, eq=False)
class Parameter:
    """A builder gets a Python number, or nested tuples of `shape`, in which -1 is any length.

    Breaking `allowed` is INVALID_PARAMETER, and breaking `supported` is UNSUPPORTED. `excludes`
    names a parameter that must not be given with this one. A builder that must know whether a
    parameter was given has None as its default, and states NNRt's default in `when_absent`.

    `also_as` names another parameter: a tensor of that one's kind and this one's dtype stands for
    this one. `guess` replaces the default, given the shape of the first operand and, in a `Model`,
    the one declared for the first output.
    """

    dtype: str
    allowed: Condition | None = None
    _: KW_ONLY
    shape: tuple[int, ...] = ()
    supported: Condition | None = None
    excludes: str | None = None
    when_absent: Any = None
    also_as: str | None = None
    guess: Callable[[Shape, Shape | None], Guess] | None = None

    def read(self, keyword: str, given: Any) -> Any:
        """Check a value, and return it as a builder gets it."""
        role = f"parameter {keyword}"
        array = to_array(given, self.dtype, role)
        if array.dtype == object:
            raise Error(f"{role} is {given}; it must not hold a dynamic extent")
        if self.shape == (-1,):
            fits, wanted = array.ndim <= 1, "a flat list"
        elif self.shape:
            fits = array.size == math.prod(self.shape) and array.squeeze().ndim <= len(self.shape)
            wanted = f"values of shape {format_shape(self.shape)}"
        else:
            fits, wanted = array.size == 1, "one value"
        if not fits:
            raise Error(f"{role} has shape {format_shape(array.shape)}; it must hold {wanted}")
        value = array.reshape(self.shape).tolist()
        for condition, code in (
            (self.allowed, ReturnCode.INVALID_PARAMETER),
            (self.supported, ReturnCode.UNSUPPORTED),
        ):
            if condition and not all(map(condition.holds, array.ravel().tolist())):
                refusal = ", which is not supported" if code == ReturnCode.UNSUPPORTED else ""
                subject = "each value" if self.shape else "it"
                raise Error(f"{role} is {value}{refusal}; {subject} must be {condition.text}", code)
        return _frozen(value)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


class FromOutputs(Enum):
    """Marks a keyword that `Model` fills in from the output tensors, and a `Builder` user gives."""

    QUANT = "the first output's quantisation"
    COUNT = "the number of outputs"  # may also mark a parameter, which is filled in when it is 0


OutputQuant: TypeAlias = Annotated[QuantParam | None, FromOutputs.QUANT]
OutputCount: TypeAlias = Annotated[int | None, FromOutputs.COUNT]

Flag: TypeAlias = Annotated[bool, Parameter("bool")]
Int: TypeAlias = Annotated[int, Parameter("int64")]
IntList: TypeAlias = Annotated[Sequence[int], Parameter("int64", shape=(-1,))]
Float: TypeAlias = Annotated[float, Parameter("float32")]
Activation: TypeAlias = Annotated[int, Parameter("int8", one_of(*FuseType))]
