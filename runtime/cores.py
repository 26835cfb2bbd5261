"""How many cores this process may keep busy."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path


def usable_cores() -> int:
    """Return the size of the affinity mask, or the cgroup's CPU quota if that is less."""
    try:
        membership = Path("/proc/self/cgroup").read_text(errors="surrogateescape")
    except OSError:
        membership = ""
    return min([len(os.sched_getaffinity(0)), *cgroup_quotas(membership, Path("/sys/fs/cgroup"))])


def cgroup_quotas(membership: str, root: Path) -> Iterator[int]:
    """Yield the limit, in cores, of each cgroup that `membership` names and of each above it."""
    for line in membership.splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers:
            top, files = root, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            top, files = root / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        relative = Path(group.lstrip("/"))
        for folder in (relative, *relative.parents):
            try:
                text = " ".join((top / folder / name).read_text() for name in files)
                quota, period = map(int, text.split())
            except (OSError, ValueError):  # "max" means no limit
                continue
            if quota > 0 and period > 0:
                # Rounded down: a thread that is throttled in mid-step stalls the whole run.
                yield max(1, quota // period)
