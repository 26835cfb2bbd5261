"""Reductions and running totals."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from .....ir.graph import FLOATS, Tensor
from .....ir.operator import normalize_axes, normalize_axis, number
from ....ops import elementwise as e
from ....ops.movement import squeeze
from ....ops.reduction import mean, reduce, sum_of_squares, widened
from ....ops.scans import running_total
from ...common.operands import known_axes, known_axis
from ..registry import converter

Axes: TypeAlias = tuple[int, ...]
# Reduces sorted axes to extents of 1. The result may have a wider dtype than the input.
Reduction: TypeAlias = Callable[[Tensor, Axes], Tensor]


def _as_float(x: Tensor) -> Tensor:
    return widened(x) if x.dtype in FLOATS else e.cast(x, dtype="float64")


def _sum(x: Tensor, axes: Axes) -> Tensor:
    return reduce(x, axes=axes, reducer="sum")


def _log_sum_exp(x: Tensor, axes: Axes) -> Tensor:
    wide = _as_float(x)
    peak = reduce(wide, axes=axes, reducer="max")
    # Shifting by an infinite peak would make NaN of an answer that is infinite.
    is_finite = e.less(e.absolute(peak), number(math.inf, wide.dtype))
    shift = e.where(is_finite, peak, number(0, wide.dtype))
    return e.add(e.log(_sum(e.exp(e.subtract(wide, shift)), axes)), shift)


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceL1": lambda x, axes: _sum(e.absolute(x), axes),
    "ReduceL2": lambda x, axes: e.sqrt(sum_of_squares(_as_float(x), axes)),
    "ReduceLogSum": lambda x, axes: e.log(_sum(_as_float(x), axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": lambda x, axes: reduce(
        x, axes=axes, reducer="any" if x.dtype == "bool" else "max"
    ),
    "ReduceMean": mean,
    "ReduceMin": lambda x, axes: reduce(
        x, axes=axes, reducer="all" if x.dtype == "bool" else "min"
    ),
    "ReduceProd": lambda x, axes: reduce(x, axes=axes, reducer="product"),
    "ReduceSum": _sum,
    "ReduceSumSquare": sum_of_squares,
}


def _register(op_type: str, reduction: Reduction) -> None:
    @converter(op_type)
    def convert(
        x: Tensor,
        axes_input: Tensor | None = None,
        *,
        axes: Sequence[int] = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        if axes_input is not None and axes_input.size != 0:
            axes = known_axes(axes_input)
        if not axes and not noop_with_empty_axes:
            axes = range(x.rank)
        over = tuple(sorted(normalize_axes(axes, x.rank, "axes")))
        result = e.cast(reduction(x, over), dtype=x.dtype)
        return result if keepdims else squeeze(result, over)


for _op_type, _reduction in _REDUCTIONS.items():
    _register(_op_type, _reduction)


def _cumulative(
    combine: str, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    along = normalize_axis(known_axis(axis), x.rank)
    total = running_total(
        widened(x), axis=along, combine=combine, exclusive=bool(exclusive), reverse=bool(reverse)
    )
    return e.cast(total, dtype=x.dtype)


converter("CumSum")(partial(_cumulative, "sum"))
converter("CumProd")(partial(_cumulative, "product"))


@converter("LogCumSumExp")
def log_cumulative_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    # In float32, the small steps of a long row would round away.
    wide, along = e.cast(x, dtype="float64"), normalize_axis(axis, x.rank)
    return e.cast(running_total(wide, axis=along, combine="log_sum_exp"), dtype=x.dtype)
