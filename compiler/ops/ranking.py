"""The largest or smallest elements along an axis, and where they are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np
from tvm import te

from ...ir import scalar
from ...ir.checks import require_at_most
from ...ir.graph import Tensor
from ...ir.operator import Computed, Kind, operator, reduce_axis
from ...ir.symbolic import Extent, at_most, product
from ...ir.te import Scalar, TeTensor, to_tir
from .elementwise import cast
from .heaps import Heap, outranks, sorts_before
from .movement import replaced, unravel
from .procedures import Array, Procedure, procedure

_INT32_MAX = np.iinfo(np.int32).max


def _sorts_after(a: Scalar, b: Scalar) -> Scalar:
    return sorts_before(b, a)


def _is_lower_or_nan(a: Scalar, b: Scalar) -> Scalar:
    if scalar.is_float(a):
        return _sorts_after(scalar.negative(a), scalar.negative(b))
    return sorts_before(a, b)


@operator(Kind.REDUCTION)
def extreme(
    x: Tensor, *, axis: int, largest: bool, last: bool, give: Literal["value", "int32", "int64"]
) -> Tensor:
    """The first or `last` extreme element along an axis that is not empty, or else its index."""
    index_dtype = "int64" if give == "value" else give
    beats = _sorts_after if largest else _is_lower_or_nan

    def combine(a: Sequence[Scalar], b: Sequence[Scalar]) -> tuple[Scalar, ...]:
        wins = outranks(beats, a[0], b[0], b[1] < a[1] if last else a[1] < b[1])
        return tuple(scalar.select(wins, *pair) for pair in zip(a, b, strict=True))

    def identity(*_: object) -> tuple[Scalar, Scalar]:
        value = (scalar.lowest if largest else scalar.highest)(x.dtype)
        return value, (scalar.lowest if last else scalar.highest)(index_dtype)

    def element(*at: Scalar) -> Scalar:
        k = reduce_axis(x.shape[axis])
        pair = x[replaced(at, axis, k)], scalar.cast(k.var, index_dtype)
        return te.comm_reducer(combine, identity, "extreme")(pair, axis=[k])

    def build() -> TeTensor:
        values, indices = te.compute([to_tir(n) for n in shape], lambda *at: element(*at))
        return values if give == "value" else indices

    shape = replaced(x.shape, axis, 1)
    return Computed(x.dtype if give == "value" else give, shape, build=build)


def arg_extreme(x: Tensor, axis: int, dtype: str, largest: bool, last: bool = False) -> Tensor:
    """As `np.argmax` or `np.argmin` with `keepdims`: a NaN wins either."""
    extent = x.shape[axis]
    require_at_most(1, extent, f"axis {axis} is empty; it must have an element to choose")
    _require_countable(extent, dtype)
    # Twice as many int32 indices fit in a vector.
    narrow = dtype == "int32" or at_most(extent, _INT32_MAX)
    found = extreme(x, axis=axis, largest=largest, last=last, give="int32" if narrow else "int64")
    return cast(found, dtype=dtype)


@operator(Kind.OPAQUE)
def select_by_heap(
    x: Tensor, *, axis: int, count: Extent, largest: bool, ranked: bool, dtype: str
) -> tuple[Tensor, ...]:
    """See `top_k`. A row of n elements takes time in proportion to n log(count) at most."""
    rows, extent = replaced(x.shape, axis, 1), x.shape[axis]
    beats = _sorts_after if largest else sorts_before

    def row(p: Procedure, task: Scalar, x: Array, values: Array, indices: Array) -> None:
        at = unravel(task, rows)

        def element(i: Scalar) -> Scalar:
            return x[replaced(at, axis, i)]

        def is_worse(i: Scalar, j: Scalar) -> Scalar:
            return outranks(beats, element(j), element(i), j < i)

        def write(place: Scalar, i: Scalar) -> None:
            values[replaced(at, axis, place)] = element(i)
            indices[replaced(at, axis, place)] = scalar.cast(i, dtype)

        best = Heap(p, count, is_worse)
        with p.loop(count) as i:
            best.append(i)
        best.arrange()
        with p.when(best.size > 0):
            bar = p.variable(element(best.top))
            with p.loop(extent - count) as i, p.when(beats(element(i + to_tir(count)), bar.value)):
                best.replace_top(i + to_tir(count))
                bar.set(element(best.top))
            if ranked:
                with p.loop(count) as i:
                    write(to_tir(count - 1) - i, best.pop())
                return
            written = p.variable(0)
            with (
                p.loop(extent) as i,
                p.when(scalar.logical_or(scalar.equal(i, best.top), is_worse(best.top, i))),
            ):
                write(written.value, i)
                written.set(written.value + 1)

    shape = replaced(x.shape, axis, count)
    return procedure([x], [Tensor(x.dtype, shape), Tensor(dtype, shape)], product(rows), row)


def top_k(
    x: Tensor,
    axis: int,
    count: Extent,
    dtype: str,
    *,
    largest: bool = True,
    ranked: bool = True,
    name: str = "k",
) -> tuple[Tensor, ...]:
    """Return the `count` largest or smallest elements, and their indices as `dtype`.

    NaN is larger than any number, and the lower index wins a tie. The best comes first if
    `ranked`, and otherwise they keep their order. `name` is what errors call the count.
    """
    extent = x.shape[axis]
    message = (f"{name} is ", count, f"; it must be from 0 to the extent of axis {axis}, ", extent)
    require_at_most(0, count, *message)
    require_at_most(count, extent, *message)
    _require_countable(extent, dtype)
    if count == 1 and largest:
        value = extreme(x, axis=axis, largest=True, last=False, give="value")
        return value, arg_extreme(x, axis, dtype, largest=True)
    return select_by_heap(x, axis=axis, count=count, largest=largest, ranked=ranked, dtype=dtype)


def _require_countable(extent: Extent, dtype: str) -> None:
    if dtype == "int32":
        message = ("the axis has extent ", extent, f"; int32 indices allow at most {_INT32_MAX}")
        require_at_most(extent, _INT32_MAX, *message)
