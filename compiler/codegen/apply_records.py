"""Builds each kernel as its best tuning record says, or else by default."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from .kernels import Built
from .lowering import Lowering
from .record_keys import is_same_kernel, matches, outline, problem_key
from .records import Record, warn


def build_as_recorded(
    lowerings: Sequence[Lowering],
    records: Sequence[Record],
    build: Callable[[Sequence[Lowering]], list[Built]],
) -> tuple[list[Built], list[Record | None]]:
    """Return the kernels, and the record that each follows. `records` are for their target."""
    by_outline: dict[tuple[str, ...], list[Record]] = defaultdict(list)
    for record in records:
        by_outline[outline(record.problem)].append(record)
    keys = [problem_key(lowering) if records else "" for lowering in lowerings]
    queues = [_winners(key, by_outline[outline(key)]) for key in keys]
    kernels: dict[int, Built] = {}
    stale: list[Record] = []
    # Only emitting a kernel shows whether its schedule still offers a record's values.
    while pending := [i for i in range(len(lowerings)) if i not in kernels]:
        wanted = [_config(keys[i], queues[i]) for i in pending]
        asked = [replace(lowerings[i], choices=w) for i, w in zip(pending, wanted, strict=True)]
        for i, config, built in zip(pending, wanted, build(asked), strict=True):
            taken, is_own = built.choices.taken.items(), _is_own(keys[i], queues[i])
            is_partly_taken = not taken.isdisjoint(config.items())
            if config.items() <= taken or (is_partly_taken and not is_own):
                kernels[i] = built
                continue
            rejected = queues[i].pop(0)
            if is_own:
                stale.append(rejected)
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
    # One kernel serves all extents, so a record that hurt at any of them is out.
    hurt = [record for record in own if record.verdict == "withdrawn"]
    won = [
        record
        for record in own or fitting
        if record.verdict == "won"
        and record.changed
        and not any(other.choices == record.choices and other.time > record.time for other in hurt)
    ]
    return sorted(won, key=lambda record: (-record.speedup, record.time))


def _is_own(key: str, queue: Sequence[Record]) -> bool:
    return bool(queue) and is_same_kernel(key, queue[0].problem)


def _config(key: str, queue: Sequence[Record]) -> dict[str, str]:
    """A kernel with other extents fixed has its own defaults, and takes what changes it can."""
    if not queue:
        return {}
    return dict(queue[0].choices) if _is_own(key, queue) else queue[0].changes
