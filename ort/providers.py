"""Execution providers, as targets."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from ctypes import CDLL
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

from ..runtime.errors import Error, ReturnCode

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

ProviderOptions: TypeAlias = Sequence[Mapping[str, Any]]
Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]]


@dataclass(frozen=True)
class Provider:
    name: str
    options: Mapping[str, Any]

    @property
    def target(self) -> str:
        return "cuda" if self.name == CUDA else "host"

    @property
    def device(self) -> int | None:
        return int(self.options.get("device_id", 0)) if self.name == CUDA else None


def choose_provider(providers: Providers | None, options: ProviderOptions | None) -> Provider:
    """Take the first that is available. The CPU stands in for another only if it is listed."""
    if isinstance(providers, str):
        raise Error(f"providers is {providers!r}; give a list, such as [{providers!r}]")
    if options and len(options) != len(providers or ()):
        raise Error("provider_options must have one dict for each of providers")
    listed = [
        Provider(entry, options[i] if options else {})
        if isinstance(entry, str)
        else Provider(*entry)
        for i, entry in enumerate(providers or [CPU])
    ]
    for position, provider in enumerate(listed):
        if provider.name == CPU or (provider.name == CUDA and _has_cuda()):
            if skipped := ", ".join(other.name for other in listed[:position]):
                message = f"{skipped} is not available to nnkiln, so {provider.name} is used"
                warnings.warn(message, stacklevel=3)
            return provider
    raise Error(
        f"none of the providers {[provider.name for provider in listed]} is available to nnkiln; "
        f"add one of {get_available_providers()}",
        ReturnCode.UNAVAILABLE_DEVICE,
    )


def get_available_providers() -> list[str]:
    return [CUDA, CPU] if _has_cuda() else [CPU]


def get_all_providers() -> list[str]:
    return [CUDA, CPU]


def get_device() -> str:
    return "GPU" if _has_cuda() else "CPU"


@cache
def _has_cuda() -> bool:
    """Say whether there is a device, and a compiler for it."""
    try:
        CDLL("libcuda.so.1")  # listing the devices takes a process, so most machines stop here
    except OSError:
        return False
    from ..runtime.drivers import accelerators
    from ..toolchain.cuda import find_compiler

    try:
        return any(found.api == "cuda" for found in accelerators()) and bool(find_compiler())
    except Error:
        return False
