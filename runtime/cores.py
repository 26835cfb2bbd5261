"""How many cores this process may keep busy."""

from __future__ import annotations

import os

from .cgroups import cpu_quotas


def usable_cores() -> int:
    """Return the size of the affinity mask, or the cgroup's CPU quota if that is less."""
    return min([len(os.sched_getaffinity(0)), *cpu_quotas()])
