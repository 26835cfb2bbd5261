"""ONNX Runtime's GroupQueryAttention, which holds a decoder layer's rotary embedding and cache."""

from __future__ import annotations

import math
from typing import Any

from .....ir.checks import require_at_most, require_equal
from .....ir.graph import HALVES, Tensor
from .....ir.operator import from_known, number
from .....ir.symbolic import Extent, Shape, estimate, maximum
from .....runtime.errors import Error
from ....ops import elementwise as e
from ....ops.attention import merge_heads, rotate
from ....ops.broadcasting import stretched_to
from ....ops.caches import in_range, write_cache
from ....ops.gathering import within
from ....ops.guards import fail_where
from ....ops.linear import ScoreStep, attention
from ....ops.movement import arange, expand_dims, narrow, pad, reshape, take, transpose
from ....ops.reduction import widened
from ....ops.requirements import divided, require_rank, require_shape
from ...common.operands import known_count, require_choice
from ...common.unsupported import unsupported
from ..contrib import contrib

_BY_HEAD = (0, 2, 1, 3)


@contrib(
    "GroupQueryAttention",
    "query:T key:T? value:T? past_key:T? past_value:T? seqlens_k:int32 "
    "total_sequence_length:int32 cos_cache:T? sin_cache:T? position_ids:int64? attention_bias:T? "
    "head_sink:T? k_scale:float32? v_scale:float32? q_norm_weight:T? k_norm_weight:T? "
    "query_seqlens:int32?",
    "num_heads:INT kv_num_heads:INT scale:FLOAT? softcap:FLOAT? local_window_size:INT? "
    "do_rotary:INT? rotary_interleaved:INT? smooth_softmax:INT? qk_output:INT? causal:INT? "
    "qk_norm_epsilon:FLOAT? q_norm_epsilon:FLOAT? k_norm_epsilon:FLOAT? sliding_window_cache:INT? "
    "k_quant_type:STRING? v_quant_type:STRING? kv_cache_bit_width:INT?",
    4,
    T=("float32", *HALVES),
)
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    key_scale: Tensor | None = None,  # these two bear only on a quantised cache
    value_scale: Tensor | None = None,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
    query_lengths: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
    causal: int = 1,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    **others: Any,  # they bear only on the norms and on a quantised cache
) -> list[Tensor]:
    require_choice(qk_output, [0], "qk_output")
    require_choice(causal, [1], "causal")
    require_choice(sliding_window_cache, [0], "sliding_window_cache")
    require_choice(k_quant_type, ["NONE"], "k_quant_type")
    require_choice(v_quant_type, ["NONE"], "v_quant_type")
    if query_norm or key_norm or query_lengths:
        names = "q_norm_weight, k_norm_weight and query_seqlens"
        raise unsupported(f"the inputs {names} are not supported; export the model for a CPU")
    if (past_key is None) != (past_value is None):
        raise Error("it must have both of past_key and past_value, or neither")
    q, k, v = _heads(query, key, value, num_heads, kv_num_heads)
    batch, queries, _, depth = q.shape
    total = known_count(total_length, "total_sequence_length")
    found = ("total_sequence_length is ", total)
    require_at_most(queries, total, *found, "; it must be at least the query's length, ", queries)
    length = maximum(total, _past_length(past_key, past_value, (batch, kv_num_heads, depth)))
    starts, ends = _valid_range(last_positions, batch, queries, total, length)
    rows = e.add(expand_dims(starts, [1]), arange(length=queries))
    if do_rotary:
        cos, sin = _angles(cos, sin, position_ids or rows, (batch, queries))
        q, k = (rotate(x, cos, sin, rotary_interleaved == 1) for x in (q, k))
    q, k, v = (transpose(x, order=_BY_HEAD) for x in (q, k, v))
    keys, values = (
        write_cache(past or narrow(x, 2, 0, 0), x, starts, length=length)
        for past, x in [(past_key, k), (past_value, v)]
    )

    # Query heads that share a key head get an axis of their own, along which the keys broadcast.
    def grouped(x: Tensor) -> Tensor:
        first, heads, *rest = x.shape
        split = (1, 1) if heads == 1 else (kv_num_heads, heads // kv_num_heads)
        return reshape(widened(x), shape=(first, *split, *rest))

    steps, operands = _soft_cap(softcap)
    if bias is not None:
        steps.append(ScoreStep(e.add, 0, 2))
        operands.append(grouped(_padded_bias(bias, (batch, num_heads, queries, total), length)))
    steps.append(ScoreStep(e.where, 1, 3))
    operands += [_visible(rows, ends, local_window_size, length), number(-math.inf, "float32")]
    if sinks is not None:
        require_shape(sinks, (num_heads,), "head_sink")
        operands.append(grouped(reshape(sinks, shape=(1, num_heads, 1, 1))))
    elif smooth_softmax == 1:
        operands.append(number(0, "float32"))
    result = attention(
        *(grouped(q), transpose(grouped(keys), order=(0, 1, 2, 4, 3)), grouped(values), *operands),
        scale=scale or estimate(depth) ** -0.5,  # it is fixed
        steps=tuple(steps),
        has_sinks=sinks is not None or smooth_softmax == 1,
    )
    return [e.cast(merge_heads(reshape(result, shape=q.shape)), dtype=query.dtype), keys, values]


def _heads(
    query: Tensor, key: Tensor | None, value: Tensor | None, heads: int, groups: int
) -> list[Tensor]:
    """Return Q, K and V as `[batch, sequence, heads, features]`."""
    if min(heads, groups) < 1 or heads % groups:
        found = f"num_heads is {heads} and kv_num_heads is {groups}"
        raise Error(f"{found}; both must be positive, and the first a multiple of the second")
    if (key is None) != (value is None):
        raise Error("it must have both of key and value, or have them packed into the query")
    require_rank(query, 3, "the query", exact=True)
    *rows, width = query.shape
    depth = divided(width, heads if key else heads + 2 * groups, "the query's width")
    if not isinstance(depth, int) or depth < 1:
        raise unsupported(f"the size of a head is {depth}; it must be fixed, and at least 1")
    if key and value:
        require_shape(key, (*rows, groups * depth), "the key")
        require_shape(value, (*rows, groups * depth), "the value")
    else:
        key = narrow(query, 2, heads * depth, groups * depth)
        value = narrow(query, 2, (heads + groups) * depth, groups * depth)
        query = narrow(query, 2, 0, heads * depth)
    parts = (query, heads), (key, groups), (value, groups)
    return [reshape(x, shape=(*rows, count, depth)) for x, count in parts]


def _past_length(key: Tensor | None, value: Tensor | None, others: Shape) -> Extent:
    if key is None or value is None:
        return 0
    require_rank(key, 4, "past_key", exact=True)
    shape = (*others[:2], key.shape[2], others[2])
    require_shape(key, shape, "past_key")
    require_shape(value, shape, "past_value")
    return key.shape[2]


def _valid_range(
    last_positions: Tensor, batch: Extent, queries: Extent, total: Extent, length: Extent
) -> tuple[Tensor, Tensor]:
    """Return where each sequence's new positions start, and where its valid ones end.

    A first prompt, which is as long as the total, starts at 0 and may be padded on the right.
    """
    found = f"seqlens_k is {last_positions}; it must hold a number for each sequence, of "
    require_equal(last_positions.size, batch, found, batch)
    last = e.cast(reshape(last_positions, shape=(batch,)), dtype="int64")
    count, zero = from_known(queries, "int64"), number(0, "int64")
    is_first = e.equal(count, from_known(total, "int64"))
    least = e.where(is_first, zero, from_known(queries - 1, "int64"))
    bad = e.logical_or(e.less(last, least), e.less_equal(from_known(length, "int64"), last))
    message = (
        "seqlens_k must count the new positions less one, and be below ",
        length,
        ", but is ",
    )
    last = fail_where(bad, last, last, *message, harmless=0)
    ends = e.add(last, number(1, "int64"))
    return e.where(is_first, zero, e.maximum(e.subtract(ends, count), zero)), ends


def _angles(cos: Tensor | None, sin: Tensor | None, at: Tensor, shape: Shape) -> list[Tensor]:
    """Look up the cosines and sines, as `[batch, sequence, 1, pairs]`."""
    if cos is None or sin is None:
        raise Error("do_rotary is set, so it must have cos_cache and sin_cache")
    require_rank(cos, 2, "cos_cache", exact=True)
    require_shape(sin, cos.shape, "sin_cache")
    require_rank(at, 2, "position_ids", exact=True)
    at = stretched_to(at, shape, "position_ids")
    at = expand_dims(within(at, cos.shape[0] - 1, "a position", allowed=cos.shape[0]), [2])
    return [take(table, at, axis=0) for table in (cos, sin)]


def _soft_cap(cap: float) -> tuple[list[ScoreStep], list[Tensor]]:
    if cap <= 0:
        return [], []
    steps = [ScoreStep(e.multiply, 0, 2), ScoreStep(e.tanh, 0, 1), ScoreStep(e.multiply, 0, 2)]
    return steps, [number(1 / cap, "float32"), number(cap, "float32")]


def _padded_bias(bias: Tensor, shape: Shape, length: Extent) -> Tensor:
    require_rank(bias, 4, "attention_bias", exact=True)
    require_shape(bias, (*bias.shape[:3], shape[3]), "attention_bias")
    bias = stretched_to(bias, shape, "attention_bias")
    return pad(bias, before=(0,) * 4, after=(0, 0, 0, length - shape[3]), mode="constant", value=0)


def _visible(rows: Tensor, ends: Tensor, window: int, length: Extent) -> Tensor:
    """A query sees the valid positions up to its own, or the last `window` of them."""
    first, one = number(0, "int64"), number(1, "int64")
    rows, ends = expand_dims(rows, [1, 2, 4]), expand_dims(ends, [1, 2, 3, 4])
    end = e.minimum(e.add(rows, one), ends)
    if window > 0:  # a row of padding keeps the last valid key
        earliest = e.maximum(e.subtract(rows, number(window - 1, "int64")), first)
        first = e.minimum(earliest, e.subtract(ends, one))
    return in_range(first, end, length=length)
