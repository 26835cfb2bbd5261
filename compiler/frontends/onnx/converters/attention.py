"""Attention, in the form that the passes make into one kernel."""

from __future__ import annotations

import math
from functools import reduce as fold

from .....ir.checks import require_at_most, require_equal
from .....ir.graph import FLOATS, Tensor
from .....ir.operator import from_known, number, require_dtype
from .....ir.symbolic import Extent
from .....runtime.errors import Error
from ....ops import elementwise as e
from ....ops.arithmetic import affine
from ....ops.broadcasting import stretched_to
from ....ops.gathering import positions
from ....ops.linear import dot
from ....ops.movement import concat, pad, reshape, transpose
from ....ops.normalization import inverse_root
from ....ops.reduction import accumulator_dtype, reduce, softmax
from ....ops.requirements import divided, require_rank, require_shape
from ..operands import require_choice
from ..reading import read_dtype
from ..registry import converter


@converter("Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Tensor]:
    require_choice(qk_matmul_output_mode, (0, 1, 2, 3), "qk_matmul_output_mode")
    if min(left_window_size, right_window_size) < -1:
        sizes = f"{left_window_size} and {right_window_size}"
        raise Error(f"the window's sizes are {sizes}; each must be at least 0, or -1 for no limit")
    if (past_key is None) != (past_value is None) or (past_key and lengths):
        raise Error("it must have both of past_key and past_value, or nonpad_kv_seqlen, or none")
    is_flat = query.rank == 3
    query = _by_head(query, q_num_heads, is_flat, "Q")
    key = _by_head(key, kv_num_heads, is_flat, "K")
    value = _by_head(value, kv_num_heads, is_flat, "V")
    past: Extent = 0
    if past_key and past_value:
        key, value = concat(past_key, key, axis=2), concat(past_value, value, axis=2)
        past = past_key.shape[2]
    batch, heads, queries, depth = query.shape
    _, groups, keys, features = value.shape
    require_shape(key, (batch, groups, keys, depth), "K, by head and with its past,")
    require_equal(value.shape[0], batch, "Q and V must have the same batch size")

    # Query heads that share a key head get an axis of their own, along which the keys broadcast.
    require_at_most(1, groups, "K has no heads; it must have one")
    require_equal(heads % groups, 0, "Q has ", heads, " heads; it must be a multiple of ", groups)
    dtypes = [query.dtype, value.dtype]
    if softmax_precision is not None:
        dtypes.append(read_dtype(softmax_precision, "softmax_precision"))
        require_dtype(Tensor(dtypes[-1], ()), FLOATS, "softmax_precision")
    wide = max(map(accumulator_dtype, dtypes))

    def grouped(x: Tensor) -> Tensor:
        first, own, *rest = (1,) * (4 - x.rank) + x.shape
        split = (own, 1) if own in (1, groups) else (groups, heads // groups)
        return reshape(x, shape=(first, *split, *rest))

    def by_head(x: Tensor) -> Tensor:
        return e.cast(reshape(x, shape=(batch, heads, queries, x.shape[-1])), dtype=query.dtype)

    q, k, v = (grouped(e.cast(x, dtype=wide)) for x in (query, key, value))
    scaled = e.multiply(dot(q, transpose(k, order=(0, 1, 2, 4, 3))), _scale(scale, depth, wide))
    capped = affine(e.tanh(affine(scaled, 1 / softcap, 0)), softcap, 0) if softcap > 0 else scaled
    shape = (batch, heads, queries, keys)
    reach = left_window_size, 0 if is_causal else right_window_size
    bias = _bias(mask, _visible(shape, past, lengths, *reach), shape, wide)
    biased = e.add(capped, grouped(bias)) if bias else capped
    weights = softmax(biased, axis=4)
    result = dot(weights, v)
    # A query that may see no key gives zeros. Causality alone always leaves it the first.
    if bias and (mask or lengths or left_window_size >= 0):
        most = reduce(grouped(bias), axes=(4,), reducer="max")
        is_blind = e.equal(most, number(-math.inf, wide))
        weights, result = (e.where(is_blind, number(0, wide), x) for x in (weights, result))
    result = by_head(result)
    if is_flat:
        merged = (batch, queries, heads * features)
        result = reshape(transpose(result, order=(0, 2, 1, 3)), shape=merged)
    return [result, key, value, by_head((scaled, capped, biased, weights)[qk_matmul_output_mode])]


def _by_head(x: Tensor, heads: int | None, is_flat: bool, role: str) -> Tensor:
    """Return `[batch, heads, sequence, features]`."""
    require_rank(x, 3 if is_flat else 4, role, exact=True)
    if not is_flat:
        if heads is not None:
            require_equal(x.shape[1], heads, f"{role} is {x}, but is said to have {heads} heads")
        return x
    if heads is None or heads < 1:
        raise Error(f"{role} has a rank of 3, so q_num_heads and kv_num_heads must be at least 1")
    features = divided(x.shape[2], heads, f"the last extent of {role}")
    return transpose(reshape(x, shape=(*x.shape[:2], heads, features)), order=(0, 2, 1, 3))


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
