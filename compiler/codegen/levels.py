"""Multiversioning: the kernels of each level of processor, on one packing of the weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from ...targets.cpu import Cpu
from ...targets.features import VNNI
from ..ops.caches import append_to_cache, decoder_attention
from ..ops.narrow import narrow_dot
from .kernels import Built
from .lowering import Lowering

# The graph has laid out the operands of these for the target's own vectors.
_BLOCKED = (narrow_dot, append_to_cache, decoder_attention)


def build_levels(
    lowerings: Sequence[Lowering],
    kernels: Sequence[Built],
    target: Cpu,
    build: Callable[[Sequence[Lowering], Cpu], list[Built]],
) -> dict[Cpu, list[Built]]:
    """Return each useful level's kernels, best first. `kernels` are the target's own."""
    built: dict[Cpu, list[Built]] = {}
    for level in reversed(target.levels):
        own, changed = list(kernels), list(range(len(kernels)))
        if level.features == target.features:
            changed = []
        elif not set(VNNI).isdisjoint(level.features):  # it differs so from the level before it
            own = [*list(built.values())[-1]]
            changed = [i for i in changed if _multiplies_integers(lowerings[i])]
            if not changed:
                continue
        jobs: dict[Cpu, dict[int, Lowering]] = defaultdict(dict)
        for i in changed:
            cpu, lowering = _following(kernels[i], lowerings[i], level, target)
            jobs[cpu][i] = lowering
        for cpu, wanted in jobs.items():
            for i, result in zip(wanted, build(list(wanted.values()), cpu), strict=True):
                own[i] = result
        built[level] = own
    return dict(reversed(built.items()))


def _following(kernel: Built, lowering: Lowering, level: Cpu, target: Cpu) -> tuple[Cpu, Lowering]:
    """Return how to build a group for `level`, so that it reads the memory that `kernel` does."""
    if any(node.operator in _BLOCKED for node in lowering.group.nodes):
        return replace(level, vector_bytes=target.vector_bytes, panel_bytes=0), lowering
    if not kernel.plan.packings:
        return replace(level, panel_bytes=0), lowering
    algorithm = {knob: x for knob, x in kernel.choices.taken.items() if knob == "algorithm"}
    return level, replace(lowering, choices=algorithm)


def _multiplies_integers(lowering: Lowering) -> bool:
    anchor = lowering.group.anchor
    if anchor is None:
        return False
    return anchor.operator is narrow_dot or anchor.outputs[0].dtype == "int32"
