"""Arithmetic on extents, as the straight-line table that a library evaluates at resize."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import NamedTuple, TypeAlias

from ...ir.symbolic import Atom, Expr, Extent, Symbol
from ...runtime.description import FUNCTIONS
from ...runtime.errors import Error, InternalError

INT64_MAX = 2**63 - 1


class Variable(NamedTuple):
    """A symbol or a row's result, numbered in that order."""

    number: int


Value: TypeAlias = int | Variable


class Formulas:
    """Folds what is constant, and computes nothing twice."""

    def __init__(self, symbols: Sequence[Symbol]) -> None:
        self._symbols = {symbol: Variable(number) for number, symbol in enumerate(symbols)}
        self._expressions: dict[Expr, Value] = {}
        self.rows: dict[tuple[str, Value, Value], Variable] = {}
        self._numbered: list[tuple[str, Value, Value]] = []

    @property
    def symbol_count(self) -> int:
        return len(self._symbols)

    def value(self, extent: Extent) -> Value:
        if not isinstance(extent, Expr):
            return _checked(int(extent))
        if extent not in self._expressions:
            terms = (
                self.combine("mul", map(self._atom, monomial), _checked(int(coefficient)))
                for monomial, coefficient in extent.terms
            )
            self._expressions[extent] = self.combine("add", terms, 0)
        return self._expressions[extent]

    def apply(self, function: str, left: Value, right: Value) -> Value:
        if isinstance(left, int) and isinstance(right, int):
            return _checked(FUNCTIONS[function](left, right))
        if (function, left) in (("add", 0), ("mul", 1)):
            return right
        if function in ("min", "max") and left == right:
            return left
        if (row := (function, left, right)) not in self.rows:
            self.rows[row] = Variable(len(self._symbols) + len(self.rows))
            self._numbered.append(row)
        return self.rows[row]

    def combine(self, function: str, values: Iterable[Value], first: int) -> Value:
        start: Value = first
        return reduce(lambda left, right: self.apply(function, left, right), values, start)

    def needed_for(self, values: Iterable[Value]) -> list[tuple[str, Value, Value, Variable]]:
        """Return the rows that compute some values, in order, each with its result."""
        rows, found, pending = self._numbered, set(), list(values)
        while pending:
            value = pending.pop()
            if isinstance(value, Variable) and value.number >= self.symbol_count:
                if value not in found:
                    pending += rows[value.number - self.symbol_count][1:]
                found.add(value)
        return [(*rows[value.number - self.symbol_count], value) for value in sorted(found)]

    def _atom(self, atom: Atom) -> Value:
        if not isinstance(atom, Symbol):
            return self.apply(atom.function, self.value(atom.left), self.value(atom.right))
        if atom not in self._symbols:
            raise InternalError(f"the program uses the extent {atom}, which is not in its symbols")
        return self._symbols[atom]


def _checked(number: int) -> int:
    if abs(number) > INT64_MAX:
        raise Error(f"the model needs a size of {number}, which overflows 64 bits")
    return number
