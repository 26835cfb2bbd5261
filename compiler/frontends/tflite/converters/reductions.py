"""Reductions, normalisations, scans and rankings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .....ir.graph import Tensor
from .....ir.operator import from_known, normalize_axis, number
from ....ops import elementwise as e
from ....ops import ranking, reduction
from ....ops.arithmetic import affine
from ....ops.movement import squeeze
from ....ops.normalization import local_response
from ....ops.requirements import as_scalar
from ....ops.scans import running_total
from ...common.dynamic_shapes import shape_value
from ...common.indices import extents, integer, integers
from ...common.unsupported import unsupported
from ..model import Entry
from ..registry import Takes, converter

_REDUCERS: dict[str, reduction.Reducer | None] = {
    "MEAN": None,
    "SUM": "sum",
    "REDUCE_PROD": "product",
    "REDUCE_MAX": "max",
    "REDUCE_MIN": "min",
    "REDUCE_ALL": "all",
    "REDUCE_ANY": "any",
}
_EXACT: dict[str | None, Callable[..., Any]] = {"sum": np.sum, "product": np.prod}
_MIN_NORM = 1e-6  # LiteRT's


def _register_reduction(kind: str, reducer: reduction.Reducer | None) -> None:
    @converter(kind, takes=Takes.LEVELS if reducer in ("max", "min") else Takes.REAL)
    def reduce(x: Tensor, axes: Tensor, *, keep_dims: bool = False) -> Tensor:
        over = tuple(sorted({normalize_axis(axis, x.rank) for axis in integers(axes, "the axes")}))
        if (values := shape_value(x)) is not None and values.dtype == object and reducer in _EXACT:
            # Keras multiplies the extents of a shape like this, and the product must stay one.
            return from_known(_EXACT[reducer](values, over, keepdims=keep_dims), x.dtype)
        y = reduction.reduce(x, axes=over, reducer=reducer) if reducer else reduction.mean(x, over)
        return y if keep_dims else squeeze(y, over)


for _kind, _reducer in _REDUCERS.items():
    _register_reduction(_kind, _reducer)


@converter("SOFTMAX")
def softmax(x: Tensor, *, beta: float) -> Tensor:
    return reduction.softmax(affine(x, beta, 0), axis=normalize_axis(-1, x.rank))


@converter("LOG_SOFTMAX")
def log_softmax(x: Tensor) -> Tensor:
    return reduction.log_softmax(x, normalize_axis(-1, x.rank))


@converter("L2_NORMALIZATION")
def l2_normalization(x: Tensor) -> Tensor:
    norm = e.sqrt(reduction.sum_of_squares(x, (normalize_axis(-1, x.rank),)))
    return e.quotient(x, e.maximum(norm, number(_MIN_NORM, norm.dtype)))


@converter("LOCAL_RESPONSE_NORMALIZATION")
def lrn(x: Tensor, *, radius: int, bias: float, alpha: float, beta: float) -> Tensor:
    return local_response(x, radius, bias, alpha, beta)


@converter("CUMSUM")
def cumsum(x: Tensor, axis: Tensor, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
    along = normalize_axis(integer(axis, "the axis"), x.rank)
    return running_total(x, axis=along, combine="sum", exclusive=exclusive, reverse=reverse)


def _register_arg_extreme(kind: str, largest: bool) -> None:
    @converter(kind, takes=Takes.STORED)
    def arg_extreme(x: Tensor, axis: Tensor, *, outputs: Sequence[Entry]) -> Tensor:
        along, dtype = normalize_axis(integer(axis, "the axis"), x.rank), outputs[0].dtype
        if dtype not in ("int32", "int64"):
            raise unsupported(f"the output is {dtype}; it must be int32 or int64")
        return squeeze(ranking.arg_extreme(x, along, dtype, largest), [along])


_register_arg_extreme("ARG_MAX", largest=True)
_register_arg_extreme("ARG_MIN", largest=False)


@converter("TOPK_V2", takes=Takes.LEVELS)
def top_k(x: Tensor, k: Tensor, *, outputs: Sequence[Entry]) -> tuple[Tensor, Tensor]:
    (count,) = extents(as_scalar(e.cast(k, dtype="int32"), "k"), "k")
    values, indices = ranking.top_k(x, normalize_axis(-1, x.rank), count, "int32", name="k")
    return values, e.cast(indices, dtype=outputs[-1].dtype)
