"""Prefetches that are spread over the iterations of a K loop."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from ...ir.symbolic import Extent, ceil_div, minimum
from ..emit.kernel import CACHE_LINE
from ..emit.memory import Memory
from ..emit.values import item_bytes
from .microkernel import Tile


@dataclass(frozen=True)
class Prefetch:
    """In each iteration, so many `requests`, at positions that go on from `first` by `stride`."""

    memory: Memory
    first: Extent
    stride: Extent
    requests: int

    def after(self, iterations: Extent) -> Prefetch:
        return replace(self, first=self.first + iterations * self.requests * self.stride)

    def start(self) -> Callable[[], None]:
        """Return the function that emits one iteration's requests."""
        k = self.memory.kernel
        cursor = k.variable("int64", 1, k.index_value(self.first))

        def fetch() -> None:
            for _ in range(self.requests):
                self.memory.prefetch(k.let(cursor.value, signed=True), level=2)
                cursor.set(cursor.value + k.index_value(self.stride))

        return fetch


def next_panel(
    panels: Memory, start: Extent, k_size: Extent, position: Extent, count: Extent, tile: Tile
) -> Prefetch:
    """Plan to fetch a piece of the panel at `start`.

    Weights come from main memory. Spread evenly over the `count` tiles that use the present panel,
    of which this is number `position`, they arrive while the arithmetic goes on.
    """
    k, columns = panels.kernel, panels.shape[-1]
    assert isinstance(columns, int)
    iteration_bytes = tile.unroll * columns * item_bytes(panels.dtype)
    # When the count is not known, two tiles are assumed; the CPU's prefetcher fills any gaps.
    requests = -(-iteration_bytes // (CACHE_LINE * (count if isinstance(count, int) else 2)))
    # A lone tile has no time to hide anything in, and prefetching would only disturb the CPU's own.
    stride = k.let(ceil_div(tile.unroll * columns, count * requests) * minimum(count - 1, 1))
    whole = Prefetch(panels, start, stride, requests if count != 1 else 0)
    return whole.after(position * (k_size // tile.unroll))
