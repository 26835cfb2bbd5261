"""Weight absorption: a few queries attend to many keys, without a projection of each key.

`q @ (x @ W).T` is `(q @ W.T) @ x.T`, and `p @ (x @ W)` is `(p @ x) @ W`. That saves most of the
work in attention pooling, and in a decoder's cross-attention that keeps no cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...ir.graph import Graph, Node, Tensor, constant
from ...ir.operator import number
from ...ir.symbolic import (
    Extent,
    Shape,
    estimate,
    is_at_most,
    product,
    ravel,
    symbol,
    unravel,
)
from ..ops import elementwise as e
from ..ops.linear import after_steps, attention, attention_weights, dot
from ..ops.movement import concat, narrow, reshape, transpose
from ..ops.narrow import Array
from ..ops.reduction import reduce
from .qkv import projection_of
from .rewriting import repeat, rewrite


@dataclass(frozen=True, eq=False)
class _Heads:
    """Keys or values that are `x @ weight + bias`, with the columns shared out among heads."""

    x: Tensor  # [batch, keys, channels]
    weight: Array  # [channels, heads, features]
    bias: Array | None  # [heads, features]

    def projected(self, heads: Shape) -> Tensor:
        """Return `[batch, *heads, keys, features]`."""
        (batch, keys, _), (channels, count, features) = self.x.shape, self.weight.shape
        y = dot(self.x, constant(self.weight.reshape(channels, count * features)))
        y = y if self.bias is None else e.add(y, constant(self.bias.ravel()))
        y = transpose(reshape(y, shape=(batch, keys, count, features)), order=(0, 2, 1, 3))
        return reshape(y, shape=(batch, *heads, keys, features))

    def as_keys(self, query: Tensor) -> Tensor:
        """Multiply `[batch, heads, queries, features]` into `[batch, heads, queries, keys]`."""
        absorbed = dot(query, constant(self.weight.transpose(1, 2, 0).copy()))
        products = _for_all_heads(absorbed, transpose(self.x, order=(0, 2, 1)))
        if self.bias is None:
            return products
        terms = e.multiply(query, constant(self.bias[:, None]))
        return e.add(products, reduce(terms, axes=(3,), reducer="sum"))

    def as_values(self, weights: Tensor) -> Tensor:
        """Multiply `[batch, heads, queries, keys]` into `[batch, heads, queries, features]`."""
        result = dot(_for_all_heads(weights, self.x), constant(self.weight.swapaxes(0, 1).copy()))
        if self.bias is None:
            return result
        total = reduce(weights, axes=(3,), reducer="sum")  # 0 for a query that sees no key
        return e.add(result, e.multiply(total, constant(self.bias[:, None])))


def absorb_projections(graph: Graph) -> Graph:
    def rule(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
        if node.operator is not attention or node.output.rank < 4:
            return None
        if node.attributes.get("has_sinks") or node.attributes.get("steps") is None:
            return None
        lead, (queries, features) = node.output.shape[:-2], inputs[0].shape[-2:]
        keys = inputs[1].shape[-1]
        if queries == keys or estimate(queries) > estimate(keys):
            return None
        if any(x.shape[:-2] != lead for x in inputs[:3]):
            return None
        if not all(_serves_nothing_else(graph, x) for x in node.inputs[1:3]):
            return None
        key, value = _as_heads(_swapped(inputs[1])), _as_heads(inputs[2])
        # Against the projections, that is `queries / features + queries / keys` of the products.
        # Its long matmuls pack an operand in each run, so it must save a third.
        pays = is_at_most(3 * queries * (keys + features), 2 * keys * features)
        if key is None or value is None or pays == 0:
            return None
        if pays == 1:
            return _absorbed(node, inputs[0], key, value, inputs[3:])
        return _either(node, inputs[0], key, value, inputs[3:], pays)

    absorbed = rewrite(graph, rule)
    return graph if absorbed is graph else rewrite(absorbed)  # so that equal views are one


def _absorbed(
    node: Node, query: Tensor, key: _Heads, value: _Heads, operands: Sequence[Tensor]
) -> Tensor:
    batch, *heads, queries, features = query.shape
    products = key.as_keys(reshape(query, shape=(batch, product(heads), queries, features)))
    scale = number(node.attributes["scale"], query.dtype)
    scores = e.multiply(reshape(products, shape=(*query.shape[:-1], products.shape[-1])), scale)
    scores = after_steps(scores, node.attributes["steps"], operands)
    weights = attention_weights(scores, None, node.attributes.get("zero_nans", False))
    result = value.as_values(reshape(weights, shape=products.shape))
    return reshape(result, shape=(*query.shape[:-1], result.shape[-1]))


def _either(
    node: Node, query: Tensor, key: _Heads, value: _Heads, operands: Sequence[Tensor], pays: Extent
) -> Tensor:
    """Compute it both ways. One takes the whole batch if `pays`, and else the other does."""
    batch, *heads, _, _ = query.shape

    def share(size: Extent) -> tuple[Tensor, _Heads, _Heads, list[Tensor]]:
        k, v = (replace(x, x=narrow(x.x, 0, 0, size)) for x in (key, value))
        rest = [
            narrow(x, 0, 0, size) if x.rank == query.rank and x.shape[0] != 1 else x
            for x in operands
        ]
        return narrow(query, 0, 0, size), k, v, rest

    q, k, v, rest = share(batch * (1 - pays))
    plain = repeat(node, [q, _swapped(k.projected(tuple(heads))), v.projected(tuple(heads)), *rest])
    # The next matmul reads each query's heads side by side, so they are stored that way.
    order = (0, query.rank - 2, *range(1, query.rank - 2), query.rank - 1)
    parts = (transpose(x, order=order) for x in (_absorbed(node, *share(batch * pays)), plain))
    return transpose(concat(*parts, axis=0), order=tuple(map(order.index, range(query.rank))))


def _for_all_heads(x: Tensor, matrix: Tensor) -> Tensor:
    """Multiply the rows of all heads in one matmul, so that the matrix is read once."""
    batch, heads, queries, length = x.shape
    y = dot(reshape(x, shape=(batch, heads * queries, length)), matrix)
    return reshape(y, shape=(batch, heads, queries, y.shape[-1]))


def _swapped(x: Tensor) -> Tensor:
    return transpose(x, order=(*range(x.rank - 2), x.rank - 1, x.rank - 2))


def _serves_nothing_else(graph: Graph, x: Tensor) -> bool:
    """Say so of all from a matmul to `x`. What a cache keeps has to be computed anyway."""
    while x.node and x.node.operator in (reshape, transpose, e.add) and graph.used_once(x):
        x = max(x.node.inputs, key=lambda operand: operand.data is None)
    return x.made_by(dot) is not None and graph.used_once(x)


def _as_heads(x: Tensor) -> _Heads | None:
    """Follow an element of `[batch, *heads, keys, features]` back to a projection."""
    batch, *heads, keys, features = x.shape
    if not isinstance(count := product(heads), int) or not isinstance(features, int):
        return None
    at: Shape = tuple(symbol(f"\0axis{i}", n - 1) if n != 1 else 0 for i, n in enumerate(x.shape))
    sample, key, column = at[0], at[-2], ravel((*at[1:-2], at[-1]), (*heads, features))
    while node := x.made_by(reshape) or x.made_by(transpose):
        if node.operator is reshape:
            at = unravel(ravel(at, x.shape), node.inputs[0].shape)
        else:
            at = tuple(at[node.attributes["order"].index(axis)] for axis in range(x.rank))
        x = node.inputs[0]
    found = x.node and projection_of(x.node, x.node.inputs)
    if not found or not isinstance(found.weight, np.ndarray) or at[-1] != column:
        return None
    row, channels = ravel(at[:-1], x.shape[:-1]), len(found.weight)
    if found.columns != count * features:
        return None
    if row == sample * keys + key:
        source = reshape(found.x, shape=(batch, keys, channels))
    elif row == key * batch + sample:
        source = transpose(reshape(found.x, shape=(keys, batch, channels)), order=(1, 0, 2))
    else:
        return None
    bias = None if found.bias is None else found.bias.reshape(count, features)
    return _Heads(source, found.weight.reshape(channels, count, features), bias)
