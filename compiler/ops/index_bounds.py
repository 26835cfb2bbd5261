"""Keeps the reads of a user's tensor expression inside their tensors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tvm import tirx

from ...ir.checks import require_at_most
from ...ir.symbolic import (
    Extent,
    Symbol,
    at_most,
    minimum,
    product,
    slope,
    substitute,
    symbol,
    symbols,
)
from ...ir.te import INDEX_ARITHMETIC, Scalar, dtype_of, extent_of, spelled, to_tir

_TRUNCATING = {tirx.Div: tirx.FloorDiv, tirx.Mod: tirx.FloorMod}


@dataclass(frozen=True)
class Scope:
    """What is known about the indices at one place in a rule."""

    indices: Mapping[Scalar, Extent] = field(default_factory=dict)  # by the user's variable
    loops: Mapping[Symbol, Scalar] = field(default_factory=dict)  # our variable for each
    facts: tuple[Extent, ...] = ()  # each is at least 0
    is_guarded: bool = False

    def looping(self, theirs: Scalar, ours: Scalar, start: Extent, extent: Extent) -> Scope:
        """Enter a loop, in which their variable is `start` plus ours, which counts from 0."""
        index = symbol(f"\0{len(self.loops)}", extent - 1)  # no input's extent has such a name
        (key,) = index.symbols
        return replace(
            self, indices={**self.indices, theirs: start + index}, loops={**self.loops, key: ours}
        )

    def assuming(self, condition: Scalar, holds: bool) -> Scope:
        return replace(self, facts=(*self.facts, *self._facts(condition, holds)), is_guarded=True)

    def index(self, expr: Scalar) -> Extent | None:
        """Return an expression's value, if it is only arithmetic on loop indices and extents."""
        kind = type(expr)
        if dtype_of(expr) not in ("int32", "int64"):
            return None
        if kind in (tirx.IntImm, tirx.Var):
            return extent_of(expr, self.indices)
        if kind is tirx.Cast:
            return self.index(expr.value)
        rounding_down = _TRUNCATING.get(kind, kind)
        if rounding_down not in INDEX_ARITHMETIC:
            return None
        a, b = self.index(expr.a), self.index(expr.b)
        if a is None or b is None or (kind in _TRUNCATING and not self._proves(a)):
            return None
        if rounding_down in (tirx.FloorDiv, tirx.FloorMod) and not self._is_positive(b):
            return None
        return INDEX_ARITHMETIC[rounding_down](a, b)

    def to_tir(self, index: Extent) -> Scalar:
        return spelled(index, self.loops)

    def is_inside(self, index: Extent, extent: Extent, role: str) -> bool:
        """Say whether an index is sure to be in range, after any checks on the extents.

        The range of a linear index that is always read is exact, so a bad one is refused.
        """
        if self._proves(index) and self._proves(extent - 1 - index):
            return True
        ends = None if self.is_guarded else self._ends(index)
        if ends is None:
            return False
        runs = minimum(self._iterations(), 1)
        message = (
            *(f"{role} is read from ", ends[0], " to ", ends[1], ", but its extent is ", extent),
            "; give operands that fit, or guard the read with te.if_then_else",
        )
        require_at_most(0, runs * ends[0], *message)
        require_at_most(runs * (ends[1] + 1), extent, *message)
        return True

    def clamped(self, index: Scalar, extent: Extent, role: str) -> Scalar:
        """Return the position in range that is nearest to an int64 expression."""
        runs = minimum(self._iterations(), 1)
        require_at_most(runs, extent, f"{role} is empty; it must have an element to read")
        return tirx.Max(tirx.Min(index, to_tir(extent - 1)), to_tir(0))

    def _iterations(self) -> Extent:
        return product(_last(loop) + 1 for loop in self.loops)

    def _is_positive(self, divisor: Extent) -> bool:
        # A factor of the number of iterations is 0 only if there are none.
        return at_most(1, divisor) or (at_most(0, divisor) and self._iterations() % divisor == 0)

    def _proves(self, goal: Extent) -> bool:
        return any(at_most(fact, goal) for fact in (0, *self.facts))

    def _ends(self, index: Extent) -> tuple[Extent, Extent] | None:
        low = high = substitute(index, dict.fromkeys(self.loops, 0))
        for loop in symbols(index) & self.loops.keys():
            step = slope(index, symbol(loop.name, loop.last))
            if step is None or symbols(step) & self.loops.keys():
                return None
            if at_most(0, step):
                high += step * _last(loop)
            elif at_most(step, 0):
                low += step * _last(loop)
            else:
                return None
        return low, high

    def _facts(self, condition: Scalar, holds: bool) -> Iterator[Extent]:
        kind = type(condition)
        if kind is tirx.Not:
            yield from self._facts(condition.a, not holds)
        elif kind is (tirx.And if holds else tirx.Or):
            yield from self._facts(condition.a, holds)
            yield from self._facts(condition.b, holds)
        elif kind in (tirx.LT, tirx.LE, tirx.GT, tirx.GE):
            sides: Sequence[Extent | None] = self.index(condition.a), self.index(condition.b)
            small, large = sides if kind in (tirx.LT, tirx.LE) else reversed(sides)
            if small is not None and large is not None:
                margin = large - small - 1 if kind in (tirx.LT, tirx.GT) else large - small
                yield margin if holds else -margin - 1


def _last(loop: Symbol) -> Extent:
    assert loop.last is not None
    return loop.last
