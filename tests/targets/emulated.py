"""Runs libraries under qemu, or skips the test and says what to install."""

from dataclasses import replace
from pathlib import Path

import pytest

import nnkiln
from nnkiln.targets.catalog import resolve
from nnkiln.targets.emulation import EmulatedNetwork
from nnkiln.targets.qemu import find_qemu

MUSL = Path(__file__).parents[2] / "build" / "musl"  # from .ci/musl_sysroot


def rv64(vector_bits):
    return f"rv64,v=true,vlen={vector_bits},vext_spec=v1.0"


# For each target, qemu's processors: the least that must run it comes first.
PROCESSORS = {
    "aarch64": ["cortex-a53"],
    "aarch64-dotprod": ["cortex-a76"],
    "aarch64-i8mm": ["max"],
    "aarch64-ohos": ["cortex-a53"],
    "armv7": ["cortex-a7"],
    "armv7-ohos": ["cortex-a7"],
    "x86-64": ["Nehalem", "Haswell"],
    "x86-64-ohos": ["Nehalem"],
    "riscv64-v": [rv64(128), rv64(256)],
    "x86-64-v2": ["Nehalem"],
}


def require_qemu(target, monkeypatch):
    cpu = resolve(target)
    is_musl = "musl" in cpu.linker_triple
    if is_musl and MUSL.is_dir():
        monkeypatch.setenv("QEMU_LD_PREFIX", str(MUSL))
    try:
        find_qemu(cpu.architecture, is_musl)
    except nnkiln.Error as error:
        pytest.skip(str(error))


def emulate(path, inputs, processor):
    network = EmulatedNetwork(path, threads=2)
    network.qemu = replace(network.qemu, cpu=processor)
    return network.run(inputs)
