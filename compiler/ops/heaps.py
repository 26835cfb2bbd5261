"""The order of elements, and a binary heap for procedures that rank them."""

from __future__ import annotations

from collections.abc import Callable

from ...ir import scalar
from ...ir.symbolic import Extent
from ...ir.te import Scalar, dtype_of
from .procedures import Procedure


def sorts_before(a: Scalar, b: Scalar) -> Scalar:
    """The order of `np.sort`: NaN is after every number, and false before true."""
    if dtype_of(a) == "bool":
        return scalar.logical_and(scalar.logical_not(a), b)
    if not scalar.is_float(a):
        return scalar.less(a, b)
    # No comparison is negated here or below: stock TVM would turn `not a < b` into `b <= a`.
    ends_in_nan = scalar.logical_and(scalar.is_nan(b), scalar.logical_not(scalar.is_nan(a)))
    return scalar.logical_or(scalar.less(a, b), ends_in_nan)


def outranks(
    beats: Callable[[Scalar, Scalar], Scalar], a: Scalar, b: Scalar, wins_tie: Scalar
) -> Scalar:
    """Say whether `a` beats `b`, or they tie and `wins_tie` holds. Two NaNs tie."""
    both_nan = scalar.logical_and(scalar.is_nan(a), scalar.is_nan(b))
    ties = scalar.logical_or(scalar.equal(a, b), both_nan)
    return scalar.logical_or(beats(a, b), scalar.logical_and(ties, wins_tie))


class Heap:
    """Indices, with the one that is `above` all the others on top."""

    def __init__(
        self, p: Procedure, capacity: Extent, above: Callable[[Scalar, Scalar], Scalar]
    ) -> None:
        self._p, self._above = p, above
        self._items = p.array("int64", [capacity])
        self._size = p.variable(0)

    @property
    def size(self) -> Scalar:
        return self._size.value

    @property
    def top(self) -> Scalar:
        return self._items[0]

    def append(self, item: Scalar) -> None:
        """Add an item out of order. Call `arrange` after the last."""
        self._items[self.size] = item
        self._size.set(self.size + 1)

    def arrange(self) -> None:
        parents = self._p.let(self.size // 2)
        with self._p.loop(parents) as i:
            self._sink(parents - 1 - i, self._items[parents - 1 - i])

    def replace_top(self, item: Scalar) -> None:
        self._sink(0, item)

    def pop(self) -> Scalar:
        top = self._p.let(self.top)
        self._size.set(self.size - 1)
        self._sink(0, self._items[self.size])
        return top

    def _sink(self, start: Scalar, item: Scalar) -> None:
        """Put `item` in the place `start`, or as far below it as it belongs."""
        p, items = self._p, self._items
        item, place = p.let(item), p.variable(start)
        child = p.variable(2 * place.value + 1)
        with p.repeat_while(child.value < self.size):
            with p.when(child.value + 1 < self.size):
                prefers_right = self._above(items[child.value + 1], items[child.value])
                child.set(child.value + scalar.cast(prefers_right, "int64"))
            rises = p.let(self._above(items[child.value], item))
            with p.when(rises):
                items[place.value] = items[child.value]
                place.set(child.value)
            child.set(scalar.select(rises, 2 * place.value + 1, self.size))
        items[place.value] = item
