"""Local clean-ups that leave results as they are, or change only the rounding of a weight."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ...ir.builder import current_builder
from ...ir.graph import FLOATS, Graph, Node, Tensor, constant
from ...ir.operator import number
from ..ops import elementwise as e
from ..ops.convolution import correlate
from ..ops.linear import dot
from ..ops.movement import JOINED_IN_A_ROUND, broadcast_to, concat, reshape, transpose
from .rewriting import MAX_REASSOCIATED, Rule, repeat, scalar_value

# With more operands a kernel takes seconds to build, and has too many arguments for OpenCL.
# They are joined in rounds.
_MAX_JOINED = 112


def merge_views(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
    if node.operator is transpose:
        return transposed(inputs[0], node.attributes["order"])
    if node.operator is reshape and (inner := inputs[0].made_by(reshape)):
        return reshape(inner.inputs[0], **node.attributes)
    return None


def concatenate_in_rounds(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
    if node.operator is not concat or len(inputs) <= _MAX_JOINED:
        return None
    while len(inputs) > 1:
        starts = range(0, len(inputs), JOINED_IN_A_ROUND)
        inputs = [repeat(node, inputs[at : at + JOINED_IN_A_ROUND]) for at in starts]
    return inputs[0]


def reshape_before_transpose(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
    """Swap the two when they touch different axes, so that each may meet another of its kind."""
    inner = inputs[0].made_by(transpose) if node.operator is reshape else None
    if inner is None:
        return None
    (x,), order, shape = inner.inputs, inner.attributes["order"], node.output.shape
    kept = next(axis for axis, source in enumerate(order) if axis != source)
    shift = len(shape) - x.rank
    if kept + shift < 0 or shape[kept + shift :] != inputs[0].shape[kept:]:
        return None
    source = x.node.inputs[0] if x.node and x.node.operator is reshape else x
    reshaped = reshape(source, shape=(*shape[: kept + shift], *x.shape[kept:]))
    return transposed(reshaped, [*range(kept + shift), *(axis + shift for axis in order[kept:])])


def transposed(x: Tensor, order: Sequence[int]) -> Tensor:
    """Transpose, as one step with a transpose that made `x`."""
    if inner := x.made_by(transpose):
        x, order = inner.inputs[0], [inner.attributes["order"][axis] for axis in order]
    return transpose(x, order=tuple(order))


def reshape_for_transpose(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
    """A transpose that moves only extents of 1 moves no data."""
    if node.operator is transpose:
        moved = [axis for axis in node.attributes["order"] if inputs[0].shape[axis] != 1]
        if moved == sorted(moved):
            return reshape(inputs[0], shape=node.output.shape)
    return None


def drop_neutral_operand(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
    """Remove `x * 1` and `x / 1`. Not `x + 0`, which changes the sign of a zero."""
    if node.operator in (e.multiply, e.quotient):
        for x, factor in [inputs, inputs[::-1]][: 2 if node.operator is e.multiply else 1]:
            if scalar_value(factor) == 1:
                return broadcast_to(x, shape=node.output.shape)
    return None


def multiply_for_division(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
    """Dividing by a power of two is exactly a multiplication."""
    if node.operator is e.quotient and node.output.dtype in FLOATS:
        divisor = scalar_value(inputs[1])
        if divisor and 2**-14 <= abs(divisor) <= 2**14 and abs(math.frexp(divisor)[0]) == 0.5:
            return e.multiply(inputs[0], number(1 / divisor, node.output.dtype, inputs[1].shape))
    return None


def scale_weights(graph: Graph) -> Rule:
    """Fold a batch norm: `(x * w + b) * s + t` is `x * (w * s) + (b * s + t)`."""

    def rule(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
        if node.operator not in (e.multiply, e.add) or node.output.dtype != "float32":
            return None
        side = 0 if inputs[1].data is not None else 1
        x, operand = inputs[side], _per_channel(inputs[1 - side], node.output)
        if (
            operand is None
            or x.shape != node.output.shape
            or not graph.used_once(node.inputs[side])
        ):
            return None
        bias = None
        old = node.inputs[side].made_by(e.add)
        if (biased := x.made_by(e.add)) and (old is None or graph.used_once(old.inputs[0])):
            x, bias = biased.inputs[0], _per_channel(biased.inputs[1], node.output)
            if bias is None or x.shape != node.output.shape or _rounds(bias):
                return None
        product = x.made_by(correlate) or x.made_by(dot)
        if product is None or (weight := product.inputs[1].data) is None:
            return None
        if node.operator is e.add:
            return None if bias is None or _rounds(operand) else e.add(x, constant(bias + operand))
        budget = current_builder().budget  # a long chain would otherwise hold a copy for each link
        if weight.nbytes > budget.room([product.inputs[1]]):
            return None
        channel = (-1, *(1,) * (weight.ndim - 1)) if product.operator is correlate else (-1,)
        try:
            with np.errstate(over="raise"):
                folded = constant(weight * operand.reshape(channel))
        except FloatingPointError:  # a weight would overflow, though the result need not
            return None
        budget.spend_bytes(weight.nbytes)
        scaled: Tensor = repeat(product, [product.inputs[0], budget.folded(folded)])
        return scaled if bias is None else e.add(scaled, constant(bias * operand))

    return rule


def _rounds(term: np.ndarray) -> bool:
    return bool(np.any(abs(term) > MAX_REASSOCIATED))


def _per_channel(tensor: Tensor, result: Tensor) -> np.ndarray | None:
    """Return a constant of ordinary numbers that varies along the last axis alone, flattened."""
    data = tensor.data
    if data is None or not result.rank or data.size not in (1, *data.shape[-1:]):
        return None
    # Far from overflow and underflow, where the order of the multiplications would matter.
    ordinary = np.abs(data[data != 0])
    return data.reshape(-1) if np.all((ordinary < 2.0**30) & (ordinary > 2.0**-60)) else None
