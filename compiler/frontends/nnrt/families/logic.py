"""Comparisons, logic, and choices by a condition."""

from __future__ import annotations

from typing import Annotated, TypeAlias

from .....ir.graph import Tensor
from ....ops import elementwise as e
from ....ops import gathering
from ..enums import Op
from ..operands import PLAIN_WHOLE, AnyData, Bools, Input, Numbers, Operand, tensor
from ..parameters import OutputQuant
from ..quantization import kept_or_requantized, requantized_in_float64
from ..registry import Family, builds

Truths: TypeAlias = Annotated[Operand, Input(PLAIN_WHOLE, shared=False)]


class Logic(Family):
    @builds(Op.EQUAL, quantized=requantized_in_float64)
    def equal(self, a: AnyData, b: AnyData) -> Tensor:
        """Return `a == b` as bool, with broadcasting."""
        return e.equal(tensor(a), tensor(b))

    @builds(Op.NOT_EQUAL, quantized=requantized_in_float64)
    def not_equal(self, a: AnyData, b: AnyData) -> Tensor:
        """Return `a != b` as bool, with broadcasting."""
        return e.logical_not(e.equal(tensor(a), tensor(b)))

    @builds(Op.LESS, quantized=requantized_in_float64)
    def less(self, a: Numbers, b: Numbers) -> Tensor:
        """Return `a < b` as bool, with broadcasting."""
        return e.less(tensor(a), tensor(b))

    @builds(Op.LESS_EQUAL, quantized=requantized_in_float64)
    def less_equal(self, a: Numbers, b: Numbers) -> Tensor:
        """Return `a <= b` as bool, with broadcasting."""
        return e.less_equal(tensor(a), tensor(b))

    @builds(Op.GREATER, quantized=requantized_in_float64)
    def greater(self, a: Numbers, b: Numbers) -> Tensor:
        """Return `a > b` as bool, with broadcasting."""
        return e.less(tensor(b), tensor(a))

    @builds(Op.GREATER_EQUAL, quantized=requantized_in_float64)
    def greater_equal(self, a: Numbers, b: Numbers) -> Tensor:
        """Return `a >= b` as bool, with broadcasting."""
        return e.less_equal(tensor(b), tensor(a))

    @builds(Op.LOGICAL_NOT)
    def logical_not(self, x: Truths) -> Tensor:
        """Return `not x` as bool. An integer is true unless it is 0."""
        return e.logical_not(_truth(x))

    @builds(Op.LOGICAL_AND)
    def logical_and(self, a: Truths, b: Truths) -> Tensor:
        """Return `a and b` as bool, with broadcasting. An integer is true unless it is 0."""
        return e.logical_and(_truth(a), _truth(b))

    @builds(Op.LOGICAL_OR)
    def logical_or(self, a: Truths, b: Truths) -> Tensor:
        """Return `a or b` as bool, with broadcasting. An integer is true unless it is 0."""
        return e.logical_or(_truth(a), _truth(b))

    @builds(Op.WHERE, quantized=kept_or_requantized)
    def where(
        self, condition: Bools, a: AnyData, b: AnyData, *, quant: OutputQuant = None
    ) -> Tensor:
        """Return `a` where `condition` holds and `b` elsewhere. All three broadcast."""
        return e.where(tensor(condition), tensor(a), tensor(b))

    @builds(Op.SELECT, quantized=kept_or_requantized)
    def select(
        self, condition: Bools, a: AnyData, b: AnyData, *, quant: OutputQuant = None
    ) -> Tensor:
        """Return `a` where `condition` holds and `b` elsewhere. `a` and `b` have one shape.

        `condition` has that shape too, or is one flag, or is a list that chooses along the first
        axis.
        """
        return gathering.select(tensor(condition), tensor(a), tensor(b))


def _truth(x: Operand) -> Tensor:
    return e.cast(tensor(x), dtype="bool")
