"""Restates the rule of a user's `te.compute` in the form that the core operators' rules have.

Indices become int64 and stay in range, `max` and `min` keep NaN, no integer division traps, and
every shift and conversion has a defined result.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from tvm import ir, tirx
from tvm_ffi import Array

from ...ir import scalar
from ...ir.checks import require_at_most
from ...ir.graph import NUMPY_DTYPES, SIGNED
from ...ir.operator import reduce_axis
from ...ir.symbolic import symbols
from ...ir.te import Scalar, TensorRef, as_read, dtype_of
from ...runtime.errors import Error, ReturnCode
from ...schedules.emit.functions import FUNCTIONS
from .index_bounds import Scope

Read: TypeAlias = Callable[[TensorRef, Sequence[Scalar]], Scalar]

_EXTREMES = {tirx.Max: scalar.maximum, tirx.Min: scalar.minimum}
_IDENTITIES = {tirx.Max: scalar.lowest, tirx.Min: scalar.highest}
_COMPARISONS = (tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE)
_DIVISIONS = (tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod)
_OTHER_BINARY = (
    *(tirx.Add, tirx.Sub, tirx.Mul, tirx.And, tirx.Or),
    *(tirx.BitwiseAnd, tirx.BitwiseOr, tirx.BitwiseXor),
)


def unsupported(found: str, remedy: str) -> Error:
    return Error(f"{found}, which is not supported; {remedy}", ReturnCode.UNSUPPORTED)


def require_known_dtype(dtype: str, role: str) -> None:
    if dtype not in NUMPY_DTYPES:
        raise unsupported(f"{role} is {dtype}", f"use {', '.join(NUMPY_DTYPES)}")


@dataclass(frozen=True)
class Restatement:
    """`values` has our expression for each of the user's variables that holds data."""

    read: Read
    scope: Scope
    values: Mapping[Scalar, Scalar] = field(default_factory=dict)
    _done: dict[int, Scalar] = field(default_factory=dict, init=False)

    def bodies(self, bodies: Sequence[Scalar]) -> list[Scalar]:
        if isinstance(bodies[0], tirx.Reduce):
            return self._reduction(bodies[0])
        return [self.expression(body) for body in bodies]

    def expression(self, expr: Scalar) -> Scalar:
        key = expr.__chandle__()
        if key not in self._done:
            require_known_dtype(dtype_of(expr), "a value")
            self._done[key] = self._restate(expr)
        return self._done[key]

    def _restate(self, expr: Scalar) -> Scalar:
        kind, restate = type(expr), self.expression
        if kind in (tirx.IntImm, tirx.FloatImm):
            return expr
        if (index := self.scope.index(expr)) is not None:
            return scalar.cast(self.scope.to_tir(index), dtype_of(expr))
        if kind is tirx.Var:
            if expr not in self.values:
                raise Error(f"the variable {expr} is not an axis or an extent of an operand")
            return self.values[expr]
        if kind is ir.Call:
            return self._call(expr)
        if kind is tirx.Cast:
            return scalar.convert(restate(expr.value), dtype_of(expr))
        if kind is tirx.Select:
            return tirx.Select(*map(restate, (expr.condition, expr.true_value, expr.false_value)))
        if kind is tirx.Let:
            name = tirx.Var(expr.var.name, dtype_of(expr.var))
            inner = replace(self, values={**self.values, expr.var: name})
            return tirx.Let(name, restate(expr.value), inner.expression(expr.body))
        if kind in (tirx.Not, tirx.BitwiseNot):
            return kind(restate(expr.a))
        if kind in _COMPARISONS:
            a, b = self.scope.index(expr.a), self.scope.index(expr.b)
            if a is not None and b is not None:
                return kind(self.scope.to_tir(a), self.scope.to_tir(b))
        if kind in _EXTREMES:
            return _EXTREMES[kind](restate(expr.a), restate(expr.b))
        if kind in _DIVISIONS:
            return _divide(kind, restate(expr.a), restate(expr.b))
        if kind in (tirx.LShift, tirx.RShift):
            return scalar.shift(restate(expr.a), restate(expr.b), left=kind is tirx.LShift)
        if kind in (*_COMPARISONS, *_OTHER_BINARY):
            return kind(restate(expr.a), restate(expr.b))
        raise unsupported(f"it uses tirx.{kind.__name__}", "write it with scalar arithmetic")

    def _call(self, call: Scalar) -> Scalar:
        if read := as_read(call):
            tensor, indices = read
            return self.read(tensor, [self._position(tensor, *pair) for pair in enumerate(indices)])
        name = call.op.name.partition(".")[2]
        if name == "if_then_else":
            test, then, otherwise = call.args
            return scalar.guarded(
                self.expression(test),
                self._assuming(test, True).expression(then),
                self._assuming(test, False).expression(otherwise),
            )
        if name == "likely":
            return self.expression(call.args[0])
        if name != "reinterpret" and name not in FUNCTIONS:
            raise unsupported(f"it calls {name}", f"use {', '.join(sorted(FUNCTIONS))}")
        if name != "reinterpret" and not all(map(scalar.is_float, call.args)):
            raise unsupported(f"it calls {name} on integers", "cast them to a float dtype")
        return ir.Call(call.op, list(map(self.expression, call.args)), ret_ty=call.ty)

    def _assuming(self, condition: Scalar, holds: bool) -> Restatement:
        return replace(self, scope=self.scope.assuming(condition, holds))

    def _position(self, tensor: TensorRef, axis: int, expr: Scalar) -> Scalar:
        role, extent = f'axis {axis} of "{tensor.op.name}"', tensor.shape[axis]
        index = self.scope.index(expr)
        if index is None:
            return self.scope.clamped(scalar.cast(self.expression(expr), "int64"), extent, role)
        if self.scope.is_inside(index, extent, role):
            return self.scope.to_tir(index)
        return self.scope.clamped(self.scope.to_tir(index), extent, role)

    def _reduction(self, reduction: Scalar) -> list[Scalar]:
        scope, axes, combiner = self.scope, [], reduction.combiner
        for axis in reduction.axis:
            start, extent = self.scope.index(axis.dom.min), self.scope.index(axis.dom.extent)
            if start is None or extent is None or symbols(extent) & scope.loops.keys():
                found = f"the length of the reduction axis {axis.var} varies"
                raise unsupported(found, "reduce over a fixed range, and select with where=")
            found = f"the reduction axis {axis.var} has length "
            require_at_most(0, extent, found, extent, "; it must not be negative")
            axes.append(reduce_axis(extent))
            scope = scope.looping(axis.var, axes[-1].var, start, extent)
        identities = list(map(self.expression, combiner.identity_element))
        for i, result in enumerate(combiner.result):
            # TVM starts a maximum from the lowest finite number, which -inf would not replace.
            if type(result) in _IDENTITIES and _is_finite_limit(identities[i]):
                identities[i] = _IDENTITIES[type(result)](dtype_of(result))
        inner = replace(self, scope=scope)
        if isinstance(reduction.condition, tirx.IntImm) and reduction.condition.value:
            terms = list(map(inner.expression, reduction.source))
        else:
            counts, kept = inner.expression(reduction.condition), reduction.condition
            sources = map(inner._assuming(kept, True).expression, reduction.source)
            terms = [scalar.guarded(counts, *p) for p in zip(sources, identities, strict=True)]
        totals = {name: name for name in (*combiner.lhs, *combiner.rhs)}
        results = list(map(replace(self, values=totals).expression, combiner.result))
        combine = tirx.CommReducer(combiner.lhs, combiner.rhs, results, identities)
        always, init = scalar.constant(True, "bool"), list(map(self.expression, reduction.init))
        # The outputs of one reduction must share the very same arrays.
        summed, over, first = map(Array, (terms, axes, init))
        return [tirx.Reduce(combine, summed, over, always, i, first) for i in range(len(terms))]


def _is_finite_limit(x: Scalar) -> bool:
    return isinstance(x, tirx.FloatImm) and abs(x.value) == tirx.max_value(dtype_of(x)).value


def _divide(kind: type, a: Scalar, b: Scalar) -> Scalar:
    """An integer that is divided by 0 gives 0, and the lowest one by -1 wraps, as in NumPy."""
    if scalar.is_float(a) or (isinstance(b, tirx.IntImm) and b.value > 0):
        return kind(a, b)
    is_zero = scalar.equal(b, 0)
    is_minus_one = scalar.equal(b, -1) if dtype_of(b) in SIGNED else is_zero
    traps = scalar.logical_or(is_zero, is_minus_one)
    result = kind(a, scalar.select(traps, 1, b))
    if kind in (tirx.Mod, tirx.FloorMod):
        return result
    return scalar.select(traps, scalar.multiply(a, b), result)
