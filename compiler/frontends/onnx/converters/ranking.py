"""The largest and smallest elements."""

from __future__ import annotations

from .....ir.graph import Tensor
from .....ir.operator import normalize_axis
from .....ir.symbolic import Extent
from ....ops import ranking
from ....ops.movement import squeeze
from ...common.operands import known_count
from ..registry import converter


def _register(op_type: str, largest: bool) -> None:
    @converter(op_type)
    def convert(
        x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Tensor:
        along = normalize_axis(axis, x.rank)
        indices = ranking.arg_extreme(x, along, "int64", largest, bool(select_last_index))
        return indices if keepdims else squeeze(indices, [along])


_register("ArgMax", largest=True)
_register("ArgMin", largest=False)


@converter("TopK")
def top_k(
    x: Tensor,
    k_input: Tensor | None = None,
    *,
    k: Extent = 0,
    axis: int = -1,
    largest: int = 1,
    sorted: int = 1,
) -> tuple[Tensor, ...]:
    """Without `sorted` the order is open, so the results are sorted either way."""
    if k_input is not None:
        k = known_count(k_input, "K")
    return ranking.top_k(x, normalize_axis(axis, x.rank), k, "int64", largest=bool(largest))
