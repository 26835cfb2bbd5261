"""Translation between our extents and TVM's expressions."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

from tvm import ir, te, tirx

from ..runtime.text import terminable
from . import symbolic
from .builder import current_builder
from .symbolic import Apply, Atom, Extent, Shape, Symbol

# TVM's Python classes carry no usable types; these names say what is meant.
Scalar: TypeAlias = Any  # a tirx expression
TeTensor: TypeAlias = Any  # a te.Tensor

# Annotates a loop whose iterations may run as the lanes of a vector.
INDEPENDENT = "nnkiln.independent"

# Starts the tag of a rule that is a named function of the values that its outer `Let`s bind.
WELL_KNOWN = "nnkiln."
ARGUMENT = "argument"  # the name of each of those

# The tag of a dynamic broadcast, which in most runs repeats nothing.
STRETCH = "stretch"

# The runtime's function that a procedure calls for a number that is new in each run.
DRAW = "kiln_draw"

_FUNCTIONS = {"div": tirx.FloorDiv, "mod": tirx.FloorMod, "min": tirx.Min, "max": tirx.Max}

INDEX_ARITHMETIC: dict[type, Callable[[Extent, Extent], Extent]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: operator.mod,
    tirx.Min: symbolic.minimum,
    tirx.Max: symbolic.maximum,
}


@lru_cache(maxsize=1 << 14)
def int64(value: int) -> Scalar:
    return tirx.IntImm("int64", (value + 2**63) % 2**64 - 2**63)


def polynomial(
    value: Extent, translate: Callable[[Atom], Scalar], number: Callable[[int], Scalar] = int64
) -> Scalar:
    """Spell out an extent as sums and products of its translated atoms."""
    total = None
    for monomial, coefficient in symbolic.terms(value):
        term = None if coefficient == 1 and monomial else number(coefficient)
        for atom in monomial:
            term = translate(atom) if term is None else tirx.Mul(translate(atom), term)
        total = term if total is None else tirx.Add(total, term)
    return number(0) if total is None else total


def to_tir(value: Extent) -> Scalar:
    """Return an extent as TIR. In one model, a symbol is one variable."""
    return polynomial(value, _atom_to_tir)


def as_divisor(extent: Extent) -> Scalar:
    """As `to_tir`. TVM refuses to divide by a fixed 0, even in the rule of an empty tensor."""
    return to_tir(extent if extent != 0 else 1)


def spelled(value: Extent, variables: Mapping[Symbol, Scalar]) -> Scalar:
    """As `to_tir`, but with the given variables for some symbols."""

    def translate(atom: Atom) -> Scalar:
        if isinstance(atom, Symbol):
            return variables[atom] if atom in variables else _atom_to_tir(atom)
        return _FUNCTIONS[atom.function](*(spelled(x, variables) for x in (atom.left, atom.right)))

    return polynomial(value, translate)


def extent_of(expression: Scalar, indices: Mapping[Scalar, Extent] | None = None) -> Extent | None:
    """Undo `to_tir`. Return None for anything but arithmetic on extents and the given `indices`."""
    kind = type(expression)
    if kind is tirx.IntImm:
        return int(expression.value)
    if kind is tirx.Var:
        return (indices or {}).get(expression, current_builder().variables.extents.get(expression))
    if kind is tirx.Cast and dtype_of(expression) == "int64":
        return extent_of(expression.value, indices)
    if kind not in INDEX_ARITHMETIC:
        return None
    a, b = extent_of(expression.a, indices), extent_of(expression.b, indices)
    return None if a is None or b is None else INDEX_ARITHMETIC[kind](a, b)


class TensorRef:
    """A `te.Tensor` that can be a key, which one of rank 0 cannot, with its shape as extents."""

    def __init__(self, tensor: TeTensor) -> None:
        self.tensor = tensor
        self.op = tensor.op
        self.index: int = tensor.value_index
        self._key = (self.op.__chandle__(), self.index)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorRef) and self._key == other._key

    @property
    def dtype(self) -> str:
        """As a kernel holds it."""
        return held_dtype(str(self.tensor.dtype))

    @cached_property
    def shape(self) -> Shape:
        shape = [extent_of(extent) for extent in self.tensor.shape]
        known = tuple(extent for extent in shape if extent is not None)
        assert len(known) == len(shape), f"{self.op.name} has an extent that is not the graph's"
        return known

    @property
    def body(self) -> Scalar:
        """The rule's expression, or None for an input."""
        return self.op.body[self.index] if isinstance(self.op, te.ComputeOp) else None

    def tagged(self, tag: str) -> TensorRef:
        """Return the nearest tensor with this tag that this one is computed from."""
        pending = [self]
        for tensor in pending:
            if tensor.op.tag == tag:
                return tensor
            pending += [x for x in map(TensorRef, tensor.op.input_tensors) if x not in pending]
        raise LookupError(tag)

    @property
    def axes(self) -> list[Scalar]:
        return [axis.var for axis in self.op.axis]


def as_read(expression: Scalar) -> tuple[TensorRef, list[Scalar]] | None:
    """Return the tensor and the indices, if an expression is no more than an element of one."""
    if isinstance(expression, ir.Call) and expression.op.name == "te.tensor_load":
        tensor, *indices = expression.args
        return TensorRef(tensor), indices
    return None


def dtype_of(expression: Scalar) -> str:
    return str(expression.ty.dtype)


def held_dtype(dtype: str) -> str:
    """Schedules move a bfloat16 as a uint16. Only the evaluator knows it for a number."""
    return "uint16" if dtype == "bfloat16" else dtype


def _atom_to_tir(atom: Atom) -> Scalar:
    variables = current_builder().variables
    if atom not in variables.by_atom:
        if isinstance(atom, Apply):
            made = _FUNCTIONS[atom.function](to_tir(atom.left), to_tir(atom.right))
        else:
            made = tirx.Var(terminable(atom.name), "int64")
            variables.extents[made] = symbolic.symbol(atom.name, atom.last, atom.signed)
        variables.by_atom[atom] = made
    return variables.by_atom[atom]
