"""Which candidate to try next: the one that promises the most time for what its trial costs.

Nothing here knows what a question means. What one kernel's trials show about a question and its
options sets their promise for every kernel with the same algorithm.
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

# The answers that depart from the default.
Changes: TypeAlias = frozenset[tuple[str, str]]

# What a question is expected to gain before anything is known of it.
_PRIOR_GAIN = 0.02
# One freak result must not draw the whole budget to its option.
_MAX_GAIN = 0.2
# The neighbours of a candidate that lost by this much are worth 1/e of the winner's.
_NEAR_MISS = 0.03
_RUNNERS_UP = 4
# An answer that changes the later options may lose only for want of the right one of those.
_OPENING_WEIGHT = 0.5
# Even the most efficient kernel of its kind may be this far from what is possible.
_MIN_HEADROOM = 0.25


@dataclass(frozen=True)
class Move:
    """A candidate, and the one answer that sets it apart from the spot that it comes from."""

    changes: Changes
    promise: float = 1.0  # relative to other moves of its question, or with no question a gain
    question: str | None = None
    answer: str = ""
    origin: Spot | None = None

    @property
    def subject(self) -> object:
        """A question with other options, after another earlier answer, is as good as a new one."""
        if self.origin is None or self.question is None:
            return None
        return self.question, frozenset(self.origin.choices.offered[self.question])


@dataclass(eq=False)
class Spot:
    """A set of answers that has been timed. `speedup` is over the default."""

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
        """Change one answer. Later ones may depend on it, so they are kept, or else forgotten."""
        changes, moves = self.choices.changes, []
        earlier: dict[str, str] = {}
        for question, options in self.choices.offered.items():
            others = [option for option in options if option != self.choices.taken[question]]
            for rank, answer in enumerate(others):
                for kept, share in ((changes, 1.0), (earlier, 0.4)):
                    wanted = {**kept, question: answer}
                    if answer == options[0]:
                        del wanted[question]
                    promise = share / (1 + rank / 3)
                    moves.append(Move(frozenset(wanted.items()), promise, question, answer, self))
            if question in changes:
                earlier[question] = changes[question]
        return moves


@dataclass(eq=False)
class Climb:
    """The search for one kernel. `default_ms` is what all its uses take in the untuned model."""

    default_ms: float
    flops: int  # of all its uses
    best: Spot
    tried: set[Changes] = field(default_factory=set)
    hints: list[Move] = field(default_factory=list)
    runners_up: list[Spot] = field(default_factory=list)
    # By question and answer, the best spot that it has led to, and the questions that it opened.
    openings: dict[tuple[str, str], tuple[Spot, set[str]]] = field(default_factory=dict)
    misses: Counter[object] = field(default_factory=Counter)  # by `Move.subject`
    trial_seconds: float = 0.5

    @property
    def ms(self) -> float:
        return self.default_ms / self.best.speedup

    def note(self, move: Move, spot: Spot, is_better: bool) -> None:
        if move.origin is self.best and move.question is not None and not is_better:
            before, key = self.best.choices.offered, (move.question, move.answer)
            opened = {q for q, new in spot.choices.offered.items() if {*new} - {*before.get(q, ())}}
            if opened and (
                key not in self.openings or self.openings[key][0].speedup < spot.speedup
            ):
                self.openings[key] = spot, opened
        for key, (base, opened) in self.openings.items():
            if move.origin is base and spot.speedup > base.speedup:
                self.openings[key] = spot, opened
        if is_better:
            self.best, spot = spot, self.best
        ranked = sorted([*self.runners_up, spot], key=lambda spot: -spot.speedup)
        self.runners_up = ranked[:_RUNNERS_UP]

    def bases(self) -> Iterator[tuple[Spot, float, list[Move]]]:
        """Yield the spots to go on from, each with its worth beside the best and its moves."""
        yield self.best, 1, self.best.moves
        for spot in self.runners_up:
            behind = max(self.best.speedup / spot.speedup - 1, 0)
            yield spot, 0.3 * math.exp(-behind / _NEAR_MISS), spot.moves
        for spot, opened in self.openings.values():
            weight = _OPENING_WEIGHT * min(spot.speedup / self.best.speedup, 1)
            yield spot, weight, [move for move in spot.moves if move.question in opened]


class Strategy:
    def __init__(self, climbs: Sequence[Climb], extents: Mapping[Symbol, int]) -> None:
        self._climbs, self._extents = climbs, extents
        # The sum and the count of gains, by algorithm and question, and by those and the answer.
        self._gains: dict[tuple[str, ...], tuple[float, int]] = defaultdict(lambda: (0.0, 0))

    def propose(self, count: int) -> list[tuple[Climb, Move]]:
        """Return up to `count` candidates that were never tried, and count them as tried."""
        rates: dict[str, float] = defaultdict(float)
        for climb in self._climbs:
            rates[climb.best.family] = max(rates[climb.best.family], climb.flops / climb.ms)
        ranked = []
        for climb in self._climbs:
            efficiency = climb.flops / climb.ms / (rates[climb.best.family] or 1)
            stake = climb.ms * (1 + _MIN_HEADROOM - efficiency) / climb.trial_seconds
            distinct: dict[Changes, tuple[float, Move]] = {}
            for promise, move in sorted(self._promises(climb), key=lambda pair: -pair[0]):
                distinct.setdefault(move.changes, (promise, move))
            # A kernel's second candidate is chosen before its first has been heard from.
            for place, (promise, move) in enumerate(list(distinct.values())[:count]):
                ranked.append((stake * promise / (1 + place), climb, move))
        ranked.sort(key=lambda row: -row[0])
        for _, climb, move in ranked[:count]:
            climb.tried.add(move.changes)
        return [(climb, move) for _, climb, move in ranked[:count]]

    def learn(self, climb: Climb, move: Move, speedup: float, is_better: bool) -> None:
        """Take in a trial. `speedup` is over the default, and 0 for a failure."""
        climb.misses[move.subject] += not is_better
        if move.origin is None or move.question is None:
            return
        gain = speedup / move.origin.speedup - 1
        # A lead that the trial could not confirm is mostly noise.
        gain = min(max(gain, 0), _MAX_GAIN) * (1 if is_better else 0.25)
        question = (move.origin.family, move.question)
        for key in (question, (*question, move.answer)):
            total, count = self._gains[key]
            self._gains[key] = total + gain, count + 1

    def _promises(self, climb: Climb) -> Iterator[tuple[float, Move]]:
        for move in (*climb.hints, *self._borrowed(climb)):
            if move.changes not in climb.tried:
                yield move.promise / (1 + climb.misses[None]), move
        for spot, weight, moves in climb.bases():
            for move in moves:
                if move.changes in climb.tried or move.question is None:
                    continue
                if spot.choices.matters(move.question, self._extents):
                    total, count = self._gains[spot.family, move.question]
                    prior = move.promise * (_PRIOR_GAIN + total) / (1 + count)
                    total, count = self._gains[spot.family, move.question, move.answer]
                    expected = (prior + total * move.promise) / (1 + count)
                    yield weight * expected / (1 + climb.misses[move.subject] / 2), move

    def _borrowed(self, climb: Climb) -> Iterator[Move]:
        """Yield what won for other kernels that are asked the same, nearest in size first."""
        offered: Mapping[str, Sequence[str]] = climb.best.choices.offered
        for other in self._climbs:
            if other.best.family == climb.best.family and other.best.speedup > 1:
                changes = frozenset(
                    (q, a) for q, a in other.best.changes if a in offered.get(q, ())
                )
                likeness = min(climb.ms, other.ms) / max(climb.ms, other.ms)
                gain = min(other.best.speedup - 1, _MAX_GAIN)
                if changes:
                    yield Move(changes, gain * math.sqrt(likeness) / 4)
