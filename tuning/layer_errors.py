"""How much error each narrowed layer causes in a model's outputs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..compiler.build import build_library
from ..compiler.driver import with_formats
from ..compiler.instrument import Instrument
from ..compiler.options import CompileOptions
from ..compiler.passes.precision.layers import Layer
from ..compiler.passes.precision.lowering import SWITCHES, with_switches
from ..compiler.passes.precision.settings import Plan
from ..ir.graph import Graph
from ..runtime.arrays import Array
from ..runtime.dtypes import is_float
from ..runtime.feeds import Feed
from ..targets.emulation import load_or_emulate
from ..targets.gpu import Target
from ..toolchain.folders import work_folder


def output_errors(
    found: Sequence[Sequence[Array]], expected: Sequence[Sequence[Array]]
) -> dict[int, float]:
    """By float output, the root of its summed squared errors over the reference's, in all runs."""
    gaps: dict[int, float] = {}
    sizes: dict[int, float] = {}
    for run in zip(found, expected, strict=True):
        for position, (ours, theirs) in enumerate(zip(*run, strict=True)):
            if is_float(theirs.dtype):
                gap, size = _squares(ours, theirs)
                gaps[position] = gaps.get(position, 0) + gap
                sizes[position] = sizes.get(position, 0) + size
    return {
        position: math.sqrt(gap / sizes[position]) if sizes[position] else math.inf if gap else 0
        for position, gap in gaps.items()
    }


def _squares(found: Array, expected: Array) -> tuple[float, float]:
    """Another shape, or a NaN or an infinity in another place, is an infinite error."""
    finite = np.isfinite(expected)
    reference = expected[finite].astype(np.float64)
    size = float(reference @ reference)
    if found.shape != expected.shape or not np.isfinite(found[finite]).all():
        return math.inf, size
    ours, theirs = (x[~finite].astype(np.float64) for x in (found, expected))
    if not np.array_equal(ours, theirs, equal_nan=True):
        return math.inf, size
    gap = found[finite].astype(np.float64) - reference
    return float(gap @ gap), size


def worst_error(found: Sequence[Sequence[Array]], expected: Sequence[Sequence[Array]]) -> float:
    return max(output_errors(found, expected).values(), default=0.0)


@dataclass(frozen=True)
class Builds:
    """Builds and opens variants of one simplified graph."""

    graph: Graph
    target: Target
    options: CompileOptions
    threads: int | None

    @contextmanager
    def network(self, graph: Graph) -> Iterator[Any]:
        with work_folder() as folder:
            graph = with_formats(graph, self.target, self.options, Instrument())
            path = folder / "variant.so"
            build_library(graph, self.target, path, options=self.options, header=False)
            with load_or_emulate(path, self.threads) as net:
                yield net

    def layer_errors(self, plan: Plan, feeds: Sequence[Feed], runs: int) -> Mapping[Layer, float]:
        """Narrow one layer at a time. Past `runs`, neighbours go together and share their error."""
        layers = [layer for layer in plan if not layer.is_nested]
        if not layers:
            return {}
        feeds = feeds[: max(runs // len(layers), 1)]
        groups = np.array_split(np.arange(len(layers)), min(len(layers), max(runs, 1)))
        errors: dict[Layer, float] = {}
        with self.network(with_switches(self.graph, {x: plan[x] for x in layers})) as net:

            def answers(narrowed: Any) -> list[list[Array]]:
                switches = np.isin(np.arange(len(layers)), narrowed)
                return [net.run({**feed, SWITCHES: switches}) for feed in feeds]

            expected = answers([])
            for group in groups:
                share = worst_error(answers(group), expected) / math.sqrt(len(group))
                errors |= {layers[position]: share for position in group}
        return errors
