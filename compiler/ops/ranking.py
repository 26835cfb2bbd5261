"""The largest or smallest elements along an axis, and where they are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np
from tvm import te, tirx

from ...ir import scalar
from ...ir.checks import require_at_most
from ...ir.graph import Tensor
from ...ir.operator import Computed, Kind, Operator, operator, reduce_axis
from ...ir.symbolic import Extent, at_most, ceil_div, minimum, product
from ...ir.te import Scalar, TeTensor, int64, to_tir
from .elementwise import cast
from .movement import replaced, unravel
from .procedures import Array, Procedure, procedure
from .sorting import SortBuffer, outranks, sort_key, sorts_before

_INT32_MAX = np.iinfo(np.int32).max
# Keys are made in vectors, this many at a time. With more, the bar would rise too late.
_BLOCK = 128
# Fewer keys than this are not worth a histogram's fixed cost.
_MIN_PRUNED = 64
# Up to this count, the best are quicker kept in order as they come.
_MAX_FEW = 32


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


def _select_best(
    x: Tensor, *, axis: int, count: Extent, largest: bool, ranked: bool, dtype: str
) -> tuple[Tensor, ...]:
    """See `top_k`. What beats the worst so far fills a buffer, which is then pruned."""
    rows, extent = replaced(x.shape, axis, 1), x.shape[axis]
    # Whatever is kept, there is room for a block more.
    full = count + count // 2 + _MIN_PRUNED
    block = minimum(_BLOCK, extent)
    is_few, is_many = to_tir(count) <= _MAX_FEW, to_tir(count) > _MAX_FEW

    def row(p: Procedure, task: Scalar, x: Array, values: Array, indices: Array) -> None:
        at = [p.let(index) for index in unravel(task, rows)]
        best, keys = SortBuffer(p, minimum(full + block, extent)), p.array("int64", [block])
        bar = p.variable(0)
        with p.loop(ceil_div(extent, _BLOCK) * minimum(count, 1)) as step:
            first = p.let(step * _BLOCK)
            length = p.let(tirx.min(to_tir(extent) - first, int64(_BLOCK)))
            with p.loop(length, independent=True) as i:
                keys[i] = sort_key(x[replaced(at, axis, first + i)], descending=largest)
            with p.when(is_few), p.loop(length) as i:
                is_wanted = scalar.logical_or(keys[i] < bar.value, first + i < to_tir(count))
                with p.when(is_wanted):
                    bar.set(best.insert(keys[i], first + i, count))
            with p.when(is_many):
                with p.when(first < to_tir(full)), p.loop(length) as i:
                    best.append(keys[i], first + i)
                with (
                    p.when(first >= to_tir(full)),
                    p.loop(length) as i,
                    p.when(keys[i] < bar.value),
                ):
                    best.append(keys[i], first + i)
                with p.when(best.size.value >= to_tir(full)):
                    bar.set(best.prune(count, full))
        with p.when(is_many):
            best.sort()
        best.size.set(to_tir(count))
        if not ranked:
            with p.loop(count) as place:
                best.put(place, best.item(place), best.item(place))
            best.sort()
        with p.loop(count) as place:
            values[replaced(at, axis, place)] = x[replaced(at, axis, best.item(place))]
            indices[replaced(at, axis, place)] = scalar.cast(best.item(place), dtype)

    shape = replaced(x.shape, axis, count)
    return procedure([x], [Tensor(x.dtype, shape), Tensor(dtype, shape)], product(rows), row)


select_best = Operator("select_by_heap", Kind.OPAQUE, _select_best)  # its name in tuning records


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
    return select_best(x, axis=axis, count=count, largest=largest, ranked=ranked, dtype=dtype)


def _require_countable(extent: Extent, dtype: str) -> None:
    if dtype == "int32":
        message = ("the axis has extent ", extent, f"; int32 indices allow at most {_INT32_MAX}")
        require_at_most(extent, _INT32_MAX, *message)
