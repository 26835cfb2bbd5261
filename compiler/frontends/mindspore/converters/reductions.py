"""Reductions, scans and rankings."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from .....ir.graph import Tensor
from .....ir.operator import from_known, normalize_axis
from ....ops import elementwise as e
from ....ops import ranking, reduction
from ....ops.arithmetic import affine
from ....ops.movement import squeeze
from ....ops.requirements import as_scalar
from ....ops.scans import running_total
from ...common.dynamic_shapes import shape_value
from ...common.indices import extents, integer, integers
from ...common.unsupported import unsupported
from ..model import Operation
from ..registry import chosen, converter

Axes = tuple[int, ...]


def _reduced(reducer: reduction.Reducer, x: Tensor, axes: Axes) -> Tensor:
    values = shape_value(x) if reducer in ("sum", "product") else None
    if values is not None and values.dtype == object:  # a product of extents must stay an extent
        exact = np.sum if reducer == "sum" else np.prod
        return from_known(exact(values, axes, keepdims=True), x.dtype)
    return reduction.reduce(x, axes=axes, reducer=reducer)


# In the order of their numbers.
_MODES: tuple[Callable[[Tensor, Axes], Tensor], ...] = (
    reduction.mean,
    partial(_reduced, "max"),
    partial(_reduced, "min"),
    partial(_reduced, "product"),
    partial(_reduced, "sum"),
    reduction.sum_of_squares,
    lambda x, axes: _reduced("sum", e.absolute(x), axes),
    partial(_reduced, "all"),
    lambda x, axes: e.sqrt(reduction.sum_of_squares(x, axes)),
)


def _axes(x: Tensor, axes: Tensor | None, to_end: bool = False) -> Axes:
    """With none given, they are all."""
    listed = integers(axes, "the axes") if axes and axes.size != 0 else range(x.rank)
    given = [normalize_axis(axis, x.rank) for axis in listed]
    return tuple(range(given[0], x.rank) if to_end and given else sorted(set(given)))


@converter("ReduceFusion")
def reduce(
    x: Tensor,
    axes: Tensor | None = None,
    *,
    keep_dims: bool,
    mode: int,
    reduce_to_end: bool,
    coeff: float,
) -> Tensor:
    """`coeff` is Caffe's, and counts only in its reduction to the last axis."""
    over = _axes(x, axes, reduce_to_end)
    y = chosen(mode, _MODES, "mode")(x, over)
    y = affine(y, coeff, 0) if reduce_to_end and coeff else y
    return y if keep_dims else squeeze(y, over)


@converter("All")
def all_(x: Tensor, axes: Tensor | None = None, *, keep_dims: int) -> Tensor:
    over = _axes(x, axes)
    y = _reduced("all", x, over)
    return y if keep_dims else squeeze(y, over)


@converter("CumSum")
def cumulative_sum(x: Tensor, axis: Tensor, *, exclusive: bool, reverse: bool) -> Tensor:
    along = normalize_axis(integer(axis, "the axis"), x.rank)
    return running_total(x, axis=along, combine="sum", exclusive=exclusive, reverse=reverse)


def _register_arg_extreme(kind: str, largest: bool) -> None:
    @converter(kind)
    def arg_extreme(
        x: Tensor,
        *,
        axis: int,
        top_k: int,
        keep_dims: bool,
        out_max_value: bool,
        operation: Operation,
    ) -> list[Tensor]:
        """A lone output is the indices, or with `out_max_value` the elements. Two are both."""
        along = normalize_axis(axis, x.rank)
        if top_k in (0, 1):
            values = ranking.extreme(x, axis=along, largest=largest, last=False, give="value")
            results = [ranking.arg_extreme(x, along, "int32", largest), values]
            results = results if keep_dims else [squeeze(y, [along]) for y in results]
        else:
            results = [
                *ranking.top_k(x, along, top_k, "int32", largest=largest, name="top_k")[::-1]
            ]
        return results[1:] if out_max_value and len(operation.outputs) == 1 else results


_register_arg_extreme("ArgMaxFusion", largest=True)
_register_arg_extreme("ArgMinFusion", largest=False)


@converter("TopKFusion")
def top_k(
    x: Tensor, k: Tensor, *, sorted: bool, axis: int, operation: Operation
) -> tuple[Tensor, ...]:
    """`largest` is 0 wherever the source model left it out, so like the runtime this ignores it."""
    (count,) = extents(as_scalar(k, "k"), "k")
    results = ranking.top_k(x, normalize_axis(axis, x.rank), count, "int32", ranked=sorted)
    # Early runtimes always took the last axis, and their files may leave `axis` out.
    declared, found = operation.outputs[0].shape, results[0].shape
    is_fixed = all(isinstance(n, int) for n in (*declared, *found))
    if is_fixed and len(declared) == len(found) and declared != found:
        problem = (
            f"along axis {axis} its result is {list(found)}, but the file has {list(declared)}"
        )
        raise unsupported(f"{problem}; convert the model again with a later converter")
    return results
