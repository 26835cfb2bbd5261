"""The instruction sets that code may use, and how to tell whether a CPU has each."""

from __future__ import annotations

from typing import NamedTuple


class Probe(NamedTuple):
    """Where a feature shows: in /proc/cpuinfo, and in CPUID or else the auxiliary vector."""

    flag: str
    leaf: int
    subleaf: int
    word: int
    bit: int
    saved_state: int = 0  # the registers that the operating system must save, as bits of XCR0


_EAX, _EBX, _ECX, _EDX = range(4)
_YMM, _ZMM, _TMM = 0x06, 0xE6, 0x6_0000
_EXTENDED = 0x8000_0001
_HWCAP, _HWCAP2 = 16, 26

# A library probes in this order: by leaf, and with xsave before all that have state to save.
X86_64 = {
    "sse2": Probe("sse2", 1, 0, _EDX, 26),
    "sse3": Probe("pni", 1, 0, _ECX, 0),
    "ssse3": Probe("ssse3", 1, 0, _ECX, 9),
    "cx16": Probe("cx16", 1, 0, _ECX, 13),
    "sse4.1": Probe("sse4_1", 1, 0, _ECX, 19),
    "sse4.2": Probe("sse4_2", 1, 0, _ECX, 20),
    "movbe": Probe("movbe", 1, 0, _ECX, 22),
    "popcnt": Probe("popcnt", 1, 0, _ECX, 23),
    "xsave": Probe("xsave", 1, 0, _ECX, 27),
    "avx": Probe("avx", 1, 0, _ECX, 28, _YMM),
    "fma": Probe("fma", 1, 0, _ECX, 12, _YMM),
    "f16c": Probe("f16c", 1, 0, _ECX, 29, _YMM),
    "avx2": Probe("avx2", 7, 0, _EBX, 5, _YMM),
    "bmi": Probe("bmi1", 7, 0, _EBX, 3),
    "bmi2": Probe("bmi2", 7, 0, _EBX, 8),
    "avx512f": Probe("avx512f", 7, 0, _EBX, 16, _ZMM),
    "avx512dq": Probe("avx512dq", 7, 0, _EBX, 17, _ZMM),
    "avx512cd": Probe("avx512cd", 7, 0, _EBX, 28, _ZMM),
    "avx512bw": Probe("avx512bw", 7, 0, _EBX, 30, _ZMM),
    "avx512vl": Probe("avx512vl", 7, 0, _EBX, 31, _ZMM),
    "avx512vbmi": Probe("avx512vbmi", 7, 0, _ECX, 1, _ZMM),
    "avx512vnni": Probe("avx512_vnni", 7, 0, _ECX, 11, _ZMM),
    "amx-tile": Probe("amx_tile", 7, 0, _EDX, 24, _TMM),
    "amx-int8": Probe("amx_int8", 7, 0, _EDX, 25, _TMM),
    "amx-bf16": Probe("amx_bf16", 7, 0, _EDX, 22, _TMM),
    "avxvnni": Probe("avx_vnni", 7, 1, _EAX, 4, _YMM),
    "avx512bf16": Probe("avx512_bf16", 7, 1, _EAX, 5, _ZMM),
    "sahf": Probe("lahf_lm", _EXTENDED, 0, _ECX, 0),
    "lzcnt": Probe("abm", _EXTENDED, 0, _ECX, 5),
}

AARCH64 = {
    "neon": Probe("asimd", _HWCAP, 0, 0, 1),
    "fullfp16": Probe("asimdhp", _HWCAP, 0, 0, 10),
    "dotprod": Probe("asimddp", _HWCAP, 0, 0, 20),
    "i8mm": Probe("i8mm", _HWCAP2, 0, 0, 13),
    "bf16": Probe("bf16", _HWCAP2, 0, 0, 14),
}

ARMV7 = {"neon": Probe("neon", _HWCAP, 0, 0, 12), "vfp4": Probe("vfpv4", _HWCAP, 0, 0, 16)}

# Two leaves that the auxiliary vector lacks; runtime/csrc/features.c has the same numbers.
HWPROBE, _VECTOR_BYTES = 0x1_0000, 0x1_0001

# The length of a vector can be read only once "v" is known to be there.
RISCV64 = {
    **{letter: Probe(letter, _HWCAP, 0, 0, ord(letter) - ord("a")) for letter in "mafdcv"},
    "zvl256b": Probe("zvl256b", _VECTOR_BYTES, 0, 0, 5),
    "zvl512b": Probe("zvl512b", _VECTOR_BYTES, 0, 0, 6),
    "zba": Probe("zba", HWPROBE, 0, 0, 3),
    "zbb": Probe("zbb", HWPROBE, 0, 0, 4),
    "zfh": Probe("zfh", HWPROBE, 0, 0, 27),
    "zvfh": Probe("zvfh", HWPROBE, 0, 0, 30),
}

# Only `precision` uses these, so a library needs one only if it was asked for.
BFLOAT16 = ("avx512bf16", "bf16")
# A library needs these only if it multiplies integers or bfloat16.
AMX = ("amx-tile", "amx-int8", "amx-bf16")
VNNI = ("avx512vnni", "avxvnni")

PROBES = {"x86_64": X86_64, "aarch64": AARCH64, "armv7": ARMV7, "riscv64": RISCV64}

# The rest of what an x86-64 `mcpu` can imply and LLVM can choose without being asked by an
# intrinsic. Kernels gain little from these, so they are switched off rather than probed.
X86_64_UNUSED = (
    *("sse4a", "tbm", "xop", "fma4", "adx", "prfchw", "gfni", "pclmul", "vpclmulqdq", "movrs"),
    *("avxifma", "avxneconvert", "avxvnniint8", "avxvnniint16", "avx10.1", "avx10.2"),
    *("avx512ifma", "avx512vbmi2", "avx512bitalg", "avx512vpopcntdq", "avx512fp16"),
    *("avx512vp2intersect", "egpr", "push2pop2", "ppx", "ndd", "ccmp", "nf", "cf", "zu"),
)
