"""Turns a tensor expression into vector code at the indices that a schedule asks for.

This is how any operator fuses into any schedule. Tensors with no `source` are computed in place.
TVM's simplifier never sees the arithmetic, so NaN, infinities and cancelling sums survive.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

from tvm import ir, te, tirx

from ...ir import symbolic
from ...ir.symbolic import Extent, Shape, at_most
from ...ir.te import (
    ARGUMENT,
    DRAW,
    INDEX_ARITHMETIC,
    Scalar,
    TensorRef,
    as_read,
    dtype_of,
    extent_of,
    held_dtype,
)
from ...runtime.errors import Error, ReturnCode
from ..stack import call_with_room
from . import functions
from .bfloat16 import from_bits, to_bits
from .kernel import SCALAR, Condition, Kernel, Lanes, both, negated
from .memory import Memory
from .nests import Nest, cheapest_nest
from .sums import BlockedSum
from .values import Value, item_bytes

Source: TypeAlias = Memory | Callable[[Shape, Lanes], Value]
Combine: TypeAlias = Callable[[Sequence[Value], Sequence[Value]], list[Value]]
Loop: TypeAlias = Callable[[Callable[[Shape, Lanes], None]], None]
# Given a vector width, a loop and its count of steps, emits a reduction and returns its totals.
Totals: TypeAlias = Callable[[int, Loop, Extent], list[Value]]
# An int64 expression of indices alone stays an `Extent`, so that it can be simplified, and a
# condition that is decided at compile time is a Python bool.
_Result: TypeAlias = Value | Extent

# A shorter reduction would spend its prefetches on what lies past its end.
_MIN_STEPS_TO_FETCH = 256

_WRAPPING = {tirx.Add, tirx.Sub, tirx.Mul}
_DIRECT = {tirx.Div, tirx.Mod, tirx.Min, tirx.Max, tirx.LShift, tirx.RShift}
_DIRECT |= {tirx.BitwiseAnd, tirx.BitwiseOr, tirx.BitwiseXor}
# Each comparison as `<`: whether the operands swap, and whether the result is inverted.
_INDEX_COMPARISONS = {
    tirx.LT: (False, False),
    tirx.GT: (True, False),
    tirx.GE: (False, True),
    tirx.LE: (True, True),
}


@dataclass(frozen=True)
class _Frame:
    """Where an expression is evaluated, and what has been computed that is usable there."""

    variables: Mapping[Scalar, _Result]
    lanes: Lanes
    elements: dict[tuple[Any, Shape], Sequence[_Result]]
    subexpressions: dict[int, _Result]

    def inner(self, variables: Mapping[Scalar, _Result], lanes: Lanes) -> _Frame:
        """Return a frame for a loop or a branch, whose values are not usable after it."""
        scope = {**self.variables, **variables}
        return _Frame(scope, lanes, dict(self.elements), dict(self.subexpressions))


class Evaluator:
    def __init__(self, kernel: Kernel, sources: Mapping[TensorRef, Source]) -> None:
        self.kernel = kernel
        self.sources = dict(sources)
        self.buffers: dict[Any, Callable[[Shape, Lanes], Value]] = {}  # those of a `te.extern`

    def read(self, tensor: TensorRef, indices: Sequence[Extent], lanes: Lanes = SCALAR) -> Value:
        frame = _Frame({}, lanes, {}, {})
        return self._as_value(self._element(tensor, tuple(indices), frame), tensor.dtype, lanes)

    def value(
        self, expr: Scalar, indices: Mapping[Scalar, _Result], lanes: Lanes = SCALAR
    ) -> Value:
        """Evaluate an expression of a statement, given the loops' indices."""
        return self._value(expr, _Frame(indices, lanes, {}, {}))

    def index(
        self, expr: Scalar, indices: Mapping[Scalar, Extent], lanes: Lanes = SCALAR
    ) -> Extent:
        """As `value`, for an int64 that is not negative."""
        return self._index(expr, _Frame(indices, lanes, {}, {}))

    def _index(self, expr: Scalar, frame: _Frame) -> Extent:
        result = self._evaluate(expr, frame)
        return self.kernel.let(result) if isinstance(result, Value) else result

    @contextmanager
    def substituting(self, tensor: TensorRef, source: Source) -> Iterator[None]:
        saved = dict(self.sources)
        self.sources[tensor] = source
        yield
        self.sources = saved

    def locate(self, tensor: TensorRef, indices: Sequence[Extent]) -> tuple[Memory, Extent] | None:
        """Return where an element lies, if the tensor is in memory or a view of one that is."""
        while tensor not in self.sources:
            if (read := as_read(tensor.body)) is None:
                return None
            variables = dict(zip(tensor.axes, indices, strict=True))
            tensor, arguments = read
            found = [extent_of(argument, variables) for argument in arguments]
            indices = [index for index in found if index is not None]
            if len(indices) < len(found):
                return None
        source = self.sources[tensor]
        return (source, source.position(indices)) if isinstance(source, Memory) else None

    def _element(self, tensor: TensorRef, indices: Shape, frame: _Frame) -> _Result:
        source = self.sources.get(tensor)
        key = (tensor.op.__chandle__() if source is None else tensor, indices)
        if key not in frame.elements:
            if source is None:
                frame.elements[key] = self._compute(tensor.op, indices, frame)
            else:
                read = source.read if isinstance(source, Memory) else source
                frame.elements[key] = [read(indices, frame.lanes)]
        return frame.elements[key][tensor.index if source is None else 0]

    def _compute(self, op: Any, indices: Shape, frame: _Frame) -> Sequence[_Result]:
        if not isinstance(op, te.ComputeOp):
            raise Error(f"{op.name} is not a te.compute of the inputs", ReturnCode.UNSUPPORTED)
        variables = {axis.var: index for axis, index in zip(op.axis, indices, strict=True)}
        frame = _Frame(variables, frame.lanes, frame.elements, {})
        if isinstance(op.body[0], tirx.Reduce):
            return self._reduce(op.body[0], frame)
        if op.tag and (shortcut := functions.SHORTCUTS.get((op.tag, dtype_of(op.body[0])))):
            arguments, body = [], op.body[0]
            while isinstance(body, tirx.Let) and body.var.name == ARGUMENT:
                arguments.append(self._value(body.value, frame))
                body = body.body
            return [shortcut(*arguments)]
        return [self._element_result(body, frame) for body in op.body]

    def _element_result(self, body: Scalar, frame: _Frame) -> _Result:
        """Index arithmetic does not wrap, so an element with a large number in it becomes data."""
        result = self._evaluate(body, frame)
        if not isinstance(result, Value) and any(abs(n) >> 31 for _, n in symbolic.terms(result)):
            return self._as_value(result, dtype_of(body), frame.lanes)
        return result

    def _as_value(self, result: _Result, dtype: str, lanes: Lanes) -> Value:
        if isinstance(result, Value):
            return result
        if isinstance(result, int) and dtype != "int64":
            return self.kernel.constant(result, dtype)
        return self.kernel.index_value(result, lanes).cast(dtype)

    def _value(self, expr: Scalar, frame: _Frame) -> Value:
        return self._as_value(self._evaluate(expr, frame), dtype_of(expr), frame.lanes)

    def _number(self, expr: Scalar, frame: _Frame) -> Value:
        """As `_value`, but ready for arithmetic."""
        value = self._value(expr, frame)
        return from_bits(value) if dtype_of(expr) == "bfloat16" else value

    def _condition(self, expr: Scalar, frame: _Frame) -> Condition:
        result = self._evaluate(expr, frame)
        return result if isinstance(result, Value) else bool(result)

    def _evaluate(self, expr: Scalar, frame: _Frame) -> _Result:
        key = expr.__chandle__()
        if key not in frame.subexpressions:
            frame.subexpressions[key] = call_with_room(self._translate, expr, frame)
        return frame.subexpressions[key]

    def _translate(self, expr: Scalar, frame: _Frame) -> _Result:
        kind = type(expr)
        if kind is tirx.IntImm:
            return int(expr.value)
        if kind is tirx.FloatImm:
            if dtype_of(expr) == "bfloat16":
                return to_bits(self.kernel.constant(expr.value, "float32"))
            return self.kernel.constant(expr.value, dtype_of(expr))
        if kind is tirx.Var:
            result = frame.variables[expr] if expr in frame.variables else extent_of(expr)
            assert result is not None, f"{expr} is not bound"
            return result
        if kind is ir.Call:
            return self._call(expr, frame)
        if kind is ir.TensorLoad:
            at = tuple(self._index(index, frame) for index in expr.indices)
            return self.buffers[expr.source](at, frame.lanes)
        if kind is tirx.Cast:
            if dtype_of(expr) == "int64" and dtype_of(expr.value) == "int32":
                inner = self._evaluate(expr.value, frame)
                return inner.cast("int64") if isinstance(inner, Value) else inner
            return _converted(self._number(expr.value, frame), dtype_of(expr))
        if kind is tirx.Let:
            variables = {**frame.variables, expr.var: self._evaluate(expr.value, frame)}
            return self._evaluate(expr.body, replace(frame, variables=variables))
        if kind is tirx.Select:
            condition = self._condition(expr.condition, frame)
            if isinstance(condition, bool):
                return self._evaluate(expr.true_value if condition else expr.false_value, frame)
            chosen = self._value(expr.true_value, frame)
            return condition.select(chosen, self._value(expr.false_value, frame))
        if kind is tirx.Not:
            return negated(self._condition(expr.a, frame))
        if kind is tirx.BitwiseNot:
            return ~self._value(expr.a, frame)
        if kind in (tirx.And, tirx.Or):
            a, b = self._condition(expr.a, frame), self._condition(expr.b, frame)
            return both(a, b) if kind is tirx.And else negated(both(negated(a), negated(b)))
        return self._binary(expr, frame)

    def _binary(self, expr: Scalar, frame: _Frame) -> _Result:
        kind, dtype = type(expr), dtype_of(expr.a)
        left, right = self._evaluate(expr.a, frame), self._evaluate(expr.b, frame)
        if kind is tirx.EQ and isinstance(left, int) and isinstance(right, int):
            return left == right  # so that a constant divisor is still one after its checks
        if dtype == "int64" and not isinstance(left, Value) and not isinstance(right, Value):
            if kind in _INDEX_COMPARISONS:
                swap, invert = _INDEX_COMPARISONS[kind]
                less = self.kernel.less(*((right, left) if swap else (left, right)), frame.lanes)
                return negated(less) if invert else less
            divides = kind in (tirx.FloorDiv, tirx.FloorMod)
            if kind in INDEX_ARITHMETIC and (not divides or at_most(0, right)):
                return INDEX_ARITHMETIC[kind](left, right)
        a, b = (self._as_value(x, dtype, frame.lanes) for x in (left, right))
        if dtype == "bfloat16":
            return _converted(_combined(kind, from_bits(a), from_bits(b)), dtype_of(expr))
        return _combined(kind, a, b)

    def _call(self, call: Scalar, frame: _Frame) -> _Result:
        name, arguments = call.op.name.partition(".")[2], list(call.args)
        if read := as_read(call):
            tensor, expressions = read
            indices = []
            for axis, expr in enumerate(expressions):
                is_byte = isinstance(expr, tirx.Cast) and dtype_of(expr.value) == "uint8"
                index = self._evaluate(expr.value if is_byte else expr, frame)  # for a table
                if isinstance(index, Value):
                    index = self.kernel.let(index, tensor.shape[axis] - 1)
                indices.append(index)
            return self._element(tensor, tuple(indices), frame)
        if name == "if_then_else":
            return self._guarded(arguments[0], arguments[1], arguments[2], frame)
        if name == "call_extern" and arguments[0].value == DRAW:
            return self.kernel.draw(arguments[1])
        if name == "likely":
            return self._evaluate(arguments[0], frame)
        if name == "reinterpret":
            return self._value(arguments[0], frame).reinterpret(held_dtype(dtype_of(call)))
        if name not in functions.FUNCTIONS:
            raise Error(f"the CPU has no code for {call.op.name}", ReturnCode.UNSUPPORTED)
        result = functions.apply(name, *(self._number(argument, frame) for argument in arguments))
        return to_bits(result) if dtype_of(call) == "bfloat16" else result

    def _guarded(self, test: Scalar, then: Scalar, otherwise: Scalar, frame: _Frame) -> _Result:
        """Branch if all lanes agree. If not, compute both sides, each on its own lanes."""
        condition, lanes = self._condition(test, frame), frame.lanes
        if isinstance(condition, bool):
            return self._evaluate(then if condition else otherwise, frame)
        if condition.width == 1:
            result = self.kernel.variable(held_dtype(dtype_of(then)), lanes.width)
            self.kernel.branch(
                condition,
                lambda: result.set(self._value(then, frame.inner({}, lanes))),
                lambda: result.set(self._value(otherwise, frame.inner({}, lanes))),
            )
            return result.value

        def side(expr: Scalar, active: Value) -> Value:
            narrowed = active if lanes.condition is None else active & lanes.condition
            return self._value(expr, frame.inner({}, replace(lanes, condition=narrowed)))

        return condition.select(side(then, condition), side(otherwise, ~condition))

    def _reduce(self, reduction: Scalar, frame: _Frame) -> Sequence[Value]:
        k, combiner, axes = self.kernel, reduction.combiner, list(reduction.axis)
        starts, extents = (
            [self._bound(getattr(axis.dom, part), frame) for axis in axes]
            for part in ("min", "extent")
        )

        def combine(left: Sequence[Value], right: Sequence[Value]) -> list[Value]:
            names = [*combiner.lhs, *combiner.rhs]
            operands = dict(zip(names, [*left, *right], strict=True))
            scope = _Frame(operands, SCALAR, {}, {})
            # All are held before any accumulator changes, since one may depend on another.
            results = [self._value(result, scope) for result in combiner.result]
            return [k.hold(result.expr, result.dtype, result.width, 0) for result in results]

        def run(width: int, loop: Loop, steps: Extent) -> list[Value]:
            identities = [self._value(x, frame) for x in combiner.identity_element]
            totals = [k.variable(x.dtype, width, x) for x in identities]
            blocks = BlockedSum(k, totals, steps if _is_sum(combiner) else 0)

            def step(at: Shape, lanes: Lanes) -> None:
                is_spread = frame.lanes.width == 1 and width > 1
                indices = {a.var: s + i for a, s, i in zip(axes, starts, at, strict=True)}
                inner = frame.inner(indices, lanes if is_spread else frame.lanes)
                counts = self._condition(reduction.condition, inner)
                if is_spread and (mask := k.mask(lanes)):
                    counts = both(counts, mask)
                if frame.lanes.width > 1 and not at_most(steps, _MIN_STEPS_TO_FETCH):
                    term = partial(
                        self._value, reduction.source[0], frame.inner(indices, frame.lanes)
                    )
                    k.prefetch_down(term, frame.lanes, at[-1])
                values = [self._value(source, inner) for source in reduction.source]
                if counts is not True:
                    keep = self._as_value(counts, "bool", SCALAR)
                    values = list(map(keep.select, values, identities))
                updated = combine([total.value for total in totals], values)
                for total, new in zip(totals, updated, strict=True):
                    total.set(new)
                blocks.count()

            loop(step)
            blocks.finish()
            return [total.value for total in totals]

        widest = max((held_dtype(dtype_of(x)) for x in reduction.source), key=item_bytes)
        totals = self.accumulate(tuple(extents), widest, frame.lanes, run, combine)
        if reduction.init:
            totals = combine([self._value(x, frame) for x in reduction.init], totals)
        return totals

    def accumulate(
        self, extents: Shape, dtype: str, lanes: Lanes, run: Totals, combine: Combine
    ) -> list[Value]:
        """Keep an accumulator in each lane. A scalar reduction spreads its own axes over lanes."""
        has_lanes = lanes.width > 1 or lanes.condition is not None

        def emit(nest: Nest) -> list[Value]:
            return run(max(nest.width, lanes.width), nest.serial, nest.steps)

        vector_dtype = None if has_lanes else dtype
        totals = emit(cheapest_nest(self.kernel, extents, vector_dtype, reduces=True, emit=emit))
        while lanes.width == 1 and (half := totals[0].width // 2):
            low = [total.shuffle(range(half)) for total in totals]
            totals = combine(low, [total.shuffle(range(half, 2 * half)) for total in totals])
        return totals

    def _bound(self, expr: Scalar, frame: _Frame) -> Extent:
        bound = self._evaluate(expr, frame)
        assert not isinstance(bound, Value), "a reduction's range depends on data"
        return symbolic.maximum(bound, 0) if isinstance(bound, int) else bound


def _is_sum(combiner: Any) -> bool:
    (result, *others), operands = combiner.result, {*combiner.lhs, *combiner.rhs}
    return not others and isinstance(result, tirx.Add) and {result.a, result.b} == operands


def _converted(number: Value, dtype: str) -> Value:
    return to_bits(number) if dtype == "bfloat16" else number.cast(dtype)


def _combined(kind: type, a: Value, b: Value) -> Value:
    if kind in _WRAPPING:
        return a.wrapping(kind, b)
    # LLVM turns a division by a constant into a multiplication.
    is_by_lanes = max(a.width, b.width) > 1 and not isinstance(b.expr, tirx.IntImm)
    if kind is tirx.Div and is_by_lanes and not a.is_float and item_bytes(a.dtype) <= 4:
        # No vector unit divides integers, and this quotient rounds to the right side of each.
        return (a.cast("float64") / b.cast("float64")).cast(a.dtype)
    if kind in _DIRECT:
        return a.apply(kind, b, cycles=4 if kind in (tirx.Div, tirx.Mod) else 0.5)
    if kind in (tirx.FloorDiv, tirx.FloorMod):
        quotient, remainder = _floor_divmod(a, b)
        return quotient if kind is tirx.FloorDiv else remainder
    if kind is tirx.EQ:
        return a.equals(b)
    if kind is tirx.NE:
        return ~a.equals(b)  # TVM's own is false for NaN
    return a.apply(kind, b, dtype="bool")


def _floor_divmod(a: Value, b: Value) -> tuple[Value, Value]:
    if a.is_float:
        whole = functions.apply("floor", a / b)
        return whole, a - whole * b
    whole, rest = a / b, a.apply(tirx.Mod, b, cycles=4)
    overshot = ~rest.equals(0) & ~(rest < 0).equals(b < 0)
    return overshot.select(whole - 1, whole), overshot.select(rest + b, rest)
