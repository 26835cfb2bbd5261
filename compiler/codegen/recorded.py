"""Builds each kernel as its best tuning record says, or else by default."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..records import Record, warn
from .kernels import Built
from .lowering import Lowering
from .problem_keys import is_same_kernel, matches, outline, problem_key


def build_as_recorded(
    lowerings: Sequence[Lowering],
    records: Sequence[Record],
    build: Callable[[Sequence[Lowering]], list[Built]],
) -> tuple[list[Built], list[Record | None]]:
    """Return the kernels, and the record that each follows. `records` are for their target."""
    by_outline: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        by_outline[outline(record.problem)].append(record)
    keys = [problem_key(lowering) if records else "" for lowering in lowerings]
    queues = [_winners(key, by_outline[outline(key)]) for key in keys]
    kernels: dict[int, Built] = {}
    stale: list[Record] = []
    # Only writing a kernel shows whether its schedule still offers a record's answers.
    while pending := [i for i in range(len(lowerings)) if i not in kernels]:
        wanted = [_answers(keys[i], queues[i][0]) if queues[i] else {} for i in pending]
        asked = [replace(lowerings[i], choices=w) for i, w in zip(pending, wanted, strict=True)]
        for i, answers, built in zip(pending, wanted, build(asked), strict=True):
            if answers.items() <= built.choices.taken.items():
                kernels[i] = built
            elif is_same_kernel(keys[i], (record := queues[i].pop(0)).problem):
                stale.append(record)
    used = [queue[0] if queue else None for queue in queues]
    if problems := sorted({record.problem for record in stale if record not in used}):
        warn(
            f"skipped records of {len(problems)} kernels whose schedule is no longer offered, "
            f"such as {problems[0]}; tune again to replace them"
        )
    return [kernels[i] for i in range(len(lowerings))], used


def _winners(key: str, records: Sequence[Record]) -> list[Record]:
    """Best first. Those timed with other extents fixed serve only if this kernel never was."""
    fitting = [record for record in records if matches(key, record.problem)]
    own = [record for record in fitting if is_same_kernel(key, record.problem)]
    won = [record for record in own or fitting if record.verdict == "won" and record.changed]
    return sorted(won, key=lambda record: (-record.speedup, record.time))


def _answers(key: str, record: Record) -> dict[str, str]:
    """A kernel with other extents fixed has defaults of its own, and takes only the changes."""
    return dict(record.choices) if is_same_kernel(key, record.problem) else record.changes
