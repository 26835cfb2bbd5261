"""The cores and memory that this process may use. csrc/resource_limits.c has the same rules."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def cpu_quotas() -> Iterator[int]:
    """Yield each limit in cores."""
    for numbers in _limits("cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        # Rounded down: a thread that is throttled in mid-step stalls the whole run.
        yield max(1, numbers[0] // numbers[-1])


def memory_limits() -> Iterator[int]:
    """Yield each limit in bytes."""
    for numbers in _limits("memory", ["memory.max"], ["memory.limit_in_bytes"]):
        yield numbers[0]


def _limits(controller: str, unified: Sequence[str], legacy: Sequence[str]) -> Iterator[list[int]]:
    """Yield the numbers in these files, for this process's group and for each above it."""
    try:
        membership = MEMBERSHIP.read_text(errors="surrogateescape")
    except OSError:
        return
    for line in membership.splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers:
            top, files = ROOT, unified
        elif controller in controllers.split(","):
            top, files = ROOT / controller, legacy
        else:
            continue
        relative = Path(group.lstrip("/"))
        for folder in (relative, *relative.parents):
            try:
                text = " ".join((top / folder / name).read_text() for name in files)
                numbers = [int(word) for word in text.split()]
            except (OSError, ValueError):  # "max" means no limit
                continue
            if numbers and min(numbers) > 0:
                yield numbers


def usable_cores() -> int:
    """Return the size of the affinity mask, or the cgroup's CPU quota if that is less."""
    return min([len(os.sched_getaffinity(0)), *cpu_quotas()])
