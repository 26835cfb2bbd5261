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
    broadcast_indices,
    estimate,
    index_symbols,
    is_at_most,
    product,
    ravel,
    reshaped,
    unravel,
)
from ..ops import elementwise as e
from ..ops.linear import after_steps, attention, attention_weights, dot
from ..ops.movement import concat, narrow, reshape, strided_view, transpose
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

    def projected(self, lead: Shape) -> Tensor:
        """Return `[*lead, keys, features]`, where `lead` has the batch and the heads."""
        (batch, keys, _), (channels, heads, features) = self.x.shape, self.weight.shape
        y = dot(self.x, constant(self.weight.reshape(channels, heads * features)))
        y = y if self.bias is None else e.add(y, constant(self.bias.ravel()))
        y = transpose(reshape(y, shape=(batch, keys, heads, features)), order=(0, 2, 1, 3))
        return reshape(y, shape=(*lead, keys, features))

    def as_keys(self, query: Tensor) -> Tensor:
        """Multiply `[batch, heads, queries, features]` into `[batch, heads, queries, keys]`."""
        absorbed = dot(query, constant(self.weight.transpose(1, 2, 0).copy()))
        products = _for_all_heads(absorbed, _swapped(self.x))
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
        if node.operator is not attention or node.output.rank < 3:
            return None
        if node.attributes.get("has_sinks") or node.attributes.get("steps") is None:
            return None
        lead, (queries, features) = node.output.shape[:-2], inputs[0].shape[-2:]
        keys = inputs[1].shape[-1]
        if queries == keys or estimate(queries) > estimate(keys):
            return None
        if any(x.shape[:-2] != lead for x in inputs[:3]) or not _has_own_projections(graph, node):
            return None
        key, value = _as_heads(_swapped(inputs[1])), _as_heads(inputs[2])
        if key is None or value is None or key.x.shape[0] != value.x.shape[0]:
            return None
        # Against the projections, that is `queries / features + queries / keys` of the products.
        # Its long matmuls pack an operand in each run, so it must save a third.
        pays = is_at_most(3 * queries * (keys + features), 2 * keys * features)
        if pays == 0:
            return None
        if pays == 1:
            return _absorbed(node, inputs[0], key, value, inputs[3:])
        return _either(node, inputs[0], key, value, inputs[3:], pays)

    if not any(node.operator is attention for node in graph.nodes):
        return graph
    absorbed = rewrite(graph, rule)
    return graph if absorbed is graph else rewrite(absorbed)  # so that equal views are one


def _absorbed(
    node: Node, query: Tensor, key: _Heads, value: _Heads, operands: Sequence[Tensor]
) -> Tensor:
    split = (key.x.shape[0], key.weight.shape[1], *query.shape[-2:])
    products = key.as_keys(reshape(query, shape=split))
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

    def share(is_taken: Extent) -> tuple[Tensor, _Heads, _Heads, list[Tensor]]:
        def part(x: Tensor) -> Tensor:
            return narrow(x, 0, 0, x.shape[0] * is_taken)

        rest = [part(x) if x.rank == query.rank and x.shape[0] != 1 else x for x in operands]
        return part(query), replace(key, x=part(key.x)), replace(value, x=part(value.x)), rest

    q, k, v, rest = share(1 - pays)
    plain = repeat(node, [q, _swapped(k.projected(q.shape[:-2])), v.projected(q.shape[:-2]), *rest])
    # The next matmul reads each query's heads side by side, so they are stored that way.
    order = (0, query.rank - 2, *range(1, query.rank - 2), query.rank - 1)
    parts = (transpose(x, order=order) for x in (_absorbed(node, *share(pays)), plain))
    return transpose(concat(*parts, axis=0), order=tuple(map(order.index, range(query.rank))))


def _for_all_heads(x: Tensor, matrix: Tensor) -> Tensor:
    """Multiply the rows of all heads in one matmul, so that the matrix is read once."""
    batch, heads, queries, length = x.shape
    y = dot(reshape(x, shape=(batch, heads * queries, length)), matrix)
    return reshape(y, shape=(batch, heads, queries, y.shape[-1]))


def _swapped(x: Tensor) -> Tensor:
    return transpose(x, order=(*range(x.rank - 2), x.rank - 1, x.rank - 2))


def _views(x: Tensor) -> tuple[list[Node], Tensor]:
    """Return the views that lead to `x`, the last first, and what they are views of."""
    found = []
    while x.node and x.node.operator in (reshape, transpose, strided_view):
        found.append(x.node)
        x = x.node.inputs[0]
    return found, x


def _has_own_projections(graph: Graph, node: Node) -> bool:
    """Keys and values that anything else reads, such as a cache, have to be computed anyway."""
    own = set()
    for views, source in map(_views, node.inputs[1:3]):
        biased = source.made_by(e.add)
        own |= {*views, *(x.node for x in (source, *(biased.inputs if biased else ())) if x.node)}
    results = (x for member in own for x in member.outputs)
    return all(x not in graph.results and {*graph.readers[x]} <= {node, *own} for x in results)


def _as_heads(x: Tensor) -> _Heads | None:
    """Follow an element of `[*batch and heads, keys, features]` back to a projection."""
    (*lead, keys, features), (views, source) = x.shape, _views(x)
    found = source.node and projection_of(source.node, source.node.inputs)
    if not found or not isinstance(found.weight, np.ndarray) or 0 in (*x.shape, *found.x.shape):
        return None
    rows, channels = product(source.shape[:-1]), len(found.weight)
    batch = rows // keys
    heads = product(lead) // batch
    if not isinstance(heads, int) or not isinstance(features, int):
        return None
    if batch * keys != rows or batch * heads != product(lead):
        return None
    shape = batch, heads, keys, features
    sample, head, key, feature = broadcast_indices(shape, index_symbols(shape))
    at = _through(views, (*unravel(sample * heads + head, lead), key, feature))
    row, first = ravel(at[:-1], source.shape[:-1]), at[-1] - head * features - feature
    if not isinstance(first, int):
        return None
    if row == sample * keys + key:
        memory = reshape(found.x, shape=(batch, keys, channels))
    elif row == key * batch + sample:
        memory = transpose(reshape(found.x, shape=(keys, batch, channels)), order=(1, 0, 2))
    else:
        return None
    columns = slice(first, first + heads * features)  # keys and values may share a matmul
    bias = None if found.bias is None else found.bias[columns].reshape(heads, features)
    return _Heads(memory, found.weight[:, columns].reshape(channels, heads, features), bias)


def _through(views: Sequence[Node], at: Shape) -> Shape:
    """Return the indices that an element of the first view has in the last one's operand."""
    for view in views:
        if view.operator is reshape:
            at = reshaped(at, view.output.shape, view.inputs[0].shape)
        elif view.operator is transpose:
            at = tuple(at[view.attributes["order"].index(axis)] for axis in range(len(at)))
        else:
            moves = zip(view.attributes["starts"], view.attributes["steps"], at, strict=True)
            at = tuple(start + step * index for start, step, index in moves)
    return at
