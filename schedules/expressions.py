"""Translation between our extents and TVM's expressions."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

from tvm import tirx

from . import symbolic
from .symbolic import Apply, Atom, Extent, Symbol

# TVM's Python classes carry no usable types; these names say what is meant.
Scalar: TypeAlias = Any  # a tirx expression
TeTensor: TypeAlias = Any  # a te.Tensor

_FUNCTIONS = {"div": tirx.FloorDiv, "mod": tirx.FloorMod, "min": tirx.Min, "max": tirx.Max}

# The extent that each variable made by `to_tir` stands for.
EXTENT_VARIABLES: dict[Scalar, Extent] = {}


@cache
def int64(value: int) -> Scalar:
    return tirx.IntImm("int64", (value + 2**63) % 2**64 - 2**63)


def polynomial(value: Extent, translate: Callable[[Atom], Scalar]) -> Scalar:
    """Spell out an extent as int64 sums and products of its translated atoms."""
    total = None
    for monomial, coefficient in symbolic.terms(value):
        term = None if coefficient == 1 and monomial else int64(coefficient)
        for atom in monomial:
            term = translate(atom) if term is None else tirx.Mul(translate(atom), term)
        total = term if total is None else tirx.Add(total, term)
    return int64(0) if total is None else total


def to_tir(value: Extent) -> Scalar:
    """Return an extent for use in a tensor expression. A symbol is always the same variable."""
    return polynomial(value, _atom_to_tir)


def dtype_of(expression: Scalar) -> str:
    return str(expression.ty.dtype)


@cache
def _atom_to_tir(atom: Atom) -> Scalar:
    if isinstance(atom, Apply):
        return _FUNCTIONS[atom.function](to_tir(atom.left), to_tir(atom.right))
    return _variable(atom)


def _variable(symbol: Symbol) -> Scalar:
    variable = tirx.Var(symbol.name, "int64")
    EXTENT_VARIABLES[variable] = symbolic.symbol(symbol.name, symbol.last, symbol.signed)
    return variable
