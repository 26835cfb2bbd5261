"""Branches and loops, whose bodies are traced from Python functions that may use outer tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

from ....ir import limits
from ....ir.builder import Scope, current_builder
from ....ir.checks import (
    Check,
    RefutedError,
    require_equal,
    shape_text,
)
from ....ir.graph import Graph, Node, Tensor, ancestors
from ....ir.operator import extents, number
from ....ir.symbolic import Expr, Extent, Shape, at_most, maximum, minimum, symbols
from ....runtime.errors import Error, ReturnCode
from ...evaluate import is_constant
from ...ops import control_flow
from ...ops.guards import assertions_among
from ...ops.movement import broadcast_to


class RanksDifferError(Error):
    """The branches give results of different ranks."""


@dataclass(frozen=True)
class Iteration:
    """What one iteration of a loop gives. There is another only if `goes_on` is above 0."""

    carried: Sequence[Tensor]
    rows: Sequence[Tensor]
    goes_on: Extent = 1


@dataclass(frozen=True)
class _Trace:
    """`start` is the serial of a node from before it, so that later ones are its own."""

    start: int
    results: Sequence[Tensor]
    checks: Sequence[Check]
    sync_points: Sequence[Tensor]


def _trace(function: Callable[[], Sequence[Tensor]]) -> _Trace:
    start = Node(extents, (), {}, "").serial
    with current_builder().body() as scope:
        return _Trace(start, function(), scope.checks, scope.sync_points)


def choose(
    condition: Extent,
    then: Callable[[], Sequence[Tensor]],
    otherwise: Callable[[], Sequence[Tensor]],
) -> Sequence[Tensor]:
    """Return the results of `then` if `condition`, which is 0 or 1, is set; else of `otherwise`."""
    if isinstance(condition, int):
        return then() if condition else otherwise()
    traces = _branch_traces(then, otherwise)
    pairs = list(zip(*(trace.results for trace in traces), strict=True))
    types, differing = [], []
    inner = symbols(
        *(
            x
            for trace in traces
            for x in Graph({}, {}, sync_points=tuple(trace.sync_points)).run_time_extents
        )
    )
    for position, (a, b) in enumerate(pairs):
        found = f"output {position} is {a} in one branch and {b} in the other"
        if a.dtype != b.dtype:
            raise Error(f"{found}; cast them to one dtype")
        if a.rank != b.rank:
            raise RanksDifferError(f"{found}, but ranks are fixed", ReturnCode.UNSUPPORTED)
        shape = []
        for options in zip(a.shape, b.shape, strict=True):
            if options[0] == options[1] and inner.isdisjoint(symbols(*options)):
                shape.append(options[0])
            else:
                differing.append((current_builder().new_symbol("chosen"), options))
                shape.append(differing[-1][0])
        types.append((a.dtype, tuple(shape)))
    closed = [_closed(trace, ()) for trace in traces]
    bodies = tuple(
        control_flow.Body(graph, tuple((name, options[side]) for name, options in differing))
        for side, (graph, _) in enumerate(closed)
    )
    defines = [name for name, _ in differing]
    token, *results = control_flow.branch(
        *(tensor for _, captured in closed for tensor in captured),
        condition=condition,
        bodies=bodies,
        types=tuple(types),
        defines=(*defines, *(x for body in bodies for x in body.graph.run_time_extents)),
    )
    current_builder().add_sync_point(token)
    return results


def _branch_traces(*functions: Callable[[], Sequence[Tensor]]) -> list[_Trace]:
    """A branch whose shapes cannot be right fails only the runs that take it."""
    outcomes: list[_Trace | RefutedError] = []
    for function in functions:
        try:
            outcomes.append(_trace(function))
        except RefutedError as error:
            outcomes.append(error)
    sound = [outcome for outcome in outcomes if isinstance(outcome, _Trace)]
    if not sound:
        raise next(outcome for outcome in outcomes if isinstance(outcome, RefutedError))

    def failing(error: RefutedError) -> _Trace:
        # The stand-ins are never computed.
        shapes = [[n if isinstance(n, int) else 0 for n in x.shape] for x in sound[0].results]
        trace = _trace(
            lambda: [
                broadcast_to(number(0, x.dtype), shape=tuple(shape))
                for x, shape in zip(sound[0].results, shapes, strict=True)
            ]
        )
        return replace(trace, checks=[Check(0, "==", 1, (str(error),))])

    return [x if isinstance(x, _Trace) else failing(x) for x in outcomes]


def repeat(
    limit: Extent | None,
    starts: Extent,
    initial: Sequence[Tensor],
    body: Callable[[Extent, Sequence[Tensor]], Iteration],
) -> tuple[Sequence[Tensor], Sequence[Tensor], Extent]:
    """Return the last carried values, each iteration's rows stacked, and the number of iterations.

    There are at most `limit` iterations, and none unless `starts` is above 0. `body` is given the
    loop index and the carried values, and may be traced several times.
    """
    builder = current_builder()
    count = builder.new_symbol("iterations")
    index = builder.new_symbol("index", None if limit is None or at_most(limit, 0) else limit - 1)
    trace, carried, goes_on, varying = _settled_trace(index, initial, body)
    graph, captured = _closed(trace, carried)
    start: list[tuple[Expr, Extent]] = [(count, 0)]
    after: list[tuple[Expr, Extent]] = [(count, count + 1)]
    for (position, axis), name in varying.items():
        start.append((name, initial[position].shape[axis]))
        after.append((name, trace.results[position].shape[axis]))

    condition: Extent = 1 if limit is None else limit - count
    total: Extent = count
    if limit is not None and at_most(1, starts) and at_most(1, goes_on):
        total = maximum(limit, 0)
    else:
        alive = builder.new_symbol("goes_on", signed=True)
        start.append((alive, starts))
        after.append((alive, goes_on))
        condition = minimum(condition, alive)

    types = [(x.dtype, x.shape) for x in carried]
    changing = symbols(index, *varying.values(), *graph.run_time_extents)
    checks: list[Check] = []
    for position, row in enumerate(trace.results[len(carried) :]):
        shape = tuple(
            n if changing.isdisjoint(symbols(n)) else builder.new_symbol("row") for n in row.shape
        )
        message = (
            *(f"scan output {position} is ", *shape_text(row.shape), " in iteration ", count),
            *(", but was ", *shape_text(shape), "; it must keep its shape"),
        )
        for held, extent in zip(shape, row.shape, strict=True):
            if isinstance(held, Expr) and held != extent:
                start.append((held, 0))
                after.append((held, extent))
                with builder.setting(scope=Scope(checks)):
                    require_equal(minimum(count, 1) * (held - extent), 0, *message)
        types.append((row.dtype, (total, *shape)))

    token, *results = control_flow.loop(
        *initial,
        *captured,
        start=tuple(start),
        condition=condition,
        index=index,
        count=count,
        carried=len(carried),
        bodies=(control_flow.Body(replace(graph, checks=(*graph.checks, *checks)), tuple(after)),),
        types=tuple(types),
        defines=(index, *(name for name, _ in start), *graph.run_time_extents),
    )
    builder.add_sync_point(token)
    return results[: len(carried)], results[len(carried) :], total


def _settled_trace(
    index: Expr, initial: Sequence[Tensor], body: Callable[[Extent, Sequence[Tensor]], Iteration]
) -> tuple[_Trace, list[Tensor], Extent, dict[tuple[int, int], Expr]]:
    """Trace again until every carried extent that an iteration changes has a symbol of its own."""
    varying: dict[tuple[int, int], Expr] = {}
    traced: list[Iteration] = []

    def shape_of(position: int) -> Shape:
        return tuple(varying.get((position, i), n) for i, n in enumerate(initial[position].shape))

    def results() -> list[Tensor]:
        traced.append(body(index, carried))
        return [*traced[-1].carried, *traced[-1].rows]

    while True:
        carried = [Tensor(x.dtype, shape_of(position)) for position, x in enumerate(initial)]
        with _tracing_again() if traced else nullcontext():
            trace, settled = _trace(results), len(varying)
        for position, (old, new) in enumerate(zip(carried, traced[-1].carried, strict=True)):
            found = f"carried value {position} goes from {old} to {new}"
            if old.dtype != new.dtype:
                raise Error(f"{found}; it must keep its dtype")
            if old.rank != new.rank:
                raise Error(f"{found}; it must keep its rank", ReturnCode.UNSUPPORTED)
            for axis in range(old.rank):
                if old.shape[axis] != new.shape[axis] and (position, axis) not in varying:
                    varying[position, axis] = current_builder().new_symbol("carried")
        if len(varying) == settled:
            return trace, carried, traced[-1].goes_on, varying


def _tracing_again() -> AbstractContextManager[None]:
    builder = current_builder()
    if builder.retracing_depth == limits.MAX_RESHAPING_LOOPS:
        found = "too many nested loops each change the shape of a carried value"
        remedy = "give the inner ones values of one shape"
        raise limits.past_limit(found, limits.MAX_RESHAPING_LOOPS, remedy)
    return builder.setting(retracing_depth=builder.retracing_depth + 1)


def _closed(trace: _Trace, own: Sequence[Tensor]) -> tuple[Graph, list[Tensor]]:
    """Return a body's graph, and the outer tensors that are its inputs after `own`."""
    new = {x: x for x in own}
    captured: dict[Tensor, Tensor] = {}

    def is_outer(x: Tensor) -> bool:
        return x.node is None or x.node.serial < trace.start

    def inside(x: Tensor) -> Tensor:
        if x not in new:
            new[x] = x if _can_share(x) else captured.setdefault(x, Tensor(x.dtype, x.shape))
        return new[x]

    for node in ancestors([*trace.sync_points, *trace.results], stop=is_outer):
        copy = node.applied_to(map(inside, node.inputs))
        new.update(zip(node.outputs, copy.outputs, strict=True))
    outputs = {str(position): inside(x) for position, x in enumerate(trace.results)}
    tokens = tuple(new[token] for token in trace.sync_points)
    graph = Graph(
        inputs={f"value {i}": x for i, x in enumerate([*own, *captured.values()])},
        outputs=outputs,
        checks=tuple(dict.fromkeys(trace.checks)),
        # A guard on constants must fail only a run that reaches it.
        assertions=assertions_among([*tokens, *outputs.values()]),
        sync_points=tokens,
    )
    return graph, list(captured)


def _can_share(x: Tensor) -> bool:
    """Say whether a body does better to know what an outer tensor is than to be handed it."""
    return x.made_by(extents) is not None or is_constant(x)
