"""`nnkiln run`: one run of a library, from a file to a file."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..runtime.arrays import Array
from ..runtime.feeds import Shapes, check_writable, make_feed, shapes_of, write_arrays
from ..targets.emulation import load_or_emulate
from ..tools.libraries import File, check_not_among, require_library

_SHOWN = 6


@dataclass(frozen=True)
class Summary:
    name: str
    dtype: str
    shape: tuple[int, ...]
    minimum: float | None  # None if the array is empty
    maximum: float | None
    first: list[float]


@dataclass(frozen=True)
class Run:
    input_shapes: dict[str, tuple[int, ...]]
    outputs: list[Summary]
    saved: str | None


def run_file(
    library: File,
    output: File | None = None,
    *,
    inputs: Sequence[Path] = (),
    shapes: Shapes | None = None,
    threads: int | None = None,
    seed: int = 0,
) -> Run:
    require_library(library)
    check_not_among(output, library, *inputs)
    with load_or_emulate(library, threads) as net:
        names = [tensor.name for tensor in net.outputs]
        if output:
            check_writable(Path(output), names)
        feed = make_feed(net.description, list(inputs), shapes, seed)
        results = dict(zip(names, net.run(feed), strict=True))
    if output:
        write_arrays(Path(output), results)
    summaries = [_summary(name, array) for name, array in results.items()]
    return Run(shapes_of(feed), summaries, str(output) if output else None)


def _summary(name: str, array: Array) -> Summary:
    low, high = (array.min().item(), array.max().item()) if array.size else (None, None)
    first = array.ravel()[:_SHOWN].tolist()
    return Summary(name, array.dtype.name, array.shape, low, high, first)
