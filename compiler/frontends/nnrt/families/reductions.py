"""Operators that reduce some axes to one element."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, TypeAlias

import numpy as np

from .....ir.graph import FLOATS, Tensor
from .....ir.operator import normalize_axes
from .....runtime.errors import Error
from ....ops import elementwise as e
from ....ops import reduction
from ....ops.arithmetic import affine
from ....ops.movement import squeeze
from ....ops.reduction import Reducer, mean, reduce, widened
from ..enums import Op
from ..operands import (
    AnyData,
    Bools,
    ConstIndices,
    Floats,
    Numbers,
    Operand,
    integers,
    tensor,
)
from ..parameters import (
    Flag,
    Float,
    OutputQuant,
    Parameter,
    one_of,
)
from ..quantization import requantized
from ..registry import Family, builds

# Reduces sorted axes to extents of 1.
Reduction: TypeAlias = Callable[[Tensor, tuple[int, ...]], Tensor]

# A `coeff` no further than this from 0 means that the result is not scaled.
_NO_SCALING = float(np.float32(1e-5))


class Reductions(Family):
    @builds(Op.REDUCE_SUM, quantized=requantized)
    def reduce_sum(
        self,
        x: Numbers,
        axis: ConstIndices,
        *,
        keep_dims: Flag = False,
        reduce_to_end: Flag = False,
        coeff: Float = 0.0,
        quant: OutputQuant = None,
    ) -> Tensor:
        """Sum over the distinct axes that `axis` lists. Integers wrap.

        `keep_dims` leaves those axes with extents of 1. `reduce_to_end` takes one axis and removes
        it and all later ones, whatever `keep_dims` says. Only then does `coeff` multiply the
        result, which must be a float, and only if `abs(coeff) > 1e-5`.
        """
        return _reduced(_by("sum"), x, axis, keep_dims, reduce_to_end, coeff)

    @builds(Op.REDUCE_MEAN, quantized=requantized)
    def reduce_mean(
        self,
        x: Numbers,
        axis: ConstIndices,
        *,
        keep_dims: Flag = False,
        reduce_to_end: Flag = False,
        coeff: Float = 0.0,
        quant: OutputQuant = None,
    ) -> Tensor:
        """Average over `axis`. Integers do not overflow, and round toward zero.

        The parameters are those of `reduce_sum`.
        """
        return _reduced(mean, x, axis, keep_dims, reduce_to_end, coeff)

    @builds(Op.REDUCE_PROD, quantized=requantized)
    def reduce_prod(
        self,
        x: Numbers,
        axis: ConstIndices,
        *,
        keep_dims: Flag = False,
        reduce_to_end: Flag = False,
        coeff: Float = 0.0,
        quant: OutputQuant = None,
    ) -> Tensor:
        """Multiply over `axis`. Integers wrap.

        The parameters are those of `reduce_sum`.
        """
        return _reduced(_by("product"), x, axis, keep_dims, reduce_to_end, coeff)

    @builds(Op.REDUCE_MAX, quantized=requantized)
    def reduce_max(
        self,
        x: Numbers,
        axis: ConstIndices,
        *,
        keep_dims: Flag = False,
        reduce_to_end: Flag = False,
        coeff: Float = 0.0,
        quant: OutputQuant = None,
    ) -> Tensor:
        """Return the greatest over `axis`. NaN wins, and no elements give the lowest value.

        The parameters are those of `reduce_sum`.
        """
        return _reduced(_by("max"), x, axis, keep_dims, reduce_to_end, coeff)

    @builds(Op.REDUCE_MIN, quantized=requantized)
    def reduce_min(
        self,
        x: Numbers,
        axis: ConstIndices,
        *,
        keep_dims: Flag = False,
        reduce_to_end: Flag = False,
        coeff: Float = 0.0,
        quant: OutputQuant = None,
    ) -> Tensor:
        """Return the least over `axis`. NaN wins, and no elements give the highest value.

        The parameters are those of `reduce_sum`.
        """
        return _reduced(_by("min"), x, axis, keep_dims, reduce_to_end, coeff)

    @builds(Op.REDUCE_L2, quantized=requantized)
    def reduce_l2(
        self,
        x: Floats,
        axis: ConstIndices,
        *,
        keep_dims: Flag = False,
        reduce_to_end: Flag = False,
        coeff: Float = 0.0,
        quant: OutputQuant = None,
    ) -> Tensor:
        """Return the square root of the sum of squares over `axis`.

        The parameters are those of `reduce_sum`.
        """
        return _reduced(_norm, x, axis, keep_dims, reduce_to_end, coeff)

    @builds(Op.REDUCE_ALL)
    def reduce_all(
        self,
        x: Bools,
        axis: ConstIndices,
        *,
        keep_dims: Flag = False,
        reduce_to_end: Flag = False,
        coeff: Float = 0.0,
    ) -> Tensor:
        """Say whether every element over `axis` is true.

        The parameters are those of `reduce_sum`.
        """
        return _reduced(_by("all"), x, axis, keep_dims, reduce_to_end, coeff)

    @builds(Op.ALL, quantized=requantized)
    def all(
        self,
        x: AnyData,
        axis: ConstIndices,
        *,
        keep_dims: Annotated[int, Parameter("int64", one_of(0, 1))] = 0,
    ) -> Tensor:
        """Say whether no element over `axis` is 0. `keep_dims` leaves extents of 1 there."""
        return _reduced(_all_nonzero, x, axis, bool(keep_dims), to_end=False, coeff=0)


def _by(reducer: Reducer) -> Reduction:
    return lambda x, axes: reduce(x, axes=axes, reducer=reducer)


def _norm(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return e.sqrt(reduction.sum_of_squares(x, axes))


def _all_nonzero(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return reduce(e.cast(x, dtype="bool"), axes=axes, reducer="all")


def _reduced(
    combine: Reduction, x: Operand, axis: Operand, keep_dims: bool, to_end: bool, coeff: float
) -> Tensor:
    data, listed = tensor(x), integers(axis, "axis")
    axes = tuple(sorted(normalize_axes(listed, data.rank)))
    if to_end:
        if len(axes) != 1:
            raise Error(f"input axis is {list(listed)}; with reduce_to_end it must hold one axis")
        axes = tuple(range(axes[0], data.rank))
    y = combine(widened(data), axes)
    if to_end and abs(coeff) > _NO_SCALING:
        if y.dtype not in FLOATS:
            raise Error(f"parameter coeff is {coeff}; it must be 0 for a result of {y.dtype}")
        y = affine(y, coeff, 0)
    if y.dtype in FLOATS:
        y = e.cast(y, dtype=data.dtype)
    return y if keep_dims and not to_end else squeeze(y, axes)
