"""ONNX Runtime's attention operators, and its rotary embedding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .....ir.checks import require_at_most, require_equal, shape_text
from .....ir.graph import FLOATS, Tensor
from .....ir.operator import from_known, number
from .....ir.symbolic import Extent, Shape, product
from .....runtime.errors import Error
from ....ops import elementwise as e
from ....ops.attention import attend_with_biases, merge_heads, rotate, split_heads
from ....ops.broadcasting import stretched_to
from ....ops.gathering import positions, within
from ....ops.linear import matmul
from ....ops.movement import arange, concat, expand_dims, narrow, reshape, squeeze, stack, take
from ....ops.quantized import BYTES
from ....ops.reduction import widened
from ....ops.requirements import as_scalar, divided, require_rank, require_shape
from ...common.operands import require_choice
from ...common.unsupported import unsupported
from ..contrib import contrib
from .contrib_fused import with_bias
from .contrib_quantized import matmul_integer_to_float

_COMMON = "num_heads:INT mask_filter_value:FLOAT? scale:FLOAT? unidirectional:INT?"
_PROJECTING = f"{_COMMON} do_rotary:INT? past_present_share_buffer:INT?"
_NO_SHARING = "a past that shares its buffer with the present is not supported; export without it"


@contrib(
    "Attention",
    "input:T weights:T bias:T? mask_index:int32? past:T? attention_bias:T? "
    "past_sequence_length:int32?",
    f"{_PROJECTING} qkv_hidden_sizes:INTS? rotary_embedding_dim:INT?",
    2,
    T=FLOATS,
)
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_length: Tensor | None = None,  # bears only on a shared buffer
    **attributes: Any,
) -> list[Tensor]:
    _check_projection(x, weights)
    projected = with_bias(matmul(widened(x), widened(weights)), bias)
    results = _self_attention(projected, mask, past, attention_bias, **attributes)
    return [e.cast(result, dtype=x.dtype) for result in results]


@contrib(
    "QAttention",
    "input:T1 weight:T2 bias:T3 input_scale:T3 weight_scale:T3 mask_index:int32? "
    "input_zero_point:T1? weight_zero_point:T2? past:T3?",
    _PROJECTING,
    2,
    T1=BYTES,
    T2=BYTES,
    T3=FLOATS,
)
def quantized_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    **attributes: Any,
) -> list[Tensor]:
    _check_projection(x, weights)
    scales = widened(as_scalar(x_scale, "input_scale")), widened(weight_scale)
    projected = matmul_integer_to_float(x, weights, *scales, x_zero, weight_zero, bias)
    results = _self_attention(projected, mask, past, None, **attributes)
    return [e.cast(result, dtype=bias.dtype) for result in results]


def _check_projection(x: Tensor, weights: Tensor) -> None:
    require_rank(x, 3, exact=True)
    require_rank(weights, 2, "the weight", exact=True)
    require_shape(weights, (x.shape[2], weights.shape[1]), "the weight")


def _self_attention(
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    attention_bias: Tensor | None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,  # bears only on do_rotary
    **attributes: Any,
) -> list[Tensor]:
    """Return the result and the present, for Q, K and V side by side in `projected`."""
    require_choice(do_rotary, [0], "do_rotary")
    if past_present_share_buffer:
        raise unsupported(_NO_SHARING)
    parts = _thirds(projected, qkv_hidden_sizes)
    query, key, value = (_by_head(x, num_heads, role) for x, role in zip(parts, "QKV", strict=True))
    past_key = past_value = None
    if past is not None:
        require_rank(past, 5, "past", exact=True)
        require_shape(past, (2, *past.shape[1:]), "past")
        past_key, past_value = _unstacked(past, 0, 2)
    result, key, value, _ = _attend(
        query, key, value, mask, attention_bias, past_key, past_value, **attributes
    )
    # Keys and values of different widths cannot be stacked.
    return [result, stack([key, value], 0)] if key.shape == value.shape else [result]


def _thirds(projected: Tensor, stated: Sequence[int]) -> list[Tensor]:
    width = projected.shape[2]
    sizes: Sequence[Extent] = stated or [divided(width, 3, "the weight's width")] * 3
    if stated and (len(stated) != 3 or min(stated) < 1):
        raise Error(f"qkv_hidden_sizes is {list(stated)}; it must hold 3 positive numbers")
    found = (f"qkv_hidden_sizes is {list(stated)}; it must add up to the weight's width, ", width)
    require_equal(sum(sizes), width, *found)
    return [narrow(projected, 2, sum(sizes[:i]), size) for i, size in enumerate(sizes)]


@contrib(
    "MultiHeadAttention",
    "query:T key:T? value:T? bias:T? key_padding_mask:int32? attention_bias:T? past_key:T? "
    "past_value:T? past_sequence_length:int32? cache_indirection:int32?",
    _COMMON,
    4,
    T=FLOATS,
)
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    *,
    num_heads: int,
    **attributes: Any,
) -> list[Tensor]:
    if past_length or cache_indirection:
        raise unsupported(_NO_SHARING)
    if (past_key is None) != (past_value is None):
        raise Error("it must have both of past_key and past_value, or neither")
    q, k, v = _unpacked(query, key, value, num_heads)
    q, k, v = _heads(q, k, v, bias, num_heads)
    results = _attend(q, k, v, mask, attention_bias, past_key, past_value, **attributes)
    return [e.cast(result, dtype=query.dtype) for result in results]


def _unpacked(query: Tensor, key: Tensor | None, value: Tensor | None, heads: int) -> list[Tensor]:
    """Unpack a query or key that is `[batch, sequence, heads, 3 or 2, features]`."""

    def parts(x: Tensor, count: int, role: str) -> list[Tensor]:
        require_rank(x, 5, role, exact=True)
        batch, length, _, _, features = x.shape
        require_shape(x, (batch, length, heads, count, features), role)
        shape = (batch, length, heads * features)
        return [reshape(part, shape=shape) for part in _unstacked(x, 3, count)]

    if key is None and value is not None:
        raise Error("it has a value and no key; give it both, or pack them into the query")
    if key is None:
        return parts(query, 3, "with no key, the query")
    if value is None:
        return [query, *parts(key, 2, "with no value, the key")]
    return [query, key, value]


def _heads(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, heads: int
) -> list[Tensor]:
    """Add the bias and split into heads. A key and value that are split already get no bias."""
    require_rank(query, 3, "the query", exact=True)
    is_split = key.rank == 4
    for role, x in ("the key", key), ("the value", value):
        require_rank(x, 4 if is_split else 3, role, exact=True)
    width = query.shape[2]
    sizes = width, width, value.shape[-1] * (heads if is_split else 1)
    if bias is not None:
        require_shape(bias, (sum(sizes),), "the bias")
    results = []
    for i, (role, x) in enumerate(zip("QKV", (query, key, value), strict=True)):
        if x.rank == 3:
            require_shape(x, (*x.shape[:2], sizes[i]), role)
            x = _by_head(with_bias(x, bias and narrow(bias, 0, i * width, sizes[i])), heads, role)
        results.append(widened(x))
    return results


def _by_head(x: Tensor, heads: int, role: str) -> Tensor:
    require_at_most(1, heads, f"num_heads is {heads}; it must be at least 1")
    return split_heads(x, heads, role)


def _unstacked(x: Tensor, axis: int, count: int) -> list[Tensor]:
    return [squeeze(narrow(x, axis, i, 1), [axis]) for i in range(count)]


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    attention_bias: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    *,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Tensor]:
    """Return the result, the keys and the values with their past, and the scores."""
    batch, heads, queries, depth = query.shape
    require_shape(key, (batch, heads, key.shape[2], depth), "K, by head,")
    require_shape(value, (*key.shape[:3], value.shape[3]), "V, by head,")
    past: Extent = 0
    if past_key and past_value:
        require_rank(past_key, 4, "the past key", exact=True)
        past = past_key.shape[2]
        require_shape(past_key, (batch, heads, past, depth), "the past key")
        require_shape(past_value, (batch, heads, past, value.shape[3]), "the past value")
        key = concat(widened(past_key), key, axis=2)
        value = concat(widened(past_value), value, axis=2)
    shape, dtype = (batch, heads, queries, key.shape[2]), query.dtype
    zero = number(0, dtype)
    penalty = mask and e.where(_visible(mask, shape), zero, number(mask_filter_value, dtype))
    if unidirectional:
        penalty = e.where(_ahead(shape, past), number(np.finfo(dtype).min, dtype), penalty or zero)
    biases = [penalty] if penalty else []
    if attention_bias is not None:
        require_rank(attention_bias, 4, "attention_bias", exact=True)
        biases.append(widened(stretched_to(attention_bias, shape, "attention_bias")))
    result, scores = attend_with_biases(query, key, value, biases, scale or None)
    return [merge_heads(result), key, value, scores]


def _ahead(shape: Shape, past: Extent) -> Tensor:
    """Say where a key comes after a query. None comes after the last, however many there are."""
    _, _, queries, keys = shape
    row = positions(shape, 2)
    ahead = e.less(e.add(row, from_known(past, "int64")), positions(shape, 3))
    if keys == past + queries:
        return ahead
    return e.logical_and(ahead, e.less(row, from_known(queries - 1, "int64")))


def _visible(mask: Tensor, shape: Shape) -> Tensor:
    """Say where a query sees a key, in a form that broadcasts to the scores' `shape`."""
    batch, _, queries, keys = shape
    if mask.rank == 1:
        return _within_bounds(mask, shape)
    if mask.rank == 2:
        mask = expand_dims(stretched_to(mask, (batch, keys), "the mask"), [1, 2])
    elif mask.rank == 3:
        mask = expand_dims(stretched_to(mask, (batch, queries, keys), "the mask"), [1])
    elif mask.rank == 4:  # made once for the longest sequence, of which the queries are the last
        longest = mask.shape[3]
        require_shape(mask, (batch, 1, longest, longest), "the mask")
        require_at_most(queries, keys, "a mask of rank 4 needs at least as many keys as queries")
        require_at_most(keys, longest, "the mask covers ", longest, " keys, of ", keys)
        mask = narrow(narrow(mask, 2, keys - queries, queries), 3, 0, keys)
    else:
        raise Error(f"the mask is {mask}; its rank must be from 1 to 4")
    return e.less(number(0, "int32"), mask)


def _within_bounds(bounds: Tensor, shape: Shape) -> Tensor:
    """`bounds` holds where each row's keys end. If it is twice as long, their starts follow."""
    (count,), batch = bounds.shape, shape[0]
    lengths = (batch, 2 * batch, 3 * batch + 2)
    found = ("the mask has ", count, " numbers; it must have one of ", *shape_text(lengths))
    require_equal(product(count - length for length in lengths), 0, *found)
    bounds, column = e.cast(bounds, dtype="int64"), positions(shape, 3)
    visible = e.less(column, expand_dims(narrow(bounds, 0, 0, batch), [1, 2, 3]))
    if count == batch:
        return visible
    last_rows = expand_dims(narrow(bounds, 0, count - batch, batch), [1, 2, 3])
    has_starts = e.equal(from_known(count, "int64"), from_known(2 * batch, "int64"))
    starts = e.where(has_starts, last_rows, number(0, "int64"))
    return e.logical_and(visible, e.less_equal(starts, column))


@contrib(
    "RotaryEmbedding",
    "input:T position_ids:int64 cos_cache:T sin_cache:T",
    "interleaved:INT? is_packed_batching:INT? num_heads:INT? rotary_embedding_dim:INT? "
    "scale:FLOAT?",
    T=FLOATS,
)
def rotary_embedding(
    x: Tensor,
    position_ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,  # ONNX Runtime's result depends on neither of these
    scale: float = 1.0,
) -> Tensor:
    if x.rank not in (3, 4):
        raise Error(f"the input is {x}; its rank must be 3 or 4")
    require_rank(cos, 2, "cos_cache", exact=True)
    require_shape(sin, cos.shape, "sin_cache")
    rows, turned = cos.shape[0], 2 * cos.shape[1]
    by_head = x
    if x.rank == 3:
        depth = _head_size(x, num_heads, rotary_embedding_dim, turned)
        by_head = reshape(x, shape=(*x.shape[:2], divided(x.shape[2], depth, "the width"), depth))
    wanted = rotary_embedding_dim or by_head.shape[3]
    require_equal(turned, wanted, f"cos_cache is {cos}; its width must be half of ", wanted)
    batch, length = x.shape[0], x.shape[-2]
    if position_ids.rank < 2:  # that of the first token
        first = as_scalar(position_ids, "position_ids")
        position_ids = expand_dims(e.add(arange(length=length), first), [0])
    require_rank(position_ids, 2, "position_ids", exact=True)
    position_ids = stretched_to(position_ids, (batch, length), "position_ids")
    at = within(position_ids, rows - 1, "a position", allowed=rows)
    at = expand_dims(at, [2 if x.rank == 3 else 1])
    result = rotate(by_head, take(cos, at, axis=0), take(sin, at, axis=0), bool(interleaved))
    return reshape(result, shape=x.shape)


def _head_size(x: Tensor, heads: int, rotary_embedding_dim: int, turned: Extent) -> int:
    if heads < 0 or (rotary_embedding_dim and not heads):
        raise Error(f"num_heads is {heads}; it must be at least 1")
    depth = divided(x.shape[2], heads, "the width") if rotary_embedding_dim else turned
    if not isinstance(depth, int) or depth < 1:
        raise unsupported(f"the size of a head is {depth}; it must be fixed, and at least 1")
    return depth
