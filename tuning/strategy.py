"""Which candidate to try next: the one that promises the most time for what its trial costs.

Nothing here knows what a knob means. What one kernel's trials show about a knob and its values
sets their promise for every kernel with the same algorithm.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

from ..ir.symbolic import Symbol
from ..schedules.choices import Choices

# The knobs that are not at their default, with their values.
Changes: TypeAlias = frozenset[tuple[str, str]]

# What a knob is expected to gain before anything is known of it.
_PRIOR_GAIN = 0.02
# One freak result must not draw the whole budget to its value.
_MAX_GAIN = 0.2
# The neighbours of a candidate that lost by this much are worth 1/e of the winner's.
_NEAR_MISS = 0.03
_RUNNERS_UP = 4
# A value that changes the later knobs may lose only for want of the right value of those.
_OPENING_WEIGHT = 0.5
# Even the most efficient kernel of its kind may be this far from what is possible.
_MIN_HEADROOM = 0.25


@dataclass(frozen=True)
class Move:
    """A candidate, and the one knob value that sets it apart from the config it comes from."""

    changes: Changes
    promise: float = 1.0  # relative to other moves of its knob, or with no knob a gain
    knob: str | None = None
    value: str = ""
    origin: Config | None = None

    @property
    def subject(self) -> object:
        """A knob that offers other values, after an earlier knob changed, counts as a new one."""
        if self.origin is None or self.knob is None:
            return None
        return self.knob, frozenset(self.origin.choices.offered[self.knob])


@dataclass(eq=False)
class Config:
    """A value for each knob, which has been timed. `speedup` is over the default."""

    choices: Choices
    speedup: float

    @cached_property
    def changes(self) -> Changes:
        return frozenset(self.choices.changes.items())

    @property
    def family(self) -> str:
        return self.choices.taken.get("algorithm", "")

    @cached_property
    def moves(self) -> list[Move]:
        """Change one knob. Later ones may depend on it, so they are kept, or else reset."""
        changes, moves = self.choices.changes, []
        earlier: dict[str, str] = {}
        for knob, options in self.choices.offered.items():
            others = [option for option in options if option != self.choices.taken[knob]]
            for rank, value in enumerate(others):
                for kept, share in ((changes, 1.0), (earlier, 0.4)):
                    wanted = {**kept, knob: value}
                    if value == options[0]:
                        del wanted[knob]
                    promise = share / (1 + rank / 3)
                    moves.append(Move(frozenset(wanted.items()), promise, knob, value, self))
            if knob in changes:
                earlier[knob] = changes[knob]
        return moves


@dataclass(eq=False)
class SearchState:
    """The local search for one kernel. `default_ms` is for all its uses in the untuned model."""

    default_ms: float
    flops: int  # of all its uses
    best: Config
    tried: set[Changes] = field(default_factory=set)
    hints: list[Move] = field(default_factory=list)
    runners_up: list[Config] = field(default_factory=list)
    # By knob and value, the best config that it has led to, and the knobs that it opened.
    openings: dict[tuple[str, str], tuple[Config, set[str]]] = field(default_factory=dict)
    misses: Counter[object] = field(default_factory=Counter)  # by `Move.subject`
    trial_seconds: float = 0.5

    @property
    def ms(self) -> float:
        return self.default_ms / self.best.speedup

    def note(self, move: Move, config: Config, is_better: bool) -> None:
        if move.origin is self.best and move.knob is not None and not is_better:
            before, key = self.best.choices.offered, (move.knob, move.value)
            offered = config.choices.offered.items()
            opened = {knob for knob, new in offered if set(new) - set(before.get(knob, ()))}
            known = self.openings.get(key)
            if opened and (known is None or known[0].speedup < config.speedup):
                self.openings[key] = config, opened
        for key, (base, opened) in self.openings.items():
            if move.origin is base and config.speedup > base.speedup:
                self.openings[key] = config, opened
        if is_better:
            self.best, config = config, self.best
        ranked = sorted([*self.runners_up, config], key=lambda config: -config.speedup)
        self.runners_up = ranked[:_RUNNERS_UP]

    def bases(self) -> Iterator[tuple[Config, float, list[Move]]]:
        """Yield the configs to go on from, each with its worth beside the best and its moves."""
        yield self.best, 1, self.best.moves
        for config in self.runners_up:
            behind = max(self.best.speedup / config.speedup - 1, 0)
            yield config, 0.3 * math.exp(-behind / _NEAR_MISS), config.moves
        for config, opened in self.openings.values():
            weight = _OPENING_WEIGHT * min(config.speedup / self.best.speedup, 1)
            yield config, weight, [move for move in config.moves if move.knob in opened]


class Strategy:
    def __init__(self, states: Sequence[SearchState], extents: Mapping[Symbol, int]) -> None:
        self._states, self._extents = states, extents
        # The sum and the count of gains, by algorithm and knob, and by those and the value.
        self._gains: dict[tuple[str, ...], tuple[float, int]] = defaultdict(lambda: (0.0, 0))

    def propose(self, count: int) -> list[tuple[SearchState, Move]]:
        """Return up to `count` candidates that were never tried, and count them as tried."""
        rates: dict[str, float] = defaultdict(float)
        for state in self._states:
            rates[state.best.family] = max(rates[state.best.family], state.flops / state.ms)
        ranked = []
        for state in self._states:
            efficiency = state.flops / state.ms / (rates[state.best.family] or 1)
            stake = state.ms * (1 + _MIN_HEADROOM - efficiency) / state.trial_seconds
            distinct: dict[Changes, tuple[float, Move]] = {}
            for promise, move in sorted(self._promises(state), key=lambda pair: -pair[0]):
                distinct.setdefault(move.changes, (promise, move))
            # A kernel's second candidate is chosen before its first has been heard from.
            for place, (promise, move) in enumerate(list(distinct.values())[:count]):
                ranked.append((stake * promise / (1 + place), state, move))
        ranked.sort(key=lambda row: -row[0])
        for _, state, move in ranked[:count]:
            state.tried.add(move.changes)
        return [(state, move) for _, state, move in ranked[:count]]

    def learn(self, state: SearchState, move: Move, speedup: float, is_better: bool) -> None:
        """Take in a trial. `speedup` is over the default, and 0 for a failure."""
        if not is_better:
            state.misses[move.subject] += 1
        if move.origin is None or move.knob is None:
            return
        gain = speedup / move.origin.speedup - 1
        # A lead that the trial could not confirm is mostly noise.
        gain = min(max(gain, 0), _MAX_GAIN) * (1 if is_better else 0.25)
        knob = (move.origin.family, move.knob)
        for key in (knob, (*knob, move.value)):
            total, count = self._gains[key]
            self._gains[key] = total + gain, count + 1

    def _promises(self, state: SearchState) -> Iterator[tuple[float, Move]]:
        for move in (*state.hints, *self._borrowed(state)):
            if move.changes not in state.tried:
                yield move.promise / (1 + state.misses[None]), move
        for config, weight, moves in state.bases():
            for move in moves:
                if move.changes in state.tried or move.knob is None:
                    continue
                if config.choices.matters(move.knob, self._extents):
                    total, count = self._gains[config.family, move.knob]
                    prior = move.promise * (_PRIOR_GAIN + total) / (1 + count)
                    total, count = self._gains[config.family, move.knob, move.value]
                    expected = (prior + total * move.promise) / (1 + count)
                    yield weight * expected / (1 + state.misses[move.subject] / 2), move

    def _borrowed(self, state: SearchState) -> Iterator[Move]:
        """Yield what won for other kernels with the same knobs, nearest in size first."""
        offered: Mapping[str, Sequence[str]] = state.best.choices.offered
        for other in self._states:
            if other.best.family == state.best.family and other.best.speedup > 1:
                changes = frozenset(
                    (k, v) for k, v in other.best.changes if v in offered.get(k, ())
                )
                likeness = min(state.ms, other.ms) / max(state.ms, other.ms)
                gain = min(other.best.speedup - 1, _MAX_GAIN)
                if changes:
                    yield Move(changes, gain * math.sqrt(likeness) / 4)
