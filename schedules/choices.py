"""The decisions that a schedule leaves open to the tuner."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")


class StaleChoiceError(LookupError):
    """A wanted option is not one that the schedule offers."""


class Choices:
    """Answers a schedule's questions: with the wanted option, or else with its best guess.

    Options are known by labels, so that a set of answers is plain data. Which questions are asked
    may depend on earlier answers; `offered` and `taken` hold those of this one writing.
    """

    def __init__(self, wanted: Mapping[str, str] | None = None) -> None:
        self.wanted = dict(wanted or {})
        self.offered: dict[str, tuple[str, ...]] = {}
        self.taken: dict[str, str] = {}

    def pick(self, question: str, options: Iterable[T], label: Callable[[T], str] = str) -> T:
        """Return one of `options`, which come best guess first."""
        by_label: dict[str, T] = {}
        for option in options:
            by_label.setdefault(label(option), option)
        answer = self.wanted.get(question, next(iter(by_label)))
        if answer not in by_label:
            raise StaleChoiceError(f"{question} cannot be {answer!r}")
        self.offered[question], self.taken[question] = tuple(by_label), answer
        return by_label[answer]
