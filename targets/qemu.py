"""Finds qemu-user, and the C library that a foreign program needs under it."""

from __future__ import annotations

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from ..runtime.errors import Error, ReturnCode


@dataclass(frozen=True)
class _Machine:
    debian: str  # its name in Debian's packages
    glibc: str  # the oldest that zig can link against
    glibc_loader: str
    cpu: str  # qemu's, with every feature that it can emulate
    name: str = ""  # in qemu's and musl's files, if it is not ours
    abi: str = ""  # what follows "gnu" in a triple


_MACHINES = {
    "x86_64": _Machine("amd64", "2.17", "lib64/ld-linux-x86-64.so.2", "max"),
    "aarch64": _Machine("arm64", "2.17", "lib/ld-linux-aarch64.so.1", "max"),
    "armv7": _Machine("armhf", "2.17", "lib/ld-linux-armhf.so.3", "max", "arm", "eabihf"),
    "riscv64": _Machine("riscv64", "2.27", "lib/ld-linux-riscv64-lp64d.so.1", "rv64,v=true"),
}


@dataclass(frozen=True)
class Qemu:
    program: str
    sysroot: Path
    cpu: str
    linker_triple: str  # of programs that can run there

    @property
    def command(self) -> list[str]:
        return [
            str(Path(self.program).absolute()),
            "-L",
            str(self.sysroot.absolute()),
            "-cpu",
            self.cpu,
        ]


def find_qemu(architecture: str, is_musl: bool = False, vector_bits: int = 128) -> Qemu:
    """qemu's own variables come first: QEMU_LD_PREFIX for the sysroot, and QEMU_CPU."""
    machine = _MACHINES.get(architecture)
    if machine is None:
        raise Error(f"there is no way to emulate {architecture}", ReturnCode.UNSUPPORTED)
    short = machine.name or architecture
    name = f"qemu-{short}"
    program = shutil.which(name) or shutil.which(f"{name}-static")
    # OpenHarmony's 32-bit Arm has the calling convention of Debian's armel.
    system = f"{short}-linux-" + (
        f"musl{machine.abi.removesuffix('hf')}" if is_musl else f"gnu{machine.abi}"
    )
    loader = f"lib/ld-musl-{short}.so.1" if is_musl else machine.glibc_loader
    # As Debian and Arch have it, as Fedora does, and with Debian's multiarch.
    roots = [os.environ.get("QEMU_LD_PREFIX"), f"/usr/{system}", f"/usr/{system}/sys-root", "/"]
    sysroot = next((Path(root) for root in roots if root and Path(root, loader).exists()), None)
    if program is None or sysroot is None:
        debian = machine.debian.replace("armhf", "armel") if is_musl else machine.debian
        libc = f"musl:{debian}" if is_musl else f"libc6-{debian}-cross"
        missing = {name: "qemu-user"} if program is None else {}
        if sysroot is None:
            missing[f"its C library (/{loader} in /usr/{system}, or in $QEMU_LD_PREFIX)"] = libc
        install = f"apt install {' '.join(missing.values())}"
        if is_musl and sysroot is None:
            install = f"dpkg --add-architecture {debian} && apt update && {install}"
        raise Error(
            f"running code for {architecture} on {os.uname().machine} needs "
            f"{' and '.join(missing)}; on Debian or Ubuntu: {install}",
            ReturnCode.UNSUPPORTED,
        )
    vectors = f",vlen={vector_bits},vext_spec=v1.0" if architecture == "riscv64" else ""
    cpu = os.environ.get("QEMU_CPU") or machine.cpu + vectors
    return Qemu(program, sysroot, cpu, system if is_musl else f"{system}.{machine.glibc}")
