"""Extents that only a run can tell: the values of a small integer tensor, as symbols."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....ir import limits
from ....ir.builder import current_builder
from ....ir.checks import require_at_most
from ....ir.graph import FLOATS, Node, Tensor, ancestors
from ....ir.operator import MAX_SHAPE_TENSOR_SIZE, known_value, may_wrap
from ....ir.symbolic import Expr, Extent, Shape, Symbol, as_atom, symbols
from ...evaluate import folded_value, is_constant
from ...ops.control_flow import is_sync_point, read_extents, set_extents
from ...ops.elementwise import cast, where
from ...ops.movement import strided_view, take

# NumPy's iterators take no more.
_MAX_AXES = 32


def _value_number(tensor: Tensor) -> int:
    """Tensors that are computed alike have one number, so their extents are known to be equal."""
    numbers = current_builder().value_numbers

    def of(x: Tensor) -> int:
        is_small = x.data is not None and x.data.size <= MAX_SHAPE_TENSOR_SIZE
        key = (x.dtype, x.shape, x.data.tobytes()) if is_small and x.data is not None else x
        return numbers.setdefault(key, len(numbers))

    for node in ancestors([tensor], stop=numbers.__contains__):
        is_unique = node.operator.is_random or is_sync_point(node)
        recipe = node if is_unique else (node.operator, node.settings)
        for position, output in enumerate(node.outputs):
            key = (recipe, position, *map(of, node.inputs))
            numbers[output] = numbers.setdefault(key, len(numbers))
    return of(tensor)


def read_as_extents(x: Tensor, hint: str, *, signed: bool = True) -> Shape:
    """Return the elements of a tensor of a fixed size, cast to int64: symbols, unless constant.

    Without `signed`, the caller sees to it that none is negative.
    """
    builder = current_builder()
    known = builder.scope.symbols_of
    key = (_value_number(x), signed)
    assert isinstance(x.size, int)
    if key not in known and (value := folded_value(x)) is not None:
        known[key] = tuple(value.astype(np.int64).ravel().tolist())
    if key not in known:
        if x.size > limits.MAX_RUN_TIME_EXTENTS:
            found = f"it reads {x.size:,} extents from data"
            raise limits.past_limit(found, limits.MAX_RUN_TIME_EXTENTS, "make them constants")
        defines = tuple(builder.new_symbol(hint, signed=signed) for _ in range(x.size))
        builder.add_sync_point(read_extents(cast(x, dtype="int64"), defines=defines)[0])
        known[key] = defines
    return known[key]


def named(values: Sequence[Extent], hint: str) -> Shape:
    """Return plain symbols for long expressions, which the caller knows are not negative."""
    builder = current_builder()
    known = builder.scope.symbols_of
    long = [x for x in values if isinstance(x, Expr) and not _is_plain(x)]
    if new := tuple(dict.fromkeys(x for x in long if x not in known)):
        defines = tuple(builder.new_symbol(hint) for _ in new)
        builder.add_sync_point(set_extents(values=new, defines=defines)[0])
        known.update({value: (name,) for value, name in zip(new, defines, strict=True)})
    return tuple(known[x][0] if x in long else x for x in values)


def shortened(x: Tensor) -> Tensor:
    """Return a node's result with a symbol for each long extent, so that a chain can go on."""
    limits.check_rank(x.rank, "the result")
    if all(map(limits.is_short, x.shape)):
        return x
    shape = tuple(n if limits.is_short(n) else named([n], "extent")[0] for n in x.shape)
    return strided_view(x, starts=(0,) * x.rank, steps=(1,) * x.rank, shape=shape)


def _is_plain(value: Expr) -> bool:
    return isinstance(atom := as_atom(value), Symbol) and not atom.signed


def is_from_data(*values: Extent) -> bool:
    """Say whether any of these comes from data, and so may have any sign and size."""
    return any(found.signed for found in symbols(*values))


def inputs_behind(tensor: Tensor) -> list[Tensor]:
    """Return the model's inputs whose data bear on a tensor's elements or its shape."""
    if is_constant(tensor):
        return []
    origins = current_builder().origins
    pending = [tensor, *(origins[x].outputs[0] for x in symbols(*tensor.shape) if x in origins)]
    nodes: set[Node] = set()
    tensors = set(pending)
    while pending:
        if node := pending.pop().node:
            for maker in {node, *filter(None, map(origins.get, node.symbols))} - nodes:
                nodes.add(maker)
                fresh = {*maker.inputs, maker.outputs[0]} - tensors
                tensors |= fresh
                pending += fresh
    return [x for x in tensors if x.node is None and x.data is None]


@dataclass(frozen=True)
class Unknown:
    """An element that only computing its tensor can tell."""

    tensor: Tensor
    position: int


def elements_of(tensor: Tensor) -> list[Extent | Unknown]:
    """Follow the elements of a small tensor back through the nodes that only move them.

    A shape is usually a concatenation, and what is fixed in it must stay fixed.
    """
    found: dict[Tensor, NDArray[Any]] = current_builder().elements
    if isinstance(tensor.size, int):
        limits.check_parts(tensor.size, "the number of extents that it is given")

    def elements(x: Tensor) -> NDArray[Any]:
        if x not in found:
            value = known_value(x)
            if value is not None and value.dtype == bool:
                value = value.astype(np.int64)
            found[x] = _unknown(x) if value is None else value.astype(object)
        return found[x]

    for node in ancestors([tensor], stop=lambda x: x in found or not _can_follow(x)):
        operands = list(map(elements, node.inputs))
        if node.operator.move:
            moved = _moved(node, operands)
            found[node.output] = _unknown(node.output) if moved is None else moved
        else:
            rows = zip(*(array.flat for array in np.broadcast_arrays(*operands)), strict=True)
            found[node.output] = result = _unknown(node.output)
            for position, row in enumerate(rows):
                if (element := _computed(node, row)) is not None:
                    result.flat[position] = element
    return list(elements(tensor).ravel())


def shape_value(x: Tensor) -> NDArray[Any] | None:
    """As `known_value`, and also for int32 formulas, which are then checked not to wrap."""
    if x.dtype != "int32" or not _can_follow(x):
        return known_value(x)
    elements = elements_of(x)
    if any(isinstance(element, Unknown) for element in elements):
        return None
    return np.array(elements, object).reshape(_unknown(x).shape)


def _can_follow(x: Tensor) -> bool:
    node = x.node
    if node is None or not (node.operator.move or node.operator.on_extents):
        return False
    return all(
        y.dtype not in FLOATS
        and y.rank <= _MAX_AXES
        and all(isinstance(n, int) for n in y.shape)
        and y.size in range(MAX_SHAPE_TENSOR_SIZE + 1)
        for y in (x, *node.inputs)
    )


def _unknown(x: Tensor) -> NDArray[Any]:
    shape = [n for n in x.shape if isinstance(n, int)]
    return np.array([Unknown(x, i) for i in range(math.prod(shape))], object).reshape(shape)


def _moved(node: Node, operands: list[NDArray[Any]]) -> NDArray[Any] | None:
    assert node.operator.move is not None
    if node.symbols or (node.operator is take and node.inputs[1].data is None):
        return None
    if node.operator is take:
        operands[1] = operands[1].astype(np.int64)
    return np.array(node.operator.move(*operands, **node.attributes), object)


def _computed(node: Node, row: Sequence[Extent | Unknown]) -> Extent | Unknown | None:
    if node.operator is cast and node.output.dtype == "int64":
        return row[0]
    if node.operator is where and not isinstance(row[0], Unknown):
        return row[1] if row[0] else row[2]
    known = [element for element in row if not isinstance(element, Unknown)]
    if len(known) < len(row):
        return None
    element = node.operator.element(known, node.attributes, node.output.dtype)
    if element is not None and may_wrap(element, node.output.dtype):
        message = ("a shape or an index is computed in int32, which cannot hold ", element)
        require_at_most(-(2**31), element, *message, "; compute it in int64")
        require_at_most(element, 2**31 - 1, *message, "; compute it in int64")
    return element
