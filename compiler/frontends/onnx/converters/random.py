"""The random operators."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from onnx import TensorProto

from .....ir.checks import require_at_most
from .....ir.graph import FLOATS, Tensor
from .....ir.operator import number, require_dtype
from .....ir.symbolic import Shape
from ....ops import elementwise as e
from ....ops.arithmetic import affine
from ....ops.movement import expand_dims, narrow, squeeze
from ....ops.random import normal, uniform
from ....ops.reduction import accumulator_dtype, reduce, widened
from ....ops.requirements import non_negative, require_rank
from ....ops.scans import running_total
from ..reading import read_dtype
from ..registry import converter


def _result_dtype(code: int | None, like: Tensor | None = None) -> str:
    """By default it is that of the input, or with none float32."""
    if code is None and like:
        return like.dtype
    return read_dtype(TensorProto.FLOAT if code is None else code, "the result")


def _uniform(
    shape: Shape, dtype: str, seed: float | None, low: float = 0.0, high: float = 1.0
) -> Tensor:
    wide = uniform(shape, accumulator_dtype(dtype), seed)
    # Half the width cannot overflow.
    half = affine(wide, high / 2 - low / 2, 0)
    result = e.cast(e.add(affine(half, 1, low), half), dtype=dtype)
    with np.errstate(over="ignore"):
        last = np.nextafter(np.array(high, dtype), np.array(-math.inf, dtype))
    # Rounding must not reach `high`.
    return e.minimum(result, number(last, dtype)) if low < high else result


def _normal(
    shape: Shape, dtype: str, seed: float | None, mean: float = 0.0, scale: float = 1.0
) -> Tensor:
    return e.cast(affine(normal(shape, accumulator_dtype(dtype), seed), scale, mean), dtype=dtype)


def _register(op_type: str, distribution: Callable[..., Tensor]) -> None:
    @converter(op_type, f"{op_type}Like")
    def convert(
        like: Tensor | None = None,
        *,
        shape: Sequence[int] = (),
        dtype: int | None = None,
        seed: float | None = None,
        **parameters: float,
    ) -> Tensor:
        extents = like.shape if like else non_negative(tuple(shape), "shape")
        result = Tensor(_result_dtype(dtype, like), extents)
        require_dtype(result, FLOATS, "the result")
        return distribution(extents, result.dtype, seed, **parameters)


_register("RandomUniform", _uniform)
_register("RandomNormal", _normal)


@converter("Bernoulli")
def bernoulli(chances: Tensor, *, dtype: int | None = None, seed: float | None = None) -> Tensor:
    wide = widened(chances)
    is_one = e.less(uniform(wide.shape, wide.dtype, seed), wide)
    return e.cast(is_one, dtype=_result_dtype(dtype, chances))


@converter("Multinomial")
def multinomial(
    logits: Tensor,
    *,
    dtype: int = TensorProto.INT32,
    sample_size: int = 1,
    seed: float | None = None,
) -> Tensor:
    require_rank(logits, 2, exact=True)
    batch, classes = logits.shape
    require_at_most(1, classes, "the input has no classes; it must have one to choose")
    result = Tensor(_result_dtype(dtype), non_negative((batch, sample_size), "the result's shape"))
    require_dtype(result, ("int32", "int64"), "the result")
    wide = widened(logits)
    weights = e.exp(e.subtract(wide, reduce(wide, axes=(1,), reducer="max")))
    ends = running_total(e.cast(weights, dtype="float64"), axis=1, combine="sum")
    points = e.multiply(uniform(result.shape, "float64", seed), narrow(ends, 1, classes - 1, 1))
    borders = expand_dims(narrow(ends, 1, 0, classes - 1), [1])
    passed = e.cast(e.less_equal(borders, expand_dims(points, [2])), dtype=result.dtype)
    return squeeze(reduce(passed, axes=(2,), reducer="sum"), [2])
