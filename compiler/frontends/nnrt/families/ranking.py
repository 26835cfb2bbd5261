"""Operators that find the largest elements."""

from __future__ import annotations

from typing import Annotated

from .....ir.graph import INTEGERS, Tensor
from .....ir.operator import normalize_axis
from .....ir.symbolic import Shape
from ....ops import ranking
from ....ops.movement import squeeze
from ...common.operands import known_count
from ..enums import Op
from ..operands import AnyData, Input, Operand, tensor
from ..parameters import Flag, Guess, Int, Parameter, at_least
from ..quantization import ranked
from ..registry import Family, builds


def _default_axis(x: Shape, declared: Shape | None) -> Guess:
    """NNRt's code takes axis 0, and its header and its own tests the last."""
    if len(x) < 2:
        return Guess(0)
    if declared and -1 not in (x[-1], declared[-1]) and x[-1] != declared[-1]:
        return Guess(-1)  # ranking axis 0 would leave the last extent as it is
    return Guess(
        0,
        "parameter axis is not given, so axis 0 is ranked, although NNRt's header says the last; "
        "give axis as 0 or -1",
    )


class Ranking(Family):
    @builds(Op.TOP_K, outputs=("values", "indices"), quantized=ranked)
    def top_k(
        self,
        x: AnyData,
        k: Annotated[Operand, Input(INTEGERS, shared=False)],
        *,
        sorted: Flag = True,
        axis: Annotated[int, Parameter("int64", guess=_default_axis)] = 0,
    ) -> tuple[Tensor, ...]:
        """Return the `k` largest elements along `axis`, and their int32 indices.

        The largest comes first, or without `sorted` they keep their order. The lower index wins a
        tie, and NaN is larger than any number. If `k` is not a constant, each run reads it, and
        fails if it is negative, beyond the axis, or not the extent that an output declares.

        Give `axis` unless `x` is a vector. NNRt's header says that the default is the last axis,
        but its code takes 0. So does nnkiln, with a warning. The exception is a `Model` that
        declares a last extent for `values` other than that of `x`, which only the last axis gives.
        """
        data, count = tensor(x), known_count(tensor(k), "input k")
        along = normalize_axis(axis, data.rank, "parameter axis")
        return ranking.top_k(data, along, count, "int32", ranked=sorted, name="input k")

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
