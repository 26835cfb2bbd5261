"""Key-value caches: as a model writes them, and in tiles of positions that grow in place.

A tiled cache holds keys as `[tiles, heads, features, positions]` and values as
`[tiles, heads, positions, features]`, where `heads` counts the key heads of the whole batch.
"""

from __future__ import annotations

import math
from typing import Any

from ...ir import scalar
from ...ir.graph import Tensor
from ...ir.operator import Kind, compute, number, operator
from ...ir.problems import CacheAppend, DecoderAttention
from ...ir.symbolic import Extent, broadcast_indices, ceil_div, product, round_up
from ...ir.te import Scalar, TensorRef, int64, to_tir
from .elementwise import broadcast_shapes, where
from .linear import ScoreStep, attention_scores, attention_weights, dot
from .movement import replaced, unravel


@operator(Kind.INDEX)
def write_cache(past: Tensor, new: Tensor, starts: Tensor, *, length: Extent) -> Tensor:
    """Return `[batch, heads, length, features]`: the past up to `starts [batch]`, `new`, zeros."""

    def element(*at: Scalar) -> Scalar:
        position, start, zero = at[2], starts[at[0]], scalar.constant(0, new.dtype)
        old = scalar.guarded(position < to_tir(past.shape[2]), past[at], zero)
        row = position - start
        fresh = scalar.guarded(row < to_tir(new.shape[2]), new[replaced(at, 2, row)], zero)
        return scalar.guarded(position < start, old, fresh)

    return compute(replaced(new.shape, 2, length), new.dtype, element)


@operator(Kind.INDEX)
def in_range(first: Tensor, end: Tensor, *, length: Extent) -> Tensor:
    """Say which of `length` columns are from `first` up to `end`, whose last extents are 1."""

    def element(*at: Scalar) -> Scalar:
        low, high = (x[broadcast_indices(x.shape, at)] for x in (first, end))
        return scalar.all_of([low <= at[-1], at[-1] < high])

    return compute((*broadcast_shapes(first.shape, end.shape)[:-1], length), "bool", element)


def _append_problem(
    result: TensorRef,
    key: TensorRef,
    value: TensorRef,
    starts: TensorRef | None = None,
    **options: Any,
) -> CacheAppend:
    return CacheAppend(result, key, value, starts, options["past"], options["length"])


@operator(Kind.ANCHOR, problem=_append_problem)
def append_to_cache(
    key: Tensor,
    value: Tensor,
    *starts: Tensor,
    past: Extent,
    length: Extent,
    tile: int,
    lanes: int,
    dtype: str,
) -> tuple[Tensor, Tensor]:
    """Return tiled caches of `length` positions, with `key` and `value [..., new, features]`.

    These go after the `past` positions, or from `starts [...]` on. The rules give zeros for all
    other positions, but the kernel leaves the past ones as an earlier run stored them. The
    values' features are padded to a multiple of `lanes`.
    """
    *heads, count, _ = key.shape

    def element(x: Tensor, head: Scalar, position: Scalar, feature: Scalar) -> Scalar:
        at = unravel(head, heads)
        start = starts[0][broadcast_indices(starts[0].shape, at)] if starts else to_tir(past)
        row = position - start
        is_new = scalar.all_of([row >= 0, row < to_tir(count), feature < to_tir(x.shape[-1])])
        stored = scalar.cast(x[(*at, row, feature)], dtype)
        return scalar.guarded(is_new, stored, scalar.constant(0, dtype))

    outer, size = (ceil_div(length, tile), product(heads)), int64(tile)
    keys = compute(
        (*outer, key.shape[-1], tile), dtype, lambda t, n, d, p: element(key, n, t * size + p, d)
    )
    values = compute(
        (*outer, tile, round_up(value.shape[-1], lanes)),
        dtype,
        lambda t, n, p, d: element(value, n, t * size + p, d),
    )
    return keys, values


def _decoder_problem(result: TensorRef, *operands: TensorRef, **options: Any) -> DecoderAttention:
    query, keys, values, first, end = operands[:5]
    return DecoderAttention(
        *(result, query, keys, values, first, end),
        products=result.tagged("products"),
        scores=result.tagged("scores"),
        sinks=operands[-1] if options["has_sinks"] else None,
        group=options["group"],
        zero_nans=options["zero_nans"],
    )


@operator(Kind.ANCHOR, problem=_decoder_problem)
def decoder_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    first: Tensor,
    end: Tensor,
    *operands: Tensor,
    length: Extent,
    features: int,
    group: int,
    scale: float,
    steps: tuple[ScoreStep, ...],
    zero_nans: bool,
    has_sinks: bool,
) -> Tensor:
    """As `attention`, over tiled caches of `length` positions and values of `features`.

    Each `group` consecutive heads of `query [..., queries, features]` share a key head. A query
    sees only the positions from its `first` up to its `end`, which broadcast to the scores.
    """
    *batch, _, depth = query.shape
    tile = to_tir(keys.shape[-1])

    def head(at: tuple[Scalar, ...]) -> Scalar:
        flat = int64(0)
        for index, extent in zip(at, batch, strict=False):
            flat = flat * to_tir(extent) + index
        return flat // int64(group)

    def key(*at: Scalar) -> Scalar:
        return scalar.cast(keys[at[-1] // tile, head(at), at[-2], at[-1] % tile], query.dtype)

    def value(*at: Scalar) -> Scalar:
        return scalar.cast(values[at[-2] // tile, head(at), at[-2] % tile, at[-1]], query.dtype)

    every_key = compute((*batch, depth, length), query.dtype, key)
    every_value = compute((*batch, length, features), query.dtype, value)
    scores = attention_scores(query, every_key, operands, scale, steps)
    scores = where(in_range(first, end, length=length), scores, number(-math.inf, query.dtype))
    sinks = operands[-1] if has_sinks else None
    return dot(attention_weights(scores, sinks, zero_nans), every_value)
