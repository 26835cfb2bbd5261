"""Writes a run's keys and values into tiled caches, and leaves the earlier ones where they are."""

from __future__ import annotations

from collections.abc import Callable

from ...ir.problems import CacheAppend
from ...ir.symbolic import Extent, broadcast_indices, ceil_div, maximum, minimum, product
from ...ir.te import TensorRef
from ..emit.builder import KernelBuilder
from ..emit.kernel import Kernel, Lanes
from ..emit.values import Value

# A key's elements are stored one by one.
_CYCLES_PER_FEATURE = 3
# In vectors. The largest heads in use have 256 features.
_MAX_UNROLLED = 32


def schedule(problem: CacheAppend, builder: KernelBuilder) -> None:
    *heads, count, depth = problem.key.shape
    features, tile = problem.value.shape[-1], problem.result.shape[-1]
    grid = (product(heads), maximum(ceil_div(count, tile), 1))
    cycles = product(heads) * count * depth * _CYCLES_PER_FEATURE
    with builder.kernel("cache append", cycles=cycles) as evaluator:
        k = evaluator.kernel
        keys, values = map(builder.memory, builder.outputs.values())
        width = k.width("float32")

        def write(place: Extent, read: Callable[[TensorRef, Extent, Lanes], Value]) -> None:
            outer, inner = k.let(place // tile), k.let(place % tile, tile - 1)

            def key(feature: Extent, lanes: Lanes) -> None:
                element = read(problem.key, feature, lanes).cast(keys.dtype)
                keys.write((outer, head, feature, inner), element, lanes)

            def value(feature: Extent, lanes: Lanes) -> None:
                element = read(problem.value, feature, lanes).cast(values.dtype)
                values.write((outer, head, inner, feature), element, lanes)

            for_features(k, depth, key)
            if values.shape[-1] != features:
                full = k.lanes(width)
                padded = (outer, head, inner, values.shape[-1] - width + full.index)
                values.write(padded, k.constant(0, values.dtype), full)
            for_features(k, features, value)

        with k.tasks(product(grid)) as task:
            head, block = k.unravel(task, grid)
            at, start = k.unravel(head, heads), problem.past
            if problem.starts:
                given = evaluator.read(problem.starts, broadcast_indices(problem.starts.shape, at))
                start = clamped(k, given, maximum(problem.length - count, 0))
                # A later run may attend to positions that the cache gains and this run skips.
                gaps = (problem.past, start), (maximum(start + count, problem.past), problem.length)
                with k.when(k.less(block, 1)):
                    for low, high in gaps:
                        with k.loop(k.let(maximum(high - low, 0))) as offset:
                            write(k.let(low + offset), lambda *_: k.constant(0, "float32"))
            with k.loop(k.let(minimum(count - block * tile, tile))) as offset:
                row = k.let(block * tile + offset, count - 1)
                write(
                    k.let(start + row), lambda x, i, lanes: evaluator.read(x, (*at, row, i), lanes)
                )


def for_features(kernel: Kernel, count: Extent, body: Callable[[Extent, Lanes], None]) -> None:
    """As `Kernel.vectors`, unrolled: the halves of a rotary embedding then need no branch."""
    width = kernel.width("float32")
    if not isinstance(count, int) or count > _MAX_UNROLLED * width:
        kernel.vectors(count, width, body)
        return
    for first in range(0, count, width):
        lanes = kernel.lanes(width, min(count - first, width))
        body(first + lanes.index, lanes)


def clamped(kernel: Kernel, position: Value, most: Extent) -> Extent:
    """Make an index of a position that comes from data, which in a tuner's trial is random."""
    given = kernel.let(position, signed=True)
    return kernel.let(minimum(maximum(given, 0), most), most)
