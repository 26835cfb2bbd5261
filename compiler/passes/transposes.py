"""Moves transposes towards the outputs, so that they meet and cancel.

The ONNX importer wraps each convolution and pool in transposes to and from channels last. After
this pass a network stays channels last from its first convolution to its last.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir.graph import Graph, Node, Tensor
from ...ir.operator import Kind
from ...ir.symbolic import Shape, product
from ..ops.broadcasting import stretch
from ..ops.guards import guard
from ..ops.linear import dot
from ..ops.movement import concat, pad, reshape, strided_view, transpose
from ..ops.quantized import byte_dot
from ..ops.reduction import reduce, softmax
from ..ops.resizing import resample
from ..ops.sampling import blend
from .peephole import transposed
from .rewriting import Rule, repeat

# For operators that work in any layout: the attributes with an entry for each axis.
_PER_AXIS: dict[Any, tuple[str, ...]] = {
    blend: (),
    concat: (),
    pad: ("before", "after"),
    reduce: (),
    resample: ("slots",),
    softmax: (),
    stretch: ("shape",),
    strided_view: ("starts", "steps", "shape"),
}


def sink_transposes(graph: Graph) -> Rule:
    """Sink each transpose, unless it would meet no other and end up in a matmul."""
    meets_transpose: set[Tensor] = set()
    meets_product: set[Tensor] = set()
    for node in reversed(graph.nodes):
        for ends, found in ((transpose,), meets_transpose), ((dot, byte_dot), meets_product):
            if node.operator in ends or (_lets_through(node) and node.output in found):
                found.update(node.inputs)

    outputs = set(graph.outputs.values())

    def rule(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
        if not _lets_through(node):
            return None
        # A cache comes in and goes out in one layout, so any other would copy it twice.
        is_cache = node.operator is concat and node.output in outputs
        if is_cache and not all(x.made_by(transpose) for x in inputs):
            return None
        is_harmful = node.output in meets_product and node.output not in meets_transpose
        return None if is_harmful else _sink(node, inputs)

    return rule


def shuffle_in_place(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
    """Between two changes of layout, axes are split, permuted and merged, as in a channel shuffle.

    One transpose does all three.
    """
    if node.operator is not transpose:
        return None
    x, orders, shapes = inputs[0], [], []
    for _ in range(2):
        outer = x.made_by(reshape)
        if not outer or not (inner := outer.inputs[0].made_by(transpose)):
            return None
        orders.append(inner.attributes["order"])
        shapes += [x.shape, inner.output.shape]
        (x,) = inner.inputs
    (middle, first), (merged, permuted, split, source) = orders, shapes
    splits, merges = _split_axes(source, split), _split_axes(merged, permuted)
    if splits is None or merges is None:
        return None
    axes = [axis for i in range(x.rank) for axis in splits[first.index(i)]]
    order = [axes.index(middle[axis]) for i in node.attributes["order"] for axis in merges[i]]
    moved = transpose(reshape(x, shape=tuple(split[axis] for axis in axes)), order=tuple(order))
    return reshape(moved, shape=node.output.shape)


def _split_axes(coarse: Shape, fine: Shape) -> list[range] | None:
    """Return the axes of `fine` that make up each of `coarse`, if a reshape only splits."""
    found, start = [], 0
    for extent in coarse:
        ends = range(start + 1, len(fine) + 1)
        if (end := next((i for i in ends if product(fine[start:i]) == extent), None)) is None:
            return None
        found.append(range(start, end))
        start = end
    return found if start == len(fine) else None


def _is_elementwise(node: Node) -> bool:
    return node.operator.kind is Kind.ELEMENTWISE and node.operator is not guard


def _lets_through(node: Node) -> bool:
    return len(node.outputs) == 1 and (_is_elementwise(node) or node.operator in _PER_AXIS)


def _sink(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
    is_elementwise = _is_elementwise(node)
    rank = node.output.rank
    # Following a small broadcast operand would transpose the large ones.
    leaders = [x for x in inputs if not is_elementwise or x.shape == node.output.shape]
    leader = next(filter(None, (x.made_by(transpose) for x in leaders)), None)
    if leader is None:
        return None
    order = leader.attributes["order"]
    inverse = np.argsort(order).tolist()
    changed: dict[str, Any] = {
        name: tuple(node.attributes[name][axis] for axis in inverse)
        for name in _PER_AXIS.get(node.operator, ())
    }
    if not is_elementwise and "axis" in node.attributes:
        changed["axis"] = order[node.attributes["axis"]]
    if not is_elementwise and "axes" in node.attributes:
        changed["axes"] = tuple(sorted(order[axis] for axis in node.attributes["axes"]))
    operands = [
        transposed(reshape(x, shape=(1,) * (rank - x.rank) + x.shape), inverse) for x in inputs
    ]
    return transposed(repeat(node, operands, **changed), order)
