"""Tuning knobs: the decisions that a schedule leaves to the autotuner."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from ..ir.symbolic import Extent, Symbol, substitute

T = TypeVar("T")


class Choices:
    """A config: each knob that a schedule declares takes its wanted value, or else its default.

    Values are known by labels, so that a config is plain data. Which knobs exist may depend on
    earlier values; `offered` and `taken` hold those of this one emission.
    """

    def __init__(self, wanted: Mapping[str, str] | None = None) -> None:
        self.wanted = dict(wanted or {})
        self.offered: dict[str, tuple[str, ...]] = {}
        self.taken: dict[str, str] = {}
        self.conditions: dict[str, Extent] = {}  # 0 for the shapes that a knob has no effect on

    def matters(self, knob: str, extents: Mapping[Symbol, int]) -> bool:
        return substitute(self.conditions.get(knob, 1), extents) != 0

    @property
    def changes(self) -> dict[str, str]:
        """The knobs that are not at their default."""
        return {knob: value for knob, value in self.taken.items() if value != self.offered[knob][0]}

    def pick(
        self,
        knob: str,
        options: Iterable[T],
        label: Callable[[T], str] = str,
        also: Iterable[T] = (),
    ) -> T:
        """Declare a knob and return its value. `options` are the default, then the most promising.

        `also` are valid but not worth searching, as a record from another size may want.
        """
        by_label: dict[str, T] = {}
        for option in options:
            by_label.setdefault(label(option), option)
        default = next(iter(by_label))
        value = self.wanted.get(knob, default)
        if value not in by_label:
            by_label |= {label(option): option for option in also if label(option) == value}
        if value not in by_label:
            value = default
        self.offered[knob], self.taken[knob] = tuple(by_label), value
        return by_label[value]

    def number(self, knob: str, default: int, others: Iterable[int], most: int = 0) -> int:
        """Pick a size, suggesting those nearest to `default` first. Any up to `most` is valid."""
        nearest = sorted(
            {n for n in others if n > 0}, key=lambda n: (abs(math.log(n / default)), n)
        )
        return self.pick(knob, [default, *nearest], also=range(1, most + 1))

    def flag(self, knob: str, default: bool) -> bool:
        return self.pick(knob, [default, not default], lambda flag: "yes" if flag else "no")
