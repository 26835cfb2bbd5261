"""Multi-head attention, in the form that the passes make into one kernel, and rotary embedding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce as fold

from ...ir.checks import require_at_most, require_equal
from ...ir.graph import Tensor
from ...ir.operator import from_known, number
from ...ir.symbolic import Extent
from . import elementwise as e
from .arithmetic import affine
from .broadcasting import stretched_to
from .gathering import positions
from .linear import dot
from .movement import concat, narrow, pad, reshape, stack, transpose
from .normalization import inverse_root
from .reduction import reduce, softmax, widened
from .requirements import divided, require_rank, require_shape


def split_heads(x: Tensor, heads: int, role: str) -> Tensor:
    """Turn `[batch, sequence, heads * features]` into `[batch, heads, sequence, features]`."""
    features = divided(x.shape[2], heads, f"the last extent of {role}")
    return transpose(reshape(x, shape=(*x.shape[:2], heads, features)), order=(0, 2, 1, 3))


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, length, features = x.shape
    return reshape(transpose(x, order=(0, 2, 1, 3)), shape=(batch, length, heads * features))


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotary embedding: turn pairs of the first features of each head, and keep the rest.

    `cos` and `sin` have an element for each pair on their last axis, and broadcast on the others.
    A pair is two neighbours if `interleaved`, and otherwise one from each half.
    """
    axis, pairs, depth = x.rank - 1, cos.shape[-1], x.shape[-1]
    require_at_most(2 * pairs, depth, "it rotates ", 2 * pairs, " features; a head has ", depth)
    wide, cos, sin = widened(x), widened(cos), widened(sin)
    second, step = (1, 2) if interleaved else (pairs, 1)
    a, b = (narrow(wide, axis, start, pairs, step) for start in (0, second))
    parts = [
        e.subtract(e.multiply(a, cos), e.multiply(b, sin)),
        e.add(e.multiply(b, cos), e.multiply(a, sin)),
    ]
    if interleaved:
        parts = [reshape(stack(parts, -1), shape=(*x.shape[:-1], 2 * pairs))]
    if depth != 2 * pairs:
        parts.append(narrow(wide, axis, 2 * pairs, depth - 2 * pairs))
    return e.cast(concat(*parts, axis=axis), dtype=x.dtype)


def attend_with_biases(
    query: Tensor, key: Tensor, value: Tensor, biases: Sequence[Tensor], scale: float | None
) -> tuple[Tensor, Tensor]:
    """Return the result and the scores, for operands with equally many heads and additive masks."""
    products = dot(query, transpose(key, order=(0, 1, 3, 2)))
    scores = fold(e.add, biases, e.multiply(products, _scale(scale, query.shape[3], query.dtype)))
    return dot(softmax(scores, axis=3), value), scores


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *,
    dtype: str,
    scale: float | None = None,
    softcap: float = 0.0,
    window: tuple[int, int] = (-1, -1),
    past: Extent = 0,
    lengths: Tensor | None = None,
) -> list[Tensor]:
    """Return the result, then the scores when scaled, capped, masked and after the softmax.

    Operands are `[batch, heads, sequence, features]`, and are computed in `dtype`. `window` is how
    many keys a query sees before and after its own, or -1 for all. `past` keys precede the queries.
    """
    batch, heads, queries, depth = query.shape
    _, groups, keys, _ = value.shape
    require_shape(key, (batch, groups, keys, depth), "K, by head and with its past,")
    require_equal(value.shape[0], batch, "Q and V must have the same batch size")
    require_at_most(1, groups, "K has no heads; it must have one")
    require_equal(heads % groups, 0, "Q has ", heads, " heads; it must be a multiple of ", groups)

    # Query heads that share a key head get an axis of their own, along which the keys broadcast.
    def grouped(x: Tensor) -> Tensor:
        first, own, *rest = (1,) * (4 - x.rank) + x.shape
        split = (own, 1) if own in (1, groups) else (groups, heads // groups)
        return reshape(x, shape=(first, *split, *rest))

    q, k, v = (grouped(e.cast(x, dtype=dtype)) for x in (query, key, value))
    scaled = e.multiply(dot(q, transpose(k, order=(0, 1, 2, 4, 3))), _scale(scale, depth, dtype))
    capped = affine(e.tanh(affine(scaled, 1 / softcap, 0)), softcap, 0) if softcap > 0 else scaled
    shape = (batch, heads, queries, keys)
    bias = _bias(mask, _visible(shape, past, lengths, *window), shape, dtype)
    biased = e.add(capped, grouped(bias)) if bias else capped
    weights = softmax(biased, axis=4)
    result = dot(weights, v)
    # A query that may see no key gives zeros. Causality alone always leaves it the first.
    if bias and (mask or lengths or window[0] >= 0):
        largest = reduce(grouped(bias), axes=(4,), reducer="max")
        is_blind = e.equal(largest, number(-math.inf, dtype))
        weights, result = (e.where(is_blind, number(0, dtype), x) for x in (weights, result))
    return [
        e.cast(reshape(x, shape=(batch, heads, queries, x.shape[-1])), dtype=query.dtype)
        for x in (result, scaled, capped, biased, weights)
    ]


def _scale(given: float | None, depth: Extent, dtype: str) -> Tensor:
    if given is not None:
        return number(given, dtype)
    if isinstance(depth, int):
        return number(max(depth, 1) ** -0.5, dtype)
    return inverse_root(e.cast(from_known(depth, "int64"), dtype=dtype))


def _visible(
    shape: tuple[Extent, ...], past: Extent, lengths: Tensor | None, left: int, right: int
) -> list[Tensor]:
    """Return the conditions for a query to see a key: it is not padding, nor too far away."""
    batch, _, queries, _ = shape
    column, offset, conditions = positions(shape, 3), from_known(past, "int64"), []
    if lengths:
        require_shape(lengths, (batch,), "nonpad_kv_seqlen")
        lengths = reshape(lengths, shape=(batch, 1, 1, 1))
        conditions.append(e.less(column, lengths))
        offset = e.subtract(lengths, from_known(queries, "int64"))
    ahead = e.subtract(column, e.add(positions(shape, 2), offset))
    if left >= 0:
        conditions.append(e.less_equal(number(-left, "int64"), ahead))
    if right >= 0:
        conditions.append(e.less_equal(ahead, number(right, "int64")))
    return conditions


def _bias(
    mask: Tensor | None, conditions: list[Tensor], shape: tuple[Extent, ...], dtype: str
) -> Tensor | None:
    """Return what is added to the scores. Keys beyond the end of the mask are hidden."""
    bias, hidden = number(0, dtype), number(-math.inf, dtype)
    if mask:
        require_rank(mask, 1, "attn_mask")
        bias = e.where(mask, bias, hidden) if mask.dtype == "bool" else e.cast(mask, dtype=dtype)
        bias = stretched_to(bias, (*shape[:3], mask.shape[-1]), "attn_mask")
        covered, none = mask.shape[-1], (0,) * mask.rank
        require_at_most(covered, shape[3], "attn_mask covers ", covered, " keys, of ", shape[3])
        after = (*none[1:], shape[3] - covered)
        bias = pad(bias, before=none, after=after, mode="constant", value=-math.inf)
    if conditions:
        return e.where(fold(e.logical_and, conditions), bias, hidden)
    return bias if mask else None
