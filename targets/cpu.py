"""What schedules, LLVM and the linker need to know about a processor."""

from __future__ import annotations

from dataclasses import dataclass, field

from .features import X86_64, X86_64_UNUSED

# These start one 512-bit multiply-add in a cycle, where others start two.
_HALF_RATE_AVX512 = ("znver4", "cannonlake", "icelake-client", "tigerlake", "rocketlake")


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
    # The C compiler's command, if it is not zig. It is no part of a kernel's cache key.
    cc: tuple[str, ...] = field(default=(), repr=False)
    # If set, every GEMM's panels are this wide, so that several levels can share them.
    panel_bytes: int = 0
    # Those that the library chooses among when it is loaded, best first.
    levels: tuple[Cpu, ...] = field(default=(), repr=False)

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0]

    @property
    def register_bytes(self) -> int:
        """Less than a vector, where SSE runs on data that is laid out for a better level."""
        is_sse = self.architecture == "x86_64" and "avx2" not in self.features
        return 16 if is_sse else self.vector_bytes

    @property
    def pointer_bytes(self) -> int:
        return 4 if self.architecture == "armv7" else 8

    @property
    def is_android(self) -> bool:
        return self.triple.endswith("android")

    @property
    def has_fma(self) -> bool:
        needed = {"x86_64": "fma", "armv7": "vfp4"}.get(self.architecture)
        return needed is None or needed in self.features

    @property
    def converts_float16(self) -> bool:
        """Whether one instruction widens a vector of float16."""
        return "f16c" in self.features or "vfp4" in self.features or self.architecture == "aarch64"

    @property
    def half_types(self) -> tuple[str, ...]:
        """The 16-bit floats that it multiplies."""
        features = {"fullfp16": "float16", "bf16": "bfloat16", "avx512bf16": "bfloat16"}
        return tuple(features[name] for name in self.features if name in features)

    @property
    def vector_passes(self) -> int:
        """How many times as long as usual the arithmetic on a whole register takes."""
        # A virtual machine may give a server with AMX the model number of a desktop.
        is_half_rate = self.mcpu in _HALF_RATE_AVX512 and "amx-tile" not in self.features
        return 2 if self.vector_bytes == 64 and is_half_rate else 1

    @property
    def has_indexed_lanes(self) -> bool:
        """Whether a multiply-add can take one lane of a register as its factor, at no cost."""
        return self.architecture == "aarch64"

    @property
    def has_masks(self) -> bool:
        """Whether a load or store of some lanes, of any type, is as quick as a whole one."""
        return self.vector_bytes == 64 and "avx512bw" in self.features

    @property
    def has_gathers(self) -> bool:
        """Whether one instruction loads 32 or 64 bits for each lane, from anywhere."""
        return "avx2" in self.features

    @property
    def has_slow_gathers(self) -> bool:
        """Whether that instruction takes three times as long as plain loads at a fixed stride."""
        return self.mcpu.startswith("znver")

    @property
    def can_truncate_vectors(self) -> bool:
        """RISC-V has the instructions, but qemu before 8.0, as in Debian 12, dies on them."""
        return "v" not in self.features

    def llvm_options(self) -> dict[str, object]:
        """Return the configuration of the `tvm.target.Target` that generates code for this CPU."""
        attributes = [f"+{feature}" for feature in self.features]
        if self.architecture == "x86_64":
            # `mcpu` implies features that a virtual machine may hide, and that no one would check.
            unwanted = [name for name in (*X86_64, *X86_64_UNUSED) if name not in self.features]
            if self.vector_bytes == 64:
                unwanted.append("prefer-256-bit")
            attributes = [f"-{feature}" for feature in unwanted] + attributes
        abi = {"mabi": "lp64d"} if self.architecture == "riscv64" else {}
        if self.architecture == "armv7":
            abi = {"mfloat-abi": "hard" if self.triple.endswith("hf") else "soft"}
        return {
            "kind": "llvm",
            # LLVM takes the second word for the vendor, and would miss the platform's conventions.
            "mtriple": self.triple.replace("-", "-unknown-", 1),
            "mcpu": self.mcpu,
            "mattr": attributes,
            **abi,
        }
