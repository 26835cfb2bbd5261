"""What a name in an ONNX graph stands for: a tensor, a sequence of tensors, or an optional.

Sequences and optionals exist only in this frontend, which spells them out as tensors.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from ....ir.graph import Tensor
from ....ir.operator import from_known, number
from ....ir.symbolic import Extent, Shape, maximum
from ....runtime.errors import Error
from ...ops.movement import broadcast_to, concat, expand_dims, narrow, pad
from ..common.unsupported import unsupported


@dataclass(frozen=True, eq=False)
class Listed:
    """A sequence whose length is known at compile time. It costs nothing in a run."""

    dtype: str
    items: tuple[Tensor, ...]

    @property
    def length(self) -> Extent:
        return len(self.items)


@dataclass(frozen=True, eq=False)
class Stacked:
    """A sequence of any length, as the rows of `data`.

    On an axis where the elements may differ they are padded, and `ragged` has each one's extent.
    """

    data: Tensor
    ragged: Mapping[int, Tensor] = field(default_factory=dict)

    @property
    def dtype(self) -> str:
        return self.data.dtype

    @property
    def length(self) -> Extent:
        return self.data.shape[0]

    @property
    def element_shape(self) -> Shape:
        return self.data.shape[1:]

    def extents(self, axis: int) -> Tensor:
        """Return each element's extent on one of its axes."""
        if axis in self.ragged:
            return self.ragged[axis]
        return broadcast_to(from_known(self.element_shape[axis], "int64"), shape=(self.length,))

    def part(self, start: Extent, length: Extent) -> Stacked:
        ragged = {axis: narrow(x, 0, start, length) for axis, x in self.ragged.items()}
        return Stacked(narrow(self.data, 0, start, length), ragged)


TensorSequence: TypeAlias = Listed | Stacked


@dataclass(frozen=True, eq=False)
class Maybe:
    """An optional. Unless the scalar `present` is set, `element` is None or a stand-in."""

    present: Tensor
    element: Tensor | TensorSequence | None


Value: TypeAlias = Tensor | TensorSequence | Maybe


def kind_of(value: Value) -> str:
    if isinstance(value, Tensor):
        return "a tensor"
    return "an optional" if isinstance(value, Maybe) else "a sequence"


def as_tensor(value: Value, role: str) -> Tensor:
    if not isinstance(value, Tensor):
        remedy = "OptionalGetElement, SequenceAt or ConcatFromSequence"
        raise unsupported(f"{role} is {kind_of(value)}; make a tensor of it with {remedy}")
    return value


def zeros(dtype: str, shape: Shape) -> Tensor:
    return broadcast_to(number(0, dtype), shape=shape)


def stacked(sequence: TensorSequence) -> Stacked:
    """A `Listed` must have an element, or it has no rank."""
    if isinstance(sequence, Stacked):
        return sequence
    return joined([Stacked(expand_dims(x, [0])) for x in sequence.items])


def joined(parts: Sequence[Stacked]) -> Stacked:
    """Return the elements of all these sequences, one after another."""
    shape = list(parts[0].element_shape)
    ragged = {axis for part in parts for axis in part.ragged}
    for part in parts[1:]:
        if part.data.rank != parts[0].data.rank:
            raise unsupported(
                f"a sequence holds tensors of ranks {len(shape)} and {part.data.rank - 1}; they "
                "must have one rank if only a run can tell its length or a position in it"
            )
        for axis, extent in enumerate(part.element_shape):
            if extent != shape[axis]:
                ragged.add(axis)
                shape[axis] = maximum(shape[axis], extent)
    data = concat(*(padded(part.data, (part.length, *shape)) for part in parts), axis=0)
    extents = {axis: concat(*(x.extents(axis) for x in parts), axis=0) for axis in sorted(ragged)}
    return Stacked(data, extents)


def padded(x: Tensor, shape: Shape) -> Tensor:
    """Add zeros at the end of each axis, up to `shape`."""
    after = tuple(wanted - own for wanted, own in zip(shape, x.shape, strict=True))
    return pad(x, before=(0,) * x.rank, after=after, mode="constant", value=0)


def require_dtype_of(sequence: TensorSequence, x: Tensor) -> None:
    if x.dtype != sequence.dtype:
        raise Error(f"the sequence holds {sequence.dtype} and is given {x}; cast them to one dtype")
