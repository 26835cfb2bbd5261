"""Declares one use of a user's operator, so that a `Recipe` can replay it like any other."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ....ir.graph import DTYPES, Tensor
from ....runtime.errors import Error
from ...ops.custom import Trace, apply_trace
from ..common.custom import CustomOperator
from .declaration import Declaration
from .operands import Input
from .quantization import refused
from .values import Value

_OPERANDS = {"operands": Input(DTYPES, shared=False, at_least=1)}


def declare_application(custom: CustomOperator, attributes: Mapping[str, Any]) -> Declaration:
    build = _Application(custom, attributes).build
    return Declaration(custom.name, build, _OPERANDS, {}, {}, {}, ("results...",), refused)


class _Application:
    """Keeps what the function did when it was applied: a variable that it reads may change."""

    def __init__(self, custom: CustomOperator, attributes: Mapping[str, Any]) -> None:
        self._custom, self._attributes = custom, attributes
        self._first: tuple[list[Tensor], Trace] | None = None

    def build(self, _: None, values: Sequence[Value]) -> tuple[Tensor, ...]:
        operands = [value.tensor for value in values]
        self._first = self._first or (operands, self._trace(operands))
        original, trace = self._first
        if [x.shape for x in operands] != [x.shape for x in original]:
            if repr(self._trace(original)) != repr(trace):
                raise Error(
                    "its function no longer does what it did when it was applied, so it cannot be "
                    "given other shapes; pass values that change as attributes"
                )
            trace = self._trace(operands)
        return apply_trace(trace, operands)

    def _trace(self, operands: Sequence[Tensor]) -> Trace:
        return self._custom.trace(operands, self._attributes)
