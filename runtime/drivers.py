"""Which accelerators this machine has.

Run as a script, it prints those of one API, and so imports only Python's own modules.
"""

from __future__ import annotations

import ctypes
import json
import os
import subprocess
import sys
from contextlib import suppress
from ctypes import byref, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import NamedTuple

_NAME_BYTES = 256
_MAX_COUNT = 64  # platforms, and devices of one
_CL_DEVICE_TYPE, _CL_DEVICE_NAME, _CL_ALL_TYPES = 0x1000, 0x102B, 0xFFFFFFFF
_CL_CPU, _CL_GPU = 2, 4
_CUDA_CAPABILITY_MAJOR, _CUDA_CAPABILITY_MINOR = 75, 76
_TIMEOUT_SECONDS = 60
# As in csrc/gpu/opencl.c.
_OPENCL_DRIVERS = ["libOpenCL.so.1", "libOpenCL.so"] + [
    folder + name
    for name in ("libGLES_mali.so", "libhvgr_v200.so", "libEGL_impl.so")
    for folder in ("", "/vendor/lib64/chipsetsdk/")
]


class Accelerator(NamedTuple):
    api: str
    number: int  # the driver's, which `load` takes
    name: str
    kind: str  # "gpu", "cpu" or "other"
    capability: int = 0  # CUDA's, such as 90


@cache
def accelerators() -> tuple[Accelerator, ...]:
    """Ask in another process: a driver starts threads, and would rule out a later fork."""
    found: list[Accelerator] = []
    for api in _LISTS:
        command = [sys.executable, "-I", "-S", __file__, api]
        try:
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_SECONDS
            )
            found += [Accelerator(*row) for row in json.loads(done.stdout.splitlines()[-1])]
        except (OSError, subprocess.TimeoutExpired, ValueError, IndexError):
            continue  # the driver is missing, or broken
    return tuple(found)


def _cuda_devices() -> list[Accelerator]:
    driver, count, found = ctypes.CDLL("libcuda.so.1"), c_int(), []
    if driver.cuInit(0) or driver.cuDeviceGetCount(byref(count)):
        return []
    for number in range(count.value):
        device, major, minor = c_int(), c_int(), c_int()
        name = ctypes.create_string_buffer(_NAME_BYTES)
        driver.cuDeviceGet(byref(device), number)
        driver.cuDeviceGetName(name, _NAME_BYTES - 1, device)
        driver.cuDeviceGetAttribute(byref(major), _CUDA_CAPABILITY_MAJOR, device)
        driver.cuDeviceGetAttribute(byref(minor), _CUDA_CAPABILITY_MINOR, device)
        text = name.value.decode(errors="replace")
        found.append(Accelerator("cuda", number, text, "gpu", 10 * major.value + minor.value))
    return found


def _opencl_driver() -> ctypes.CDLL:
    named = os.environ.get("NNKILN_OPENCL_DRIVER")
    *first, last = [named] if named else _OPENCL_DRIVERS
    for name in first:
        with suppress(OSError):
            return ctypes.CDLL(name)
    return ctypes.CDLL(last)


def _opencl_devices() -> list[Accelerator]:
    """In the order of `list_devices` in csrc/gpu/opencl.c."""
    driver = _opencl_driver()
    platforms, devices, count = (c_void_p * _MAX_COUNT)(), (c_void_p * _MAX_COUNT)(), c_uint32()
    found: list[Accelerator] = []
    if driver.clGetPlatformIDs(_MAX_COUNT, platforms, byref(count)):
        return found
    for platform in map(c_void_p, platforms[: count.value]):
        if driver.clGetDeviceIDs(
            platform, c_uint64(_CL_ALL_TYPES), _MAX_COUNT, devices, byref(count)
        ):
            continue
        for device in map(c_void_p, devices[: count.value]):
            bits, name = c_uint64(), ctypes.create_string_buffer(_NAME_BYTES)
            driver.clGetDeviceInfo(device, _CL_DEVICE_TYPE, c_size_t(8), byref(bits), None)
            driver.clGetDeviceInfo(device, _CL_DEVICE_NAME, c_size_t(_NAME_BYTES - 1), name, None)
            kind = "gpu" if bits.value & _CL_GPU else "cpu" if bits.value & _CL_CPU else "other"
            text = name.value.decode(errors="replace").strip()
            found.append(Accelerator("opencl", len(found), text, kind))
    return found


_LISTS = {"cuda": _cuda_devices, "opencl": _opencl_devices}

if __name__ == "__main__":
    print(json.dumps(_LISTS[sys.argv[1]]()))
