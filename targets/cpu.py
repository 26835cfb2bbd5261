"""What schedules, LLVM and the linker need to know about a processor."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Cpu:
    name: str
    triple: str  # LLVM's
    linker_triple: str  # zig's, with the oldest glibc that the library may need
    mcpu: str  # chooses LLVM's instruction timings
    features: tuple[str, ...]  # LLVM's names; a library refuses a CPU that lacks one
    vector_bytes: int
    vector_registers: int
    l1_bytes: int  # data cache of one core
    l2_bytes: int  # of one core

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0]

    @property
    def has_fma(self) -> bool:
        return self.architecture != "x86_64" or "fma" in self.features

    def llvm_options(self) -> dict[str, object]:
        """Return the configuration of the `tvm.target.Target` that generates code for this CPU."""
        return {
            "kind": "llvm",
            "mtriple": self.triple,
            "mcpu": self.mcpu,
            "mattr": [f"+{feature}" for feature in self.features],
        }
