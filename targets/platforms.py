"""Operating systems, each with its C library and calling conventions. A processor runs any."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from .cpu import Cpu


@dataclass(frozen=True)
class Platform:
    name: str
    triples: Mapping[str, tuple[str, str]]  # by architecture: LLVM's, and the linker's

    def target(self, processor: Cpu) -> Cpu:
        triple, linker_triple = self.triples[processor.architecture]
        return replace(
            processor,
            name=f"{processor.name}-{self.name}",
            triple=triple,
            linker_triple=linker_triple,
            levels=tuple(
                replace(level, triple=triple, linker_triple=linker_triple)
                for level in processor.levels
            ),
        )


# Its C library is a musl. zig has no other, and `cc` can name the SDK's clang.
# On 32-bit Arm it passes floats in integer registers.
OPENHARMONY = Platform(
    "ohos",
    {
        "aarch64": ("aarch64-linux-ohos", "aarch64-linux-musl"),
        "armv7": ("armv7-linux-ohos", "arm-linux-musleabi"),
        "x86_64": ("x86_64-linux-ohos", "x86_64-linux-musl"),
    },
)
# Only the NDK has bionic. API level 24, Android 7, is the oldest whose libc has all that we call.
ANDROID = Platform("android", {"aarch64": ("aarch64-linux-android", "aarch64-linux-android24")})

PLATFORMS = {platform.name: platform for platform in (OPENHARMONY, ANDROID)}
