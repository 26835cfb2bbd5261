"""Targets by name."""

from __future__ import annotations

import os
from dataclasses import replace

from ..runtime.errors import Error
from . import gpu, portable
from .cpu import Cpu
from .host import detect_host
from .platforms import PLATFORMS

# Any processor's name may be followed by a platform's. Only the usual pairs are listed.
_PORTABLE = {cpu.name: cpu for cpu in portable.PROCESSORS} | {
    f"{cpu.name}-{platform.name}": platform.target(cpu)
    for cpu in portable.PROCESSORS
    for platform in PLATFORMS.values()
    if cpu.architecture in platform.triples
}
_ACCELERATORS = {"opencl": gpu.opencl, "cuda": gpu.cuda}
# A GPU is often in another machine than the compiler, and little is computed beside it.
_PLAIN_HOSTS = {"x86_64": "x86-64-v2", "aarch64": "aarch64"}


def names() -> tuple[str, ...]:
    return ("host", *(cpu.name for cpu in portable.NAMED), *_ACCELERATORS)


def resolve(name: str) -> gpu.Target:
    """An accelerator's name may be followed by that of its host, as in "opencl+aarch64"."""
    api, plus, host = str(name).partition("+")
    if api not in _ACCELERATORS:
        return resolve_cpu(name)
    cpu = resolve_cpu(host if plus else _PLAIN_HOSTS.get(os.uname().machine, "host"))
    if cpu.levels:  # too little runs on the host to repay several
        cpu = replace(cpu.levels[-1], panel_bytes=0)
    return replace(_ACCELERATORS[api](cpu), name=name)


def resolve_cpu(name: str) -> Cpu:
    if name not in (*names(), *_PORTABLE):
        raise Error(f"there is no target {name!r}; choose one of {', '.join(names())}")
    if name in _ACCELERATORS:
        raise Error(f"{name!r} is an accelerator; choose a CPU, such as 'host'")
    return detect_host() if name == "host" else _PORTABLE[name]


def available() -> list[gpu.Target]:
    found = []
    for name in names():
        try:
            found.append(resolve(name))
        except Error:
            continue  # a machine that is no target itself can still compile for the others
    return found
