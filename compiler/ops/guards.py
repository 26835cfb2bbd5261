"""Operators that end a run with an error when its data is bad."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tvm import tirx

from ...ir import scalar
from ...ir.checks import Message
from ...ir.graph import INTEGERS, Tensor, ancestors, constant
from ...ir.operator import (
    Kind,
    compute,
    from_known,
    normalize_axis,
    number,
    operator,
    reduce_axis,
    require_dtype,
)
from ...ir.symbolic import Extent, at_most, minimum
from ...ir.te import Scalar, to_tir
from .arranging import select
from .elementwise import add, cast, less, logical_not, where
from .movement import narrow, reshape, take
from .reduction import reduce


@operator(Kind.ELEMENTWISE)
def guard(
    x: Tensor,
    failed: Tensor,
    evidence: Tensor,
    *,
    message: Message,
    harmless: int | None = None,
    allowed: Extent = 1,
) -> Tensor:
    """Pass `x` on, unless the scalar `failed` is set: then report `message` and `evidence`.

    A GPU runs on until the report is read, and so is given `harmless` in place of every element.
    `allowed` is 0 if no value is harmless, as for the indices of an empty axis.
    """
    if harmless is None:
        return compute(x.shape, x.dtype, lambda *at: x[at])
    stand_in = tirx.const(harmless, x.dtype)
    return compute(x.shape, x.dtype, lambda *at: tirx.Select(failed[()], stand_in, x[at]))


def fail_where(
    bad: Tensor,
    x: Tensor,
    culprits: Tensor,
    *message: str | Extent,
    harmless: int,
    allowed: Extent = 1,
) -> Tensor:
    """Pass `x` on, unless some of `bad` is set: then report the integer of `culprits` there."""
    axes = tuple(range(bad.rank))
    unremarkable = number(np.iinfo(culprits.dtype).min, culprits.dtype)
    failed = reduce(bad, axes=axes, reducer="any")
    evidence = reduce(where(bad, culprits, unremarkable), axes=axes, reducer="max")
    failed, evidence = reshape(failed, shape=()), reshape(evidence, shape=())
    return guard(x, failed, evidence, message=message, harmless=harmless, allowed=allowed)


@operator(Kind.REDUCTION)
def range_check(x: Tensor, *, low: Extent, high: Extent) -> tuple[Tensor, ...]:
    """Return, as scalars, whether any integer is outside the range, and the furthest if so."""
    signed = cast(x, dtype="int64") if x.dtype == "uint64" else x

    def extreme(name: str) -> Tensor:
        def element() -> Scalar:
            axes = [reduce_axis(extent) for extent in x.shape]
            return scalar.reduce(name, signed[axes], axes) if axes else signed[()]

        return cast(compute((), signed.dtype, element), dtype="int64")

    least, most = extreme("min"), extreme("max")

    def is_outside() -> Scalar:
        either = scalar.logical_or(least[()] < to_tir(low), to_tir(high) < most[()])
        return scalar.logical_and(least[()] <= most[()], either)  # since `x` may be empty

    def furthest() -> Scalar:
        return scalar.cast(scalar.select(to_tir(high) < most[()], most[()], least[()]), x.dtype)

    return compute((), "bool", is_outside), compute((), x.dtype, furthest)


def assertion(holds: Tensor, x: Tensor, shown: int) -> Tensor:
    """Pass `x` on if the scalar `holds` is set, and otherwise report its first `shown` elements."""
    if holds.data is not None and holds.data.all():
        return x
    evidence = narrow(reshape(x, shape=(x.size,)), 0, 0, minimum(shown, x.size))
    message = "the condition is false" + ("; the data starts with " if evidence.size != 0 else "")
    return guard(x, logical_not(holds), evidence, message=(message,))


def assertions_among(tensors: Iterable[Tensor]) -> tuple[Tensor, ...]:
    """Return the guards that these tensors depend on, for a graph that must check them in each run.

    Otherwise a guard that nothing reads is dropped, and one on constants fails the compilation.
    """
    return tuple(node.output for node in ancestors(tensors) if node.operator is guard)


def checked_indices(indices: Tensor, extent: Extent) -> Tensor:
    """Return int64 indices from 0 to `extent - 1`; negative ones count from the end."""
    require_dtype(indices, INTEGERS, "indices")
    if indices.data is not None and at_most(_reach(indices.data), extent):
        wide = indices.data.astype(np.int64)
        if not (wide < 0).any():
            return constant(wide)
        if isinstance(extent, int):
            return constant(wide % extent)
    wide_indices, size = cast(indices, dtype="int64"), from_known(extent, "int64")
    zero = number(0, "int64")
    wrapped = where(less(wide_indices, zero), add(wide_indices, size), wide_indices)
    return guard_indices(wrapped, indices, extent, harmless=0)


def guard_indices(
    x: Tensor, indices: Tensor, extent: Extent, harmless: int | None = None
) -> Tensor:
    """Pass `x` on, unless one of `indices` is out of range for an axis."""
    message = (
        "an index is out of range: it must be from ",
        -extent,
        " to ",
        extent - 1,
        ", but is ",
    )
    # A uint64 that turned negative on the way to int64 must not count from the end.
    found = range_check(indices, low=0 if indices.dtype == "uint64" else -extent, high=extent - 1)
    return guard(x, *found, message=message, harmless=harmless, allowed=extent)


def gather(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """As `np.take`. An index out of range fails the run."""
    axis = normalize_axis(axis, x.rank)
    extent = x.shape[axis]
    checked = checked_indices(indices, extent)
    if indices.data is not None and indices.rank == 0 and at_most(_reach(indices.data), extent):
        return select(x, axis, int(indices.data), "the index")
    return take(x, checked, axis=axis)


def _reach(indices: NDArray[Any]) -> int:
    """Return the least extent for which all the indices are in range."""
    return max(int(indices.max()) + 1, -int(indices.min())) if indices.size else 0
