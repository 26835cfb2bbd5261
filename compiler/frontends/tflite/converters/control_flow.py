"""IF, WHILE, and the call of a composite operator's decomposition."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from .....ir.graph import Tensor
from .....ir.operator import from_known, known_value, require_dtype
from .....ir.symbolic import Extent, ceil_div, maximum, minimum
from ....ops.movement import reshape
from ...common.control_flow import Iteration, choose, repeat
from ...common.dynamic_shapes import is_from_data, named
from ...common.indices import extents
from ...common.operands import known_flag
from ...common.unsupported import unsupported
from ..model import Entry, Operation, Subgraph, damaged
from ..registry import Takes, converter
from ..translation import Translator
from ..values import Value


@converter("STABLEHLO_COMPOSITE", takes=Takes.HANDLES)
def composite(
    *operands: Value, decomposition_subgraph: Subgraph, translator: Translator
) -> list[Value]:
    return translator.call(decomposition_subgraph, operands)


@converter("IF", takes=Takes.HANDLES)
def if_else(
    condition: Value,
    *operands: Value | None,
    then_subgraph: Subgraph,
    else_subgraph: Subgraph,
    translator: Translator,
    outputs: Sequence[Entry],
) -> list[Value]:
    arguments = [x for x in operands if x]
    state = _CarriedState(translator, then_subgraph, else_subgraph)

    def branch(graph: Subgraph) -> list[Tensor]:
        _require_outputs(graph, len(outputs))
        inner = state.translator_with(state.of(translator))
        return [*map(_tensor, inner.call(graph, arguments)), *state.of(inner)]

    results = choose(_flag(condition), lambda: branch(then_subgraph), lambda: branch(else_subgraph))
    state.store(translator, results[len(outputs) :])
    return list(map(Value, results[: len(outputs)]))


@converter("WHILE", takes=Takes.HANDLES)
def while_loop(
    *initial: Value, cond_subgraph: Subgraph, body_subgraph: Subgraph, translator: Translator
) -> list[Value]:
    """The format carries everything that a loop uses. Only what must be is carried here.

    So weights stay constants, and a counter is an extent, by which indexing is a view.
    """
    _require_outputs(cond_subgraph, 1)
    _require_outputs(body_subgraph, len(initial))
    pairs = list(zip(body_subgraph.inputs, body_subgraph.outputs.values(), strict=False))
    invariants = {i: initial[i] for i, (old, new) in enumerate(pairs) if old is new}
    counters = _counters(body_subgraph, initial)
    carried = [i for i in range(len(initial)) if i not in invariants and i not in counters]
    limit = _trip_count(cond_subgraph, counters, invariants)
    state = _CarriedState(translator, cond_subgraph, body_subgraph)

    def values_at(index: Extent, tensors: Sequence[Tensor]) -> list[Value]:
        values = invariants | {i: counter.at(index) for i, counter in counters.items()}
        values |= dict(zip(carried, map(Value, tensors), strict=False))
        return [values[i] for i in range(len(initial))]

    def goes_on(scope: Translator, values: Sequence[Value]) -> Extent:
        return _flag(scope.call(cond_subgraph, values)[0]) if limit is None else 1

    def iteration(index: Extent, tensors: Sequence[Tensor]) -> Iteration:
        inner = state.translator_with(tensors[len(carried) :])
        results = inner.call(body_subgraph, values_at(index, tensors))
        flag = goes_on(inner, results)
        return Iteration([*(_tensor(results[i]) for i in carried), *state.of(inner)], (), flag)

    starts = goes_on(translator, initial)
    first = [*(_tensor(initial[i]) for i in carried), *state.of(translator)]
    last, _, count = repeat(limit, starts, first, iteration)
    state.store(translator, last[len(carried) :])
    return values_at(count, last)


class _CarriedState:
    """The variables that go into the subgraphs of a branch or a loop, and come out of them."""

    def __init__(self, outer: Translator, *graphs: Subgraph) -> None:
        self._outer = outer
        self._keys = list(outer.state) if any(graph.uses_state for graph in graphs) else []

    def of(self, translator: Translator) -> list[Tensor]:
        return [translator.read(key).tensor for key in self._keys]

    def store(self, translator: Translator, tensors: Sequence[Tensor]) -> None:
        for key, tensor in zip(self._keys, tensors, strict=True):
            translator.write(key, Value(tensor, translator.read(key).quant))

    def translator_with(self, tensors: Sequence[Tensor]) -> Translator:
        inner = replace(self._outer, state=dict(self._outer.state))
        self.store(inner, tensors)
        return inner


@dataclass(frozen=True)
class _Counter:
    """An integer to which each iteration adds a constant."""

    like: Tensor
    start: Extent
    step: int

    def at(self, index: Extent) -> Value:
        value = from_known(self.start + self.step * index, self.like.dtype)
        return Value(reshape(value, shape=self.like.shape))


def _counters(body: Subgraph, initial: Sequence[Value]) -> dict[int, _Counter]:
    found, makers = {}, _makers(body)
    rows = zip(body.inputs, body.outputs.values(), initial, strict=False)
    for position, (old, new, first) in enumerate(rows):
        maker, start = makers.get(new), known_value(first.tensor)
        if maker is None or maker.kind != "ADD" or start is None or not _is_count(first.tensor):
            continue
        others = [x for x in maker.inputs if x is not old]
        is_plain = len(maker.inputs) == 2 and not maker.options.get("fused_activation_function")
        step = others[0].data if is_plain and len(others) == 1 and others[0] else None
        if step is None or step.dtype != first.dtype or step.size != 1 or step.ndim > start.ndim:
            continue
        found[position] = _Counter(first.tensor, start.item(), step.item())
    return found


def _trip_count(
    test: Subgraph, counters: Mapping[int, _Counter], invariants: Mapping[int, Value]
) -> Extent | None:
    """Return the number of iterations, if the condition only holds counters below fixed bounds."""
    makers, positions = _makers(test), {entry: i for i, entry in enumerate(test.inputs)}
    comparisons = [x for x in test.operations if x.kind != "LOGICAL_AND"]
    (result,) = test.outputs.values()
    if test.uses_state or result not in makers or test.needed_for([result]) != test.operations:
        return None
    joined = (x for each in test.operations if each.kind == "LOGICAL_AND" for x in each.inputs)
    if not comparisons or not all(x in makers for x in joined):
        return None
    trips = []
    for comparison in comparisons:
        match comparison.kind, comparison.inputs:
            case "LESS", (Entry() as left, Entry() as right):
                counter = counters.get(positions.get(left, -1))
                bound = _fixed(right, invariants.get(positions.get(right, -1)))
            case _:
                return None
        if counter is None or counter.step < 1 or bound is None or not _is_count(bound):
            return None
        (end,) = extents(bound, "the loop's bound")
        trips.append(ceil_div(end - counter.start, counter.step))
    count = maximum(reduce(minimum, trips), 0)
    return named([count], "limit")[0] if is_from_data(count) else count


def _fixed(entry: Entry, invariant: Value | None) -> Tensor | None:
    if invariant:
        return invariant.tensor
    return None if entry.data is None else from_known(entry.data, entry.dtype)


def _makers(graph: Subgraph) -> dict[Entry | None, Operation]:
    return {y: operation for operation in graph.operations for y in operation.outputs}


def _is_count(x: Tensor) -> bool:
    return x.dtype in ("int32", "int64") and x.size == 1


def _flag(condition: Value) -> Extent:
    require_dtype(condition.tensor, ["bool"], "the condition")
    return known_flag(condition.tensor, "the condition")


def _tensor(x: Value) -> Tensor:
    if x.variable is not None:
        raise unsupported("the run chooses a variable's handle; read each variable by its own")
    return x.tensor


def _require_outputs(graph: Subgraph, count: int) -> None:
    if len(graph.outputs) != count:
        raise damaged(f"subgraph {graph.index} has {len(graph.outputs)} outputs, and needs {count}")
