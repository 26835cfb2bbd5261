"""Describes the processor that this process runs on."""

from __future__ import annotations

import ctypes
import os
import platform
from collections.abc import Sequence, Set
from dataclasses import replace
from functools import cache
from pathlib import Path

from ..runtime.errors import Error, ReturnCode
from . import portable
from .cpu import Cpu
from .features import AMX, PROBES

# Best first: a portable target, and the features that are worth adding to it.
_LEVELS = {
    "x86_64": (
        (portable.X86_64_V4, ("avx512vbmi", "avx512vnni", *AMX, "avxvnni")),
        (portable.X86_64_V3, ("avxvnni",)),
        (portable.X86_64_V2, ()),
        (portable.X86_64, ()),
    ),
    "aarch64": ((portable.AARCH64, ("fullfp16", "dotprod", "i8mm")),),
}


@cache
def detect_host() -> Cpu:
    architecture = platform.machine()
    if platform.system() != "Linux" or architecture not in _LEVELS:
        raise Error(
            f"this machine is {platform.system()} on {architecture}, but the target 'host' needs "
            f"Linux on {' or '.join(_LEVELS)}; name another target",
            ReturnCode.UNSUPPORTED,
        )
    cpu = best_level(architecture, _cpu_flags())
    caches = _host_caches()
    return replace(
        cpu,
        # An Arm core's name implies a whole architecture version, which cannot be switched off.
        mcpu=_llvm_host_name(cpu.mcpu) if architecture == "x86_64" else cpu.mcpu,
        l1_bytes=caches.get(1, cpu.l1_bytes),
        l2_bytes=caches.get(2, cpu.l2_bytes),
    )


@cache
def host_identity() -> str:
    """Return all that `detect_host` depends on, without the seconds that importing TVM takes."""
    model = sorted(set(_cpu_fields("vendor_id", "cpu family", "model")))
    return ascii((platform.machine(), model, sorted(_cpu_flags()), sorted(_host_caches().items())))


def host_features(cpu: Cpu) -> set[str]:
    """Return all that this machine has, if `cpu` stands for it."""
    flags = _cpu_flags() if cpu.name.split()[0] == "host" else ()
    return {name for name, probe in PROBES[cpu.architecture].items() if probe.flag in flags}


def _host_caches() -> dict[int, int]:
    cores = [Path(f"/sys/devices/system/cpu/cpu{n}") for n in sorted(os.sched_getaffinity(0))]
    return cache_sizes(biggest_core(cores) / "cache")


def biggest_core(folders: Sequence[Path]) -> Path:
    """Of big.LITTLE, the first core is a little one, and the big ones do most of the work."""

    def capacity(folder: Path) -> int:
        file = folder / "cpu_capacity"
        return int(file.read_text()) if file.exists() else 0

    return max(folders, key=capacity)


def best_level(architecture: str, flags: Set[str]) -> Cpu:
    """Return the best target that needs no more than these flags of /proc/cpuinfo."""
    present = {name for name, probe in PROBES[architecture].items() if probe.flag in flags}
    levels = _LEVELS[architecture]
    cpu, extras = next((row for row in levels if present.issuperset(row[0].features)), levels[-1])
    features = (*cpu.features, *(name for name in extras if name in present))
    return replace(cpu, name="host", features=features)


def cache_sizes(directory: Path) -> dict[int, int]:
    """Return the bytes of each level of data cache that a CPU's sysfs folder describes."""
    sizes = {}
    for index in directory.glob("index*"):
        try:
            kind, level, size = ((index / name).read_text() for name in ("type", "level", "size"))
            kilobytes = int(size.strip().removesuffix("K"))
            if kind.strip() != "Instruction" and kilobytes > 0:
                sizes[int(level)] = kilobytes << 10
        except (OSError, ValueError):
            continue  # virtual machines often leave these out
    return sizes


def _cpu_flags() -> set[str]:
    """Return the flags that every core has."""
    cores = [set(value.split()) for _, value in _cpu_fields("flags", "Features")]
    flags = set.intersection(*cores) if cores else set()
    amx = {PROBES["x86_64"][name].flag for name in AMX}
    return flags - amx if flags & amx and not _kernel_grants_amx() else flags


def _kernel_grants_amx() -> bool:
    """A sandbox may list AMX and have no `arch_prctl` by which to ask for it."""
    arch_prctl, supported_state, tile_data = 158, 0x1021, 18
    mask = ctypes.c_uint64()
    ctypes.CDLL(None).syscall(arch_prctl, supported_state, ctypes.byref(mask))
    return bool(mask.value >> tile_data & 1)


def _cpu_fields(*keys: str) -> list[tuple[str, str]]:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return []
    fields = (line.partition(":") for line in lines)
    return [(key.strip(), value) for key, _, value in fields if key.strip() in keys]


def _llvm_host_name(default: str) -> str:
    from tvm.target import codegen  # takes seconds, and the other targets do without it

    name = str(codegen.llvm_get_system_cpu())
    return default if name in ("", "generic") else name
