"""Translating nodes in order, where only a run can tell the rank of some node's result.

Such a node has a condition, and a rank for each of its two values. The nodes after it are tried
with both. If one fails, the other is taken and the condition is checked in the run. If the ranks
come together again, the nodes up to there become the two bodies of a branch.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TypeAlias

import onnx

from ....ir import limits
from ....ir.builder import Scope, current_builder, translating
from ....ir.checks import Message, require_equal
from ....ir.graph import Tensor
from ....ir.operator import known_value
from ....ir.symbolic import Extent, Symbol, as_atom, substitute
from ....runtime.errors import Error
from ...ops.movement import reshape
from ..common.operands import RankFromInputError
from .flattening import choose_values
from .ordering import describe, needed_nodes, reads
from .values import Listed, Maybe, Stacked, Value

Values: TypeAlias = MutableMapping[str, Value]
_RANDOM = ("Random", "Bernoulli", "Multinomial")


class TwoRanksError(RankFromInputError):
    """A result's rank depends on `condition`, which is 0 or 1.

    `usual` is the value to take if nothing else decides, and `demands` says for each value what
    a run must then satisfy. Without `usual`, the model is refused with `message`.
    `squeezed` is the extent, if any, that is 1 where the condition is set.
    """

    def __init__(
        self,
        message: str,
        leaves: Sequence[Tensor],
        condition: Extent,
        demands: tuple[Message, Message],
        usual: int | None = None,
        squeezed: Extent | None = None,
    ) -> None:
        super().__init__(message, leaves)
        self.condition, self.demands, self.usual = condition, demands, usual
        self.squeezed = squeezed

    def refusal(self) -> RankFromInputError:
        """Return an error that no node around this one takes for its own."""
        return RankFromInputError(str(self), self._leaves)


def as_assumed(condition: Extent) -> Extent:
    """Return a condition's value if the current scope has settled it, and else the condition."""
    return current_builder().scope.symbols_of.get((as_assumed, condition), (condition,))[0]


def _assume(condition: Extent, value: int) -> None:
    current_builder().scope.symbols_of[as_assumed, condition] = (value,)


@dataclass
class _Trial:
    """The nodes as far as `position`, translated with one value of a condition and not kept."""

    scope: Scope
    values: Values
    position: int
    error: Error | None = None


class Walk:
    """`translate` adds one node's results to the values. `ranks` are those that outputs declare."""

    def __init__(
        self,
        nodes: Sequence[onnx.NodeProto],
        outputs: Sequence[str],
        translate: Callable[[onnx.NodeProto, Values], None],
        ranks: Mapping[str, int],
    ) -> None:
        self._nodes, self._translate, self._ranks = nodes, translate, ranks
        self._last_use = {name: i for i, node in enumerate(nodes) for name in reads(node)}
        self._last_use |= dict.fromkeys(outputs, len(nodes))

    def run(self, values: Values, start: int = 0, end: int | None = None) -> None:
        position = start
        while position < (len(self._nodes) if end is None else end):
            position = self._step(position, values)

    def _step(self, position: int, values: Values) -> int:
        """Translate a node, with any that share its branch. Return the position of the next."""
        try:
            self._translate(self._nodes[position], values)
        except TwoRanksError as error:
            fork = error
        else:
            return position + 1
        if current_builder().open_ranks == limits.MAX_OPEN_RANKS:
            return self._take(fork, fork.usual, position)
        with _one_more_open():
            trials = self._try_both(fork.condition, position, values)
        sound = [side for side, trial in enumerate(trials) if trial.error is None]
        if len(sound) == 1:
            return self._take(fork, sound[0], position, trials[1 - sound[0]].error)
        end = trials[0].position
        live = self._live_results(position, end)
        if all(_have_one_rank(*(trial.values[name] for trial in trials)) for name in live):
            self._branch(fork.condition, position, end, live, values)
            for name in live:
                kept, dropped = (trial.values[name] for trial in trials)
                values[name] = _with_one_formula(values[name], kept, dropped, fork.squeezed)
            return end
        declared = [side for side in sound if self._is_as_declared(trials[side], live)]
        if fork.usual is None and len(declared) == 1:
            return self._take(fork, declared[0], position)
        return self._take(fork, fork.usual, position)

    def _take(
        self, fork: TwoRanksError, side: int | None, position: int, misfit: Error | None = None
    ) -> int:
        """Go on with one value of the condition, from the same node."""
        if side is None:
            raise fork.refusal()
        reason = f", or else {misfit}" if misfit else ", as the rank of its result is fixed"
        with translating(describe(self._nodes[position])):
            require_equal(fork.condition, side, *fork.demands[side], reason)
        _assume(fork.condition, side)
        return position

    def _try_both(self, condition: Extent, start: int, values: Values) -> list[_Trial]:
        """Go on until one trial fails, or both have results that are alike, or the nodes end."""
        builder, trials = current_builder(), []
        for side in 0, 1:
            with builder.body() as scope:
                _assume(condition, side)
            trials.append(_Trial(scope, ChainMap({}, values), start))
        while True:
            behind = min(trials, key=lambda trial: trial.position)
            if behind.position == len(self._nodes):
                return trials
            try:
                with builder.setting(scope=behind.scope):
                    behind.position = self._step(behind.position, behind.values)
            except Error as error:
                behind.error = error
                return trials
            if start < trials[0].position == trials[1].position:
                live = self._live_results(start, behind.position)
                if all(_are_alike(*(trial.values[name] for trial in trials)) for name in live):
                    return trials

    def _live_results(self, start: int, end: int) -> list[str]:
        """Return the values that follow from the node at `start`, and are used from `end` on."""
        found = dict.fromkeys(self._nodes[start].output)
        for node in self._nodes[start + 1 : end]:
            # A draw must not be made once in the branch and again after it.
            if node.op_type.startswith(_RANDOM) or any(x in found for x in reads(node) if x):
                found |= dict.fromkeys(node.output)
        return [name for name in found if name and self._last_use.get(name, -1) >= end]

    def _is_as_declared(self, trial: _Trial, names: Sequence[str]) -> bool:
        results = [(trial.values[name], self._ranks[name]) for name in names if name in self._ranks]
        return all(isinstance(x, Tensor) and x.rank == rank for x, rank in results)

    def _branch(
        self, condition: Extent, start: int, end: int, live: Sequence[str], values: Values
    ) -> None:
        def body(side: int) -> list[Value]:
            own = ChainMap({}, values)
            _assume(condition, side)
            self.run(own, start, end)
            return [own[name] for name in live]

        source = describe(self._nodes[start])
        with _one_more_open(), current_builder().setting(source=source):
            results = choose_values(condition, lambda: body(1), lambda: body(0))
        values.update(zip(live, results, strict=True))
        # What only happened to lie between is made again, so that what is known of it stays known.
        between = [x for x in self._nodes[start:end] if not any(y in values for y in x.output)]
        made = [name for node in between for name in node.output if name]
        others = [name for name in made if self._last_use.get(name, -1) >= end]
        Walk(needed_nodes(between, values, others), others, self._translate, {}).run(values)


def _with_one_formula(result: Value, kept: Value, dropped: Value, squeezed: Extent | None) -> Value:
    """Give a branch's result a shape that is known before the run, if one holds for both bodies."""
    atom = None if squeezed is None else as_atom(squeezed)
    match result, kept, dropped, atom:
        case Tensor() as x, Tensor(shape=general), Tensor(shape=at_one), Symbol() as extent:
            if tuple(substitute(n, {extent: 1}) for n in general) == at_one:
                return reshape(x, shape=general)
    return result


def _one_more_open() -> AbstractContextManager[None]:
    builder = current_builder()
    return builder.setting(open_ranks=builder.open_ranks + 1)


def _have_one_rank(a: Value | None, b: Value | None) -> bool:
    return len({*_ranks(a), *_ranks(b)}) <= 1


def _ranks(value: Value | None) -> list[int]:
    match value:
        case Listed():
            return [x.rank for x in value.items]
        case Stacked():
            return [len(value.element_shape)]
        case Maybe():
            return _ranks(value.element)
    return [] if value is None else [value.rank]


def _are_alike(a: Value, b: Value) -> bool:
    """Say whether a branch could end here and hide nothing that later nodes may need fixed."""
    if not isinstance(a, Tensor) or not isinstance(b, Tensor) or a.rank != b.rank:
        return False
    if known_value(a) is not None or known_value(b) is not None:
        return False
    extents = zip(a.shape, b.shape, strict=True)
    return all(m == n for m, n in extents if isinstance(m, int) and isinstance(n, int))
