"""Attention."""

from __future__ import annotations

from .....ir.checks import require_equal
from .....ir.graph import FLOATS, Tensor
from .....ir.operator import require_dtype
from .....ir.symbolic import Extent
from .....runtime.errors import Error
from ....ops.attention import attend, merge_heads, split_heads
from ....ops.movement import concat
from ....ops.reduction import accumulator_dtype
from ....ops.requirements import require_rank
from ...common.operands import require_choice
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
    dtypes = [query.dtype, value.dtype]
    if softmax_precision is not None:
        dtypes.append(read_dtype(softmax_precision, "softmax_precision"))
        require_dtype(Tensor(dtypes[-1], ()), FLOATS, "softmax_precision")
    result, *scores = attend(
        query,
        key,
        value,
        mask,
        dtype=max(map(accumulator_dtype, dtypes)),
        scale=scale,
        softcap=softcap,
        window=(left_window_size, 0 if is_causal else right_window_size),
        past=past,
        lengths=lengths,
    )
    if is_flat:
        result = merge_heads(result)
    return [result, key, value, scores[qk_matmul_output_mode]]


def _by_head(x: Tensor, heads: int | None, is_flat: bool, role: str) -> Tensor:
    """Return `[batch, heads, sequence, features]`."""
    require_rank(x, 3 if is_flat else 4, role, exact=True)
    if not is_flat:
        if heads is not None:
            require_equal(x.shape[1], heads, f"{role} is {x}, but is said to have {heads} heads")
        return x
    if heads is None or heads < 1:
        raise Error(f"{role} has a rank of 3, so q_num_heads and kv_num_heads must be at least 1")
    return split_heads(x, heads, role)
