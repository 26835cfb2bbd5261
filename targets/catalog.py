"""Targets by name."""

from __future__ import annotations

from ..runtime.errors import Error
from . import portable
from .cpu import Cpu
from .host import detect_host

_PORTABLE = {cpu.name: cpu for cpu in portable.NAMED}


def names() -> tuple[str, ...]:
    return ("host", *_PORTABLE)


def resolve(name: str) -> Cpu:
    if name not in names():
        raise Error(f"there is no target {name!r}; choose one of {', '.join(names())}")
    return detect_host() if name == "host" else _PORTABLE[name]
