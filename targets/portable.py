"""Targets that stand for a whole class of processors. Their caches are the class's usual least."""

from __future__ import annotations

from dataclasses import replace

from .cpu import Cpu
from .platforms import ANDROID, OPENHARMONY

X86_64 = Cpu(
    name="x86-64",
    triple="x86_64-linux-gnu",
    linker_triple="x86_64-linux-gnu.2.17",
    mcpu="x86-64",
    features=("sse2",),
    vector_bytes=16,
    vector_registers=16,
    l1_bytes=32 << 10,
    l2_bytes=256 << 10,
)
X86_64_V2 = replace(
    X86_64,
    name="x86-64-v2",
    mcpu="x86-64-v2",
    features=(*X86_64.features, "sse3", "ssse3", "sse4.1", "sse4.2", "popcnt", "cx16", "sahf"),
)
X86_64_V3 = replace(
    X86_64_V2,
    name="x86-64-v3",
    mcpu="x86-64-v3",
    features=(
        *X86_64_V2.features,
        *("xsave", "avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"),
    ),
    vector_bytes=32,
)
X86_64_V4 = replace(
    X86_64_V3,
    name="x86-64-v4",
    mcpu="x86-64-v4",
    features=(*X86_64_V3.features, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"),
    vector_bytes=64,
    vector_registers=32,
    l2_bytes=1 << 20,
)
# A cache line is a whole number of vectors at every level, and the best width for AVX2.
_LEVELS = tuple(
    replace(cpu, name=cpu.name + "-vnni" * len(more), features=cpu.features + more, panel_bytes=64)
    for cpu, more in (
        *((X86_64_V4, ("avx512vnni",)), (X86_64_V4, ())),
        *((X86_64_V3, ("avxvnni",)), (X86_64_V3, ())),
        (X86_64_V2, ()),
    )
)
# The graph, the algorithms and the packing of the weights are those of the commonest level.
EVERY_X86_64 = replace(X86_64_V3, name="x86-64", panel_bytes=64, levels=_LEVELS)
AARCH64 = Cpu(
    name="aarch64",
    triple="aarch64-linux-gnu",
    linker_triple="aarch64-linux-gnu.2.17",
    mcpu="generic",
    features=("neon",),
    vector_bytes=16,
    vector_registers=32,
    l1_bytes=32 << 10,
    l2_bytes=256 << 10,
)
# Armv8.2 as it is sold: Cortex-A55 and A75 on, Neoverse, Apple.
AARCH64_DOTPROD = replace(AARCH64, name="aarch64-dotprod", features=("neon", "fullfp16", "dotprod"))
# Cortex-A510 and A710 on, Neoverse V1 and N2, Apple's M2.
AARCH64_I8MM = replace(AARCH64, name="aarch64-i8mm", features=(*AARCH64_DOTPROD.features, "i8mm"))
# Cortex-A7 and A15 on. The A8 and A9 lack vfp4, which brings fused multiply-adds.
ARMV7 = Cpu(
    name="armv7",
    triple="armv7-linux-gnueabihf",
    linker_triple="arm-linux-gnueabihf.2.17",
    mcpu="generic",
    features=("neon", "vfp4"),
    vector_bytes=16,
    vector_registers=16,
    l1_bytes=32 << 10,
    l2_bytes=128 << 10,
)
# Vectors of 128 bits, the least that the V extension allows, run on every longer unit too.
RISCV64_V = Cpu(
    name="riscv64-v",
    triple="riscv64-linux-gnu",
    linker_triple="riscv64-linux-gnu.2.27",
    mcpu="generic-rv64",
    features=("m", "a", "f", "d", "c", "v"),
    vector_bytes=16,
    vector_registers=32,
    l1_bytes=32 << 10,
    l2_bytes=256 << 10,
)

# Each is a target for Linux with glibc as it stands.
PROCESSORS = (
    *(EVERY_X86_64, X86_64_V2, X86_64_V3, X86_64_V4),
    *(AARCH64, AARCH64_DOTPROD, AARCH64_I8MM, ARMV7, RISCV64_V),
)
NAMED = (
    *PROCESSORS,
    *map(OPENHARMONY.target, (AARCH64, ARMV7, EVERY_X86_64)),
    ANDROID.target(AARCH64),
)
