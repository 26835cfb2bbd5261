"""The decisions that a schedule leaves open to the tuner."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from ..ir.symbolic import Extent, Symbol, substitute

T = TypeVar("T")


class StaleChoiceError(LookupError):
    """A wanted option is not one that the schedule offers."""


class Choices:
    """Answers a schedule's questions: with the wanted option, or else with its best guess.

    Options are known by labels, so that a set of answers is plain data. Which questions are asked
    may depend on earlier answers; `offered` and `taken` hold those of this one writing. If
    `is_lenient`, the best guess also stands in for a wanted option that is not offered.
    """

    def __init__(self, wanted: Mapping[str, str] | None = None, is_lenient: bool = False) -> None:
        self.wanted, self._is_lenient = dict(wanted or {}), is_lenient
        self.offered: dict[str, tuple[str, ...]] = {}
        self.taken: dict[str, str] = {}
        self.conditions: dict[str, Extent] = {}  # 0 for the shapes that an answer has no effect on

    def matters(self, question: str, extents: Mapping[Symbol, int]) -> bool:
        return substitute(self.conditions.get(question, 1), extents) != 0

    @property
    def changes(self) -> dict[str, str]:
        """The answers that are not the best guess."""
        return {q: answer for q, answer in self.taken.items() if answer != self.offered[q][0]}

    def pick(
        self,
        question: str,
        options: Iterable[T],
        label: Callable[[T], str] = str,
        also: Iterable[T] = (),
    ) -> T:
        """Return one of `options`: the best guess, and then the others, most promising first.

        `also` are valid but not worth suggesting, as a record from another size may want.
        """
        by_label: dict[str, T] = {}
        for option in options:
            by_label.setdefault(label(option), option)
        answer = self.wanted.get(question, next(iter(by_label)))
        for option in also if answer not in by_label else ():
            if label(option) == answer:
                by_label[answer] = option
                break
        if answer not in by_label:
            if not self._is_lenient:
                raise StaleChoiceError(f"{question} cannot be {answer!r}")
            answer = next(iter(by_label))
        self.offered[question], self.taken[question] = tuple(by_label), answer
        return by_label[answer]

    def number(self, question: str, guess: int, others: Iterable[int], most: int = 0) -> int:
        """Pick a size, suggesting those nearest to `guess` first. Any up to `most` is valid."""
        nearest = sorted({n for n in others if n > 0}, key=lambda n: (abs(math.log(n / guess)), n))
        return self.pick(question, [guess, *nearest], also=range(1, most + 1))

    def flag(self, question: str, guess: bool) -> bool:
        return self.pick(question, [guess, not guess], lambda flag: "yes" if flag else "no")
