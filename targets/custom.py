"""A CPU that the user describes: a target, changed by `mcpu` and `mattr`."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence, Set
from dataclasses import replace
from functools import cache

from ..runtime.errors import Error, ReturnCode
from . import portable
from .cpu import Cpu
from .features import BFLOAT16, HWPROBE, PROBES
from .gpu import Gpu, Target, host_of
from .host import host_features

# The least of each architecture, and the features without which no kernel can be built for it.
_BASELINES = {
    "x86_64": (portable.X86_64, ("sse2",)),
    "aarch64": (portable.AARCH64, ("neon",)),
    "armv7": (portable.ARMV7, ("neon",)),
    "riscv64": (portable.RISCV64_V, ("m", "a", "f", "d", "c")),
}
# Widest first: the features that a vector of this many bytes needs, and how many registers it has.
_VECTORS: tuple[tuple[set[str], int, int], ...] = (
    ({"avx512f", "avx512bw", "avx512dq", "avx512vl"}, 64, 32),
    ({"avx2"}, 32, 16),
    ({"zvl512b"}, 64, 32),
    ({"zvl256b"}, 32, 32),
    ({"neon"}, 16, 32),
    ({"v"}, 16, 32),
    (set(), 16, 16),
)


def customize_target(
    target: Target, mcpu: str | None, mattr: str | Sequence[str] | None, cc: tuple[str, ...] = ()
) -> Target:
    """As `customize`, with a C compiler's command. Of an accelerator it changes the host."""
    cpu = replace(customize(host_of(target), mcpu, mattr), cc=cc)
    return replace(target, host=cpu) if isinstance(target, Gpu) else cpu


def customize(cpu: Cpu, mcpu: str | None = None, mattr: str | Sequence[str] | None = None) -> Cpu:
    """Give a target the features of the processor `mcpu`, changed by `mattr`.

    Of the features that LLVM knows, only those that a library can check for are used.
    """
    changes = _changes(cpu, mattr)
    if mcpu is None and not changes:
        return cpu
    if cpu.levels:
        raise Error(
            f"the target {cpu.name!r} chooses its features when it is loaded; to name a processor "
            f"or features, start from one level, such as {cpu.levels[-1].name!r}"
        )
    if mcpu is not None:
        _check_processor(cpu, mcpu)
    features = _features(cpu, mcpu, changes)
    size, registers = next(row[1:] for row in _VECTORS if row[0] <= set(features))
    return replace(
        cpu,
        name=" ".join([cpu.name, *filter(None, [mcpu]), *changes]),
        # Elsewhere a core's name implies instructions that can be neither switched off nor checked.
        mcpu=mcpu if mcpu and cpu.architecture == "x86_64" else cpu.mcpu,
        features=features,
        vector_bytes=size,
        vector_registers=cpu.vector_registers if cpu.architecture == "armv7" else registers,
    )


def with_bfloat16(cpu: Cpu, mcpu: str | None, mattr: str | Sequence[str] | None) -> Cpu:
    """Add the instructions for bfloat16, if the host or the processor `mcpu` has them."""
    present = _llvm_features(cpu.triple, mcpu) if mcpu else host_features(cpu)
    removed = {change[1:] for change in _changes(cpu, mattr) if change[0] == "-"}
    usable = "bf16" if cpu.architecture == "aarch64" else cpu.vector_bytes == 64 and "avx512bf16"
    if not usable or usable not in present or usable in (*removed, *cpu.features):
        return cpu
    return replace(cpu, features=(*cpu.features, usable))


def _features(cpu: Cpu, mcpu: str | None, changes: Sequence[str]) -> tuple[str, ...]:
    (baseline, required), probes = _BASELINES[cpu.architecture], PROBES[cpu.architecture]
    start: Iterable[str] = cpu.features
    if mcpu is not None:
        # Many RISC-V boards have a kernel too old to report the rest, so those must be asked for.
        implied = _llvm_features(cpu.triple, mcpu)
        start = [name for name in probes if name in implied and probes[name].leaf != HWPROBE]
        start = [name for name in start if name not in BFLOAT16]
    attributes = (*(f"+{name}" for name in start), *changes)
    found = _llvm_features(cpu.triple, baseline.mcpu, attributes)
    if missing := [name for name in required if name not in found]:
        message = f"every {cpu.architecture} library needs {', '.join(missing)}; do not remove it"
        raise Error(message, ReturnCode.UNSUPPORTED)
    if "avx" in found:
        found = {*found, "xsave"}  # the check for AVX uses it
    return tuple(name for name in probes if name in found)


def _check_processor(cpu: Cpu, mcpu: object) -> None:
    known = _processors(cpu.architecture)
    if not isinstance(mcpu, str):
        raise Error(f"mcpu is {mcpu!r}; give a processor's name, such as {known[0]!r}")
    if mcpu in known:
        return
    for architecture, (other, _) in _BASELINES.items():
        if mcpu in _processors(architecture):
            raise Error(_elsewhere(f"the processor {mcpu!r}", other, cpu))
    raise Error(f"LLVM knows no {cpu.architecture} processor {mcpu!r}; {_choices(mcpu, known)}")


def _changes(cpu: Cpu, mattr: str | Sequence[str] | None) -> list[str]:
    """Return each feature of `mattr` with its sign."""
    parts = [mattr] if isinstance(mattr, str) else () if mattr is None else mattr
    if not isinstance(parts, Sequence) or not all(isinstance(part, str) for part in parts):
        raise Error(f"mattr is {mattr!r}; give features with signs, such as '+dotprod,-fullfp16'")
    words = [word for part in parts for word in part.replace(",", " ").split()]
    changes = [word if word[0] in "+-" else f"+{word}" for word in words]
    for name in (change[1:] for change in changes):
        if name in _known_features(cpu.architecture):
            continue
        for architecture, (other, _) in _BASELINES.items():
            if name in PROBES[architecture]:
                raise Error(_elsewhere(f"the feature {name!r}", other, cpu))
        choices = _choices(name, list(PROBES[cpu.architecture]))
        raise Error(f"LLVM knows no {cpu.architecture} feature {name!r}; {choices}")
    return changes


def _elsewhere(subject: str, other: Cpu, cpu: Cpu) -> str:
    example = portable.X86_64_V2 if other is portable.X86_64 else other
    return (
        f"{subject} is for {other.architecture}, but the target {cpu.name!r} is "
        f"{cpu.architecture}; choose a target such as {example.name!r}"
    )


def _choices(name: str, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(name, known)
    return f"did you mean {' or '.join(close)}?" if close else f"choose from {', '.join(known)}"


@cache
def _processors(architecture: str) -> tuple[str, ...]:
    """LLVM lists 32-bit processors too, and ends the process if asked for 64-bit code for one."""
    import tvm

    cpu = _BASELINES[architecture][0]
    listed = tvm.target.codegen.llvm_get_cpu_archlist(tvm.target.Target(cpu.llvm_options()))
    names = [*map(str, listed)]
    if architecture == "aarch64":
        return (*names, "apple-m1", "apple-m2", "apple-m3")  # aliases, which the list leaves out
    needed = {"aclass" if architecture == "armv7" else "64bit", *_BASELINES[architecture][1]}
    return tuple(name for name in names if needed <= _llvm_features(cpu.triple, name))


@cache
def _known_features(architecture: str) -> Set[str]:
    triple = _BASELINES[architecture][0].triple
    implied = (_llvm_features(triple, name) for name in _processors(architecture))
    return set(PROBES[architecture]).union(*implied)


def _llvm_features(triple: str, mcpu: str, attributes: Sequence[str] = ()) -> Set[str]:
    import tvm  # takes seconds, and the plain targets do without it

    options = {"kind": "llvm", "mtriple": triple, "mcpu": mcpu, "mattr": list(attributes)}
    return set(map(str, tvm.target.codegen.llvm_get_cpu_features(tvm.target.Target(options))))
