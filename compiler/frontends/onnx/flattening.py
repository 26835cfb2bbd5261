"""Branches and loops over sequences and optionals, which cross a body's edge as their tensors.

Both branches, or both ends of an iteration, must spell a value out in the same way. Where they
do not, the value takes a more general form, and the bodies are traced again.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeAlias, cast

from ....ir.builder import current_builder
from ....ir.graph import Tensor
from ....ir.operator import number
from ....ir.symbolic import Extent, Shape, symbols
from ....runtime.errors import Error
from ..common.control_flow import Iteration, choose, repeat
from .values import Listed, Maybe, Stacked, TensorSequence, Value, joined, kind_of, stacked, zeros

# The fields of an `Iteration`, with carried values of any kind.
Step: TypeAlias = tuple[Sequence[Value], Sequence[Tensor], Extent]
_Body: TypeAlias = Callable[[Extent, Sequence[Value]], Step]
_Element: TypeAlias = Tensor | TensorSequence


class _FormChangedError(Exception):
    pass


class _Forms:
    """The forms of the values that cross one node's edges, each kept as an example."""

    def __init__(self) -> None:
        self._examples: Sequence[Value] | None = None
        self._outer_symbols = frozenset(current_builder().symbol_names)

    def flattened(self, values: Sequence[Value]) -> list[Tensor]:
        earlier = values if self._examples is None else self._examples
        self._examples = [self._widened(x, like) for x, like in zip(values, earlier, strict=True)]
        if list(map(_form, self._examples)) != list(map(_form, earlier)):
            raise _FormChangedError
        return [x for value in self._examples for x in _tensors(value)]

    def rebuilt(self, tensors: Sequence[Tensor]) -> list[Value]:
        given = iter(tensors)
        return [_rebuilt(example, given) for example in self._examples or ()]

    def _widened(self, value: Value, like: Value) -> Value:
        """Return `value` in a form that could hold `like` too."""
        if not isinstance(value, Maybe) and not isinstance(like, Maybe):
            return self._widened_element(value, like)
        if not isinstance(value, Maybe):
            value = Maybe(number(True, "bool"), value)
        other = like.element if isinstance(like, Maybe) else like
        if other is None:
            return value
        element = value.element or self._stand_in(other)
        return Maybe(value.present, self._widened_element(element, other))

    def _widened_element(self, value: _Element, like: _Element) -> _Element:
        if isinstance(value, Tensor) and isinstance(like, Tensor):
            return value
        if isinstance(value, Tensor) or isinstance(like, Tensor):
            found = f"a value is {kind_of(like)} on one path and {kind_of(value)} on another"
            raise Error(f"{found}; it must be of one kind")
        if isinstance(value, Listed) and _form(value) == _form(like):
            return value
        if isinstance(value, Listed) and not value.items:
            shape = like.items[0].shape if isinstance(like, Listed) else like.element_shape
            value = Stacked(zeros(value.dtype, (0, *self._known_outside(shape))))
        rows = stacked(value)
        axes = {*rows.ragged, *(like.ragged if isinstance(like, Stacked) else ())}
        if max(axes, default=-1) >= len(rows.element_shape):
            raise Error("a sequence's tensors differ in rank between paths; they must have one")
        return Stacked(rows.data, {axis: rows.extents(axis) for axis in sorted(axes)})

    def _stand_in(self, like: _Element) -> _Element:
        parts = (zeros(x.dtype, self._known_outside(x.shape)) for x in _tensors(like))
        return _rebuilt_element(like, parts)

    def _known_outside(self, shape: Shape) -> Shape:
        """An extent that only a body can tell becomes 0."""
        return tuple(
            n if all(found.name in self._outer_symbols for found in symbols(n)) else 0
            for n in shape
        )


def _form(value: Value | None) -> Hashable:
    match value:
        case Listed():
            return "listed", value.length
        case Stacked():
            return "stacked", *sorted(value.ragged)
        case Maybe():
            return "optional", _form(value.element)
    return None if value is None else "tensor"


def _tensors(value: Value | None) -> list[Tensor]:
    match value:
        case Listed():
            return list(value.items)
        case Stacked():
            return [value.data, *(value.ragged[axis] for axis in sorted(value.ragged))]
        case Maybe():
            return [value.present, *_tensors(value.element)]
    return [] if value is None else [value]


def _rebuilt(like: Value, tensors: Iterator[Tensor]) -> Value:
    if isinstance(like, Maybe):
        present = next(tensors)
        return Maybe(present, like.element and _rebuilt_element(like.element, tensors))
    return _rebuilt_element(like, tensors)


def _rebuilt_element(like: _Element, tensors: Iterator[Tensor]) -> _Element:
    if isinstance(like, Tensor):
        return next(tensors)
    if isinstance(like, Listed):
        return replace(like, items=tuple(next(tensors) for _ in like.items))
    rows = Stacked(next(tensors), {axis: next(tensors) for axis in sorted(like.ragged)})
    # Each tensor came with a symbol of its own for the one length.
    return rows.part(0, rows.length)


def choose_values(
    condition: Extent,
    then: Callable[[], Sequence[Value]],
    otherwise: Callable[[], Sequence[Value]],
) -> Sequence[Value]:
    """As `choose`, for values of any kind."""
    forms = _Forms()
    while True:
        with suppress(_FormChangedError):
            results = choose(
                condition, lambda: forms.flattened(then()), lambda: forms.flattened(otherwise())
            )
            return forms.rebuilt(results)


def repeat_values(
    limit: Extent | None,
    starts: Extent,
    initial: Sequence[Value],
    body: _Body,
) -> tuple[Sequence[Value], Sequence[Tensor]]:
    """As `repeat`, for carried values of any kind."""
    forms = _Forms()
    given: list[Value] = []

    def iteration(index: Extent, carried: Sequence[Tensor]) -> Iteration:
        given[:], rows, goes_on = body(index, forms.rebuilt(carried))
        return Iteration(forms.flattened(given), rows, goes_on)

    while True:
        with suppress(_FormChangedError):
            last, stacks, _ = repeat(limit, starts, forms.flattened(initial), iteration)
            return list(map(_of_kind, forms.rebuilt(last), given)), stacks


def _of_kind(value: Value, like: Value) -> Value:
    """A body may take an optional and give its element, and then so does the loop."""
    if isinstance(value, Maybe) and value.element and not isinstance(like, Maybe):
        return value.element
    return value


def repeat_appending(
    limit: Extent | None,
    starts: Extent,
    initial: Sequence[Value],
    body: _Body,
    appended: Sequence[int],
) -> tuple[Sequence[Value], Sequence[Tensor]]:
    """As `repeat_values`, where all that `body` does with some sequences is to append a tensor.

    Carried, a sequence is copied in each iteration. Tensors of one shape are stacked instead.
    """
    if not appended:
        return repeat_values(limit, starts, initial, body)
    with current_builder().body():
        trial, _ = repeat_values(limit, starts, initial, body)
    empty: dict[int, Value] = {
        i: Listed(x.dtype, ())
        for i, x in enumerate(trial)
        if i in appended and isinstance(x, Stacked) and not x.ragged
    }

    def emptied(values: Sequence[Value]) -> list[Value]:
        return [empty.get(i, x) for i, x in enumerate(values)]

    def stacking(index: Extent, carried: Sequence[Value]) -> Step:
        values, rows, goes_on = body(index, carried)
        added = [cast(Listed, values[i]).items[0] for i in empty]
        return emptied(values), [*added, *rows], goes_on

    last, stacks = repeat_values(limit, starts, emptied(initial), stacking)
    results = list(last)
    for i, rows in zip(empty, stacks, strict=False):
        first = cast(TensorSequence, initial[i])
        results[i] = joined([stacked(first), Stacked(rows)]) if first.length != 0 else Stacked(rows)
    return results, stacks[len(empty) :]
