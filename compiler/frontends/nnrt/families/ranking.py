"""Operators that find the largest elements."""

from __future__ import annotations

from typing import Annotated

from .....ir.graph import Tensor
from .....ir.operator import normalize_axis
from .....runtime.errors import Error
from ....ops import ranking
from ....ops.movement import squeeze
from ..enums import Op
from ..operands import AnyData, ConstIndices, extents, tensor
from ..parameters import Flag, Int, Parameter, at_least
from ..quantization import ranked
from ..registry import Family, builds


class Ranking(Family):
    @builds(Op.TOP_K, outputs=("values", "indices"), quantized=ranked)
    def top_k(
        self, x: AnyData, k: ConstIndices, *, sorted: Flag = True, axis: Int = 0
    ) -> tuple[Tensor, ...]:
        """Return the `k` largest elements along `axis`, and their int32 indices.

        The largest comes first, or without `sorted` they keep their order. The lower index wins a
        tie, and NaN is larger than any number.
        """
        counts = extents(k, "k")
        if len(counts) != 1:
            raise Error(f"input k is {list(counts)}; it must hold one value")
        data = tensor(x)
        along = normalize_axis(axis, data.rank, "parameter axis")
        return ranking.top_k(data, along, counts[0], "int32", ranked=sorted, name="input k")

    @builds(Op.ARG_MAX, quantized=ranked)
    def arg_max(
        self,
        x: AnyData,
        *,
        axis: Int = -1,
        keep_dims: Flag = False,
        top_k: Annotated[int, Parameter("int64", at_least(1))] = 1,
        out_max_value: Flag = False,
    ) -> Tensor:
        """Return the int32 indices of the `top_k` largest elements along `axis`, largest first.

        With `out_max_value`, return the elements. The lower index wins a tie, and NaN is larger
        than any number. The axis is removed if `top_k` is 1 and `keep_dims` is off.
        """
        data = tensor(x)
        along = normalize_axis(axis, data.rank, "parameter axis")
        values, indices = ranking.top_k(data, along, top_k, "int32", name="parameter top_k")
        y = values if out_max_value else indices
        return y if keep_dims or top_k > 1 else squeeze(y, [along])
