"""Operators on sequences and optionals. `values.py` says how those are held."""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from .....ir import limits
from .....ir.checks import require_at_most, require_equal
from .....ir.graph import Tensor
from .....ir.operator import common_dtype, from_known, normalize_axis, number
from .....ir.symbolic import Extent, ceil_div, is_negative, maximum, minimum
from .....runtime.errors import Error
from ....ops import elementwise as e
from ....ops.arranging import split
from ....ops.movement import (
    arange,
    concat,
    expand_dims,
    narrow,
    replaced,
    reshape,
    squeeze,
    stack,
    take,
    transpose,
)
from ....ops.reduction import Reducer, reduce
from ....ops.requirements import as_scalar, require_rank
from ....ops.scans import running_total
from ...common.dynamic_shapes import named, read_as_extents
from ...common.operands import known_count, known_extents, known_flag, known_shape
from ..flattening import repeat_values
from ..reading import read_dtype
from ..registry import converter
from ..subgraphs import Subgraph
from ..values import (
    Listed,
    Maybe,
    Stacked,
    TensorSequence,
    Value,
    as_tensor,
    joined,
    padded,
    require_dtype_of,
    stacked,
)
from .selection import compress

_FACTS: tuple[Reducer, ...] = ("min", "max", "sum")


@converter("SequenceEmpty")
def sequence_empty(*, dtype: int = onnx.TensorProto.FLOAT) -> Listed:
    return Listed(read_dtype(dtype, "dtype"), ())


@converter("SequenceConstruct")
def sequence_construct(*xs: Tensor) -> Listed:
    return Listed(common_dtype(*xs), xs)


@converter("SequenceLength")
def sequence_length(sequence: TensorSequence) -> Tensor:
    return from_known(sequence.length, "int64")


@converter("SequenceAt")
def sequence_at(sequence: TensorSequence, position: Tensor) -> Tensor:
    return _element(sequence, _place(position, sequence.length, sequence.length - 1))


@converter("SequenceInsert")
def sequence_insert(
    sequence: TensorSequence, x: Tensor, position: Tensor | None = None
) -> TensorSequence:
    length = sequence.length
    return _inserted(sequence, x, _place(position, length, length) if position else length)


@converter("SequenceErase")
def sequence_erase(sequence: TensorSequence, position: Tensor | None = None) -> TensorSequence:
    length = sequence.length
    at = _place(position or number(-1, "int64"), length, length - 1)
    if isinstance(sequence, Listed) and isinstance(at, int):
        return Listed(sequence.dtype, (*sequence.items[:at], *sequence.items[at + 1 :]))
    rows = stacked(sequence)
    return joined([rows.part(0, at), rows.part(at + 1, length - at - 1)])


def _place(position: Tensor, length: Extent, last: Extent) -> Extent:
    """Return a position as counted from the front."""
    (given,) = known_extents(as_scalar(position, "the position"), "the position")
    found = ("the position is ", given, " in a sequence of ", length)
    message = (*found, "; it must be from ", -length, " to ", last)
    require_at_most(-length, last, *found, "; it must have an element")
    require_at_most(-length, given, *message)
    require_at_most(given, last, *message)
    return named([maximum(given + is_negative(given) * length, 0)], "position")[0]


def _element(sequence: TensorSequence, at: Extent) -> Tensor:
    if isinstance(sequence, Listed) and isinstance(at, int):
        return sequence.items[at]
    row = stacked(sequence).part(at, 1)
    x = squeeze(row.data, [0])
    for axis, extent in row.ragged.items():
        x = narrow(x, axis, 0, read_as_extents(extent, "extent", signed=False)[0])
    return x


def _inserted(sequence: TensorSequence, x: Tensor, at: Extent) -> TensorSequence:
    require_dtype_of(sequence, x)
    if isinstance(sequence, Listed) and not sequence.items:
        return Listed(x.dtype, (x,))
    if isinstance(sequence, Listed) and isinstance(at, int):
        limits.check_parts(len(sequence.items) + 1, "the sequence's length")
        return Listed(x.dtype, (*sequence.items[:at], x, *sequence.items[at:]))
    rows, new = stacked(sequence), Stacked(expand_dims(x, [0]))
    return joined([rows.part(0, at), new, rows.part(at, rows.length - at)])


@converter("SplitToSequence")
def split_to_sequence(
    x: Tensor, sizes: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> TensorSequence:
    axis = normalize_axis(axis, x.rank)
    if sizes and not isinstance(sizes.size, int):
        return _split_at_run_time(x, sizes, axis)
    if sizes and sizes.rank:
        return Listed(x.dtype, tuple(split(x, axis, known_shape(sizes, "split"))))
    extent, size = x.shape[axis], known_count(sizes, "split") if sizes else 1
    require_at_most(1, size, "split is ", size, "; it must be at least 1")
    # ONNX ignores keepdims beside any split. ONNX Runtime heeds it beside a 1, as PyTorch expects.
    drops_axis = not keepdims and size == 1
    count = ceil_div(extent, size)
    if isinstance(count, int) and count <= limits.MAX_RUN_TIME_EXTENTS:
        parts = [narrow(x, axis, i * size, minimum(size, extent - i * size)) for i in range(count)]
        return Listed(x.dtype, tuple(squeeze(y, [axis]) if drops_axis else y for y in parts))
    whole = padded(x, replaced(x.shape, axis, count * size))
    cut = reshape(whole, shape=(*x.shape[:axis], count, size, *x.shape[axis + 1 :]))
    data = _to_front(cut, axis)
    if count * size == extent:
        return Stacked(squeeze(data, [axis + 1]) if drops_axis else data)
    step = from_known(size, "int64")
    left = e.subtract(from_known(extent, "int64"), e.multiply(arange(length=count), step))
    return Stacked(data, {axis: e.minimum(left, step)})


def _split_at_run_time(x: Tensor, sizes: Tensor, axis: int) -> Stacked:
    """Cut an axis into parts whose number only a run can tell."""
    require_rank(sizes, 1, "split", exact=True)
    sizes, extent = e.cast(sizes, dtype="int64"), x.shape[axis]
    some = concat(sizes, number(0, "int64", (1,)), axis=0)  # so that there is a least and a most
    facts = concat(*(reduce(some, axes=(0,), reducer=name) for name in _FACTS), axis=0)
    least, most, total = read_as_extents(facts, "split")
    require_at_most(0, least, "split holds ", least, "; none may be negative")
    found = (f"axis {axis} has extent ", extent, " and the parts add up to ", total)
    require_equal(total, extent, *found, "; they must add up to it")
    starts = e.subtract(running_total(sizes, axis=0, combine="sum"), sizes)
    offsets = arange(length=named([maximum(most, 0)], "extent")[0])
    places = e.minimum(e.add(expand_dims(starts, [1]), offsets), from_known(extent - 1, "int64"))
    places = e.maximum(places, number(0, "int64"))
    return Stacked(_to_front(take(x, places, axis=axis), axis), {axis: sizes})


def _to_front(x: Tensor, axis: int) -> Tensor:
    return transpose(x, order=(axis, *(i for i in range(x.rank) if i != axis)))


@converter("ConcatFromSequence")
def concat_from_sequence(sequence: TensorSequence, *, axis: int, new_axis: int = 0) -> Tensor:
    require_at_most(1, sequence.length, "the sequence is empty; it must have an element")
    if isinstance(sequence, Listed):
        items = sequence.items
        if new_axis:
            return stack(items, axis)
        return concat(*items, axis=normalize_axis(axis, items[0].rank))
    x = sequence.data
    axis = normalize_axis(axis, x.rank if new_axis else x.rank - 1)
    for other in sequence.ragged:
        if new_axis or other != axis:
            x = narrow(x, other + 1, 0, _common_extent(sequence, other))
    x = transpose(x, order=(*range(1, axis + 1), 0, *range(axis + 1, x.rank)))
    if new_axis:
        return x
    count, most = x.shape[axis : axis + 2]
    x = reshape(x, shape=(*x.shape[:axis], count * most, *x.shape[axis + 2 :]))
    if axis not in sequence.ragged:
        return x
    is_own = e.less(arange(length=most), expand_dims(sequence.ragged[axis], [1]))
    return compress(x, reshape(is_own, shape=(count * most,)), axis=axis)


def _common_extent(sequence: Stacked, axis: int) -> Extent:
    extents = sequence.ragged[axis]
    ends = [reduce(extents, axes=(0,), reducer="min"), reduce(extents, axes=(0,), reducer="max")]
    least, most = read_as_extents(concat(*ends, axis=0), "extent", signed=False)
    found = ("the sequence's tensors have extents from ", least, " to ", most, f" on axis {axis}")
    return require_equal(least, most, *found, "; they must be equal")


@converter("SequenceMap")
def sequence_map(
    first: TensorSequence, *others: Tensor | TensorSequence, body: Subgraph, output_count: int
) -> Sequence[Value]:
    operands = (first, *others)
    body.require_counts(len(operands), output_count)
    for other in others:
        if not isinstance(other, Tensor):
            found = ("the sequences have the lengths ", first.length, " and ", other.length)
            require_equal(first.length, other.length, *found, "; they must be equal")

    def mapped(at: Extent, sequences: Sequence[Value]) -> list[Value]:
        results = body(*(x if isinstance(x, Tensor) else _element(x, at) for x in operands))
        grown: list[Value] = []
        for sequence, result in zip(sequences, results, strict=False):
            assert isinstance(sequence, Listed | Stacked)
            grown.append(_inserted(sequence, as_tensor(result, "a result"), sequence.length))
        return grown

    sequences: list[Value] = [_empty_of(value) for value in body.proto.output[:output_count]]
    if any(isinstance(x, Listed) for x in operands):
        count = min(len(x.items) for x in operands if isinstance(x, Listed))
        for at in range(count):
            sequences = mapped(at, sequences)
        return sequences
    return repeat_values(first.length, 1, sequences, lambda at, xs: (mapped(at, xs), (), 1))[0]


def _empty_of(value: onnx.ValueInfoProto) -> Listed:
    if not value.type.tensor_type.elem_type:
        raise Error(f'the body\'s output "{value.name}" has no dtype; it must declare one')
    return Listed(read_dtype(value.type.tensor_type.elem_type, f'output "{value.name}"'), ())


@converter("Optional")
def optional(element: Tensor | TensorSequence | None = None, *, type: object = None) -> Maybe:
    return Maybe(number(element is not None, "bool"), element)


@converter("OptionalHasElement")
def optional_has_element(value: Value | None = None) -> Tensor:
    return value.present if isinstance(value, Maybe) else number(value is not None, "bool")


@converter("OptionalGetElement")
def optional_get_element(value: Value) -> Value:
    if not isinstance(value, Maybe):
        return value
    present = known_flag(value.present, "the optional") if value.element else 0
    require_equal(present, 1, "the optional is empty; test it with OptionalHasElement first")
    assert value.element is not None
    return value.element
