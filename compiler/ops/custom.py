"""Makes a node from a user's TE function.

The function runs once, on placeholders. Its stages are restated whenever a kernel needs them.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from tvm import ir, te, tirx

from ...ir.checks import require_at_most, shape_text
from ...ir.graph import Tensor
from ...ir.operator import Computed, Kind, Operator, expression, placeholder
from ...ir.symbolic import Shape
from ...ir.te import Scalar, TensorRef, extent_of, to_tir
from ...runtime.errors import Error
from ...schedules.emit.stages import reads_in
from .custom_rules import Restatement, require_known_dtype, unsupported
from .elementwise import pointwise
from .index_bounds import Scope
from .movement import copy

# Keeps a kernel's expression well within Python's limit on nested calls.
_MAX_STAGES = 12


class Trace:
    """What a function made of placeholders. Its `repr`, which keys the kernel cache, covers all."""

    def __init__(self, name: str, inputs: Sequence[TensorRef], outputs: Sequence[TensorRef]):
        self.name, self.outputs = name, tuple(outputs)
        self.stages: dict[TensorRef, list[TensorRef]] = {}  # what each reads, which comes earlier
        self.given = tuple(inputs)
        for output in outputs:
            self._visit(output)
        used = {*outputs, *(source for sources in self.stages.values() for source in sources)}
        self.inputs = tuple(tensor for tensor in inputs if tensor in used)

    def __repr__(self) -> str:
        return f"{self.name}@{self._fingerprint}"

    @cached_property
    def _fingerprint(self) -> str:
        sides = [[ref.tensor for ref in side] for side in (self.inputs, self.outputs)]
        return hashlib.sha256(ir.save_json(sides).encode()).hexdigest()[:32]

    def _visit(self, tensor: TensorRef) -> None:
        if tensor in self.given or tensor in self.stages:
            return
        role = f'the tensor "{tensor.op.name}"'
        if isinstance(tensor.op, te.PlaceholderOp):
            raise Error(f"{role} is a placeholder of its own; pass it as an operand")
        if not isinstance(tensor.op, te.ComputeOp):
            raise unsupported(f"{role} is a {type(tensor.op).__name__}", "use te.compute")
        require_known_dtype(tensor.dtype, role)
        if any(extent_of(extent) is None for extent in tensor.tensor.shape):
            found = f"the shape of {role} is {list(tensor.tensor.shape)}"
            raise unsupported(found, "make extents from the operands' with + - * // % min and max")
        sources = [source for body in tensor.op.body for source, _ in reads_in(body)]
        for source in sources:
            self._visit(source)
        self.stages[tensor] = list(dict.fromkeys(sources))


def trace_function(name: str, function: Callable[..., Any], operands: Sequence[Tensor]) -> Trace:
    """Run a function from `te.Tensor`s to one `te.Tensor` or several."""
    given = [
        TensorRef(te.placeholder(list(map(to_tir, x.shape)), x.dtype, f"input {i}"))
        for i, x in enumerate(operands)
    ]
    return Trace(name, given, _outputs(function, given))


def apply_trace(trace: Trace, operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Return a function's results, for operands like those that it was traced with."""
    for stage in trace.stages:
        found = (f'the tensor "{stage.op.name}" has shape ', *shape_text(stage.shape))
        for extent in stage.shape:
            require_at_most(0, extent, *found, "; no extent may be negative")
    # A rule may use the extents of an operand whose elements it does not read.
    extents = tuple(extent for x in operands for extent in x.shape if not isinstance(extent, int))
    tensors = dict(zip(trace.given, operands, strict=True))
    for part in _parts(trace):
        results = _add_node(part, [tensors[ref] for ref in part.inputs], extents)
        tensors.update(zip(part.outputs, results, strict=True))
    return tuple(tensors[ref] for ref in trace.outputs)


def _parts(trace: Trace) -> list[Trace]:
    """Keep stages together, so that they share rows, unless fusion does better with each alone."""
    if len(trace.stages) <= _MAX_STAGES and not all(map(_broadcasts, trace.stages)):
        return [trace]
    return [Trace(trace.name, sources, [stage]) for stage, sources in trace.stages.items()]


def _add_node(trace: Trace, operands: Sequence[Tensor], extents: Shape) -> tuple[Tensor, ...]:
    # Restating now finds what is wrong with the rules, and the checks that their reads need.
    for result in _staged(*map(placeholder, operands), trace=trace):
        expression(result)
    if all(map(_broadcasts, trace.stages)):
        return (_elementwise(*operands, trace=trace),)
    reduces = any(isinstance(stage.body, tirx.Reduce) for stage in trace.stages)
    return (_anchor if reduces else _indexing)(*operands, trace=trace, extents=extents)


def _outputs(function: Callable[..., Any], given: Sequence[TensorRef]) -> list[TensorRef]:
    try:
        result = function(*(ref.tensor for ref in given))
    except Error:
        raise
    except Exception as error:
        raise Error(f"its function raised {type(error).__name__}: {error}") from error
    results = list(result) if isinstance(result, Sequence) else [result]
    if not results or not all(isinstance(tensor, te.Tensor) for tensor in results):
        found = f"its function returned {type(result).__name__}"
        raise Error(f"{found}; it must return a te.Tensor, or a tuple of them")
    return list(map(TensorRef, results))


def _staged(*operands: Tensor, trace: Trace, extents: Shape = ()) -> tuple[Tensor, ...]:
    tensors = dict(zip(trace.inputs, operands, strict=True))
    stages: dict[int, _Stage] = {}
    for ref in trace.stages:
        stage = stages.setdefault(ref.op.__chandle__(), _Stage(ref, tensors))
        tensors[ref] = Computed(ref.dtype, ref.shape, build=partial(stage.output, ref.index))
    # Each result needs memory of its own, even one that is an operand or is returned twice.
    return tuple(copy.define(tensors[ref]) for ref in trace.outputs)


@dataclass(frozen=True)
class _Stage:
    """One `te.compute`, which may have several outputs."""

    first: TensorRef
    tensors: dict[TensorRef, Tensor]

    def output(self, index: int) -> Any:
        return self._op.output(index)

    @cached_property
    def _op(self) -> Any:
        shape = list(map(to_tir, self.first.shape))
        result = te.compute(shape, lambda *at: self._rule(at))
        return (result if isinstance(result, te.Tensor) else result[0]).op

    def _rule(self, at: Sequence[Scalar]) -> list[Scalar]:
        scope = Scope()
        for theirs, ours, extent in zip(self.first.axes, at, self.first.shape, strict=True):
            scope = scope.looping(theirs, ours, 0, extent)
        restatement = Restatement(lambda ref, indices: self.tensors[ref][indices], scope)
        return restatement.bodies(self.first.op.body)


def _pointwise(*operands: Tensor, trace: Trace) -> Tensor:
    """One stage. Unlike `_staged`, it takes operands in any layout, as passes expect of it."""
    (stage,) = trace.stages

    def rule(*elements: Scalar) -> Scalar:
        found = dict(zip(trace.inputs, elements, strict=True))
        return _Elements(lambda ref, _: found[ref], Scope()).expression(stage.body)

    return pointwise(rule, operands, stage.dtype)


class _Elements(Restatement):
    def _position(self, tensor: TensorRef, axis: int, expr: Scalar) -> Scalar:
        return expr  # only broadcasting decides which element is read


def _broadcasts(stage: TensorRef) -> bool:
    """Say whether a stage is a function of its broadcast sources' elements, and of nothing else."""
    reads = list(reads_in(stage.body))
    if isinstance(stage.body, tirx.Reduce) or len(stage.op.body) > 1 or not reads:
        return False
    rank, spanned = len(stage.shape), set()
    if max(len(source.shape) for source, _ in reads) != rank:
        return False
    for source, indices in reads:
        for axis, (extent, index) in enumerate(
            zip(source.shape, indices, strict=True), rank - len(indices)
        ):
            is_aligned = extent == stage.shape[axis] and index.same_as(stage.axes[axis])
            if not is_aligned and not (extent == 1 and extent_of(index) == 0):
                return False
            if extent == stage.shape[axis]:
                spanned.add(axis)
    try:
        _Elements(lambda ref, _: tirx.Var("element", ref.dtype), _NoIndices()).expression(
            stage.body
        )
    except Error:  # it uses an index or an extent as data
        return False
    return len(spanned) == rank


class _NoIndices(Scope):
    def index(self, expr: Scalar) -> None:
        return None


_elementwise = Operator("custom_elementwise", Kind.ELEMENTWISE, _pointwise)
_indexing = Operator("custom_indexing", Kind.INDEX, _staged)
_anchor = Operator("custom_reduction", Kind.ANCHOR, _staged)
