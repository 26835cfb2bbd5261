"""What schedules and the library's launcher need to know about an accelerator."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

from .cpu import Cpu


@dataclass(frozen=True)
class Gpu:
    name: str
    api: Literal["cuda", "opencl"]
    host: Cpu  # runs the library, and the operators that have no GPU schedule
    multiprocessors: int  # how many blocks it takes to occupy the device
    block_threads: int  # the most in one block
    shared_bytes: int  # the most for one block
    has_tensor_cores: bool
    has_float64: bool
    has_float16: bool  # as a type for arithmetic; only `nnkiln targets --json` reads it
    architectures: tuple[str, ...] = ()  # CUDA's, oldest first

    @property
    def capabilities(self) -> tuple[int, ...]:
        """Such as 90 for sm_90."""
        return tuple(int(name.removeprefix("sm_")) for name in self.architectures)

    @property
    def max_arguments(self) -> int:
        """Of a kernel, at 8 bytes each. OpenCL promises 1 KB, and CUDA before 12.1 has 4."""
        return 512 if self.api == "cuda" else 128

    @property
    def alignment(self) -> int:
        """Of every buffer. OpenCL devices ask for up to a page at the start of a sub-buffer."""
        return 256 if self.api == "cuda" else 4096


Target: TypeAlias = Cpu | Gpu


def host_of(target: Target) -> Cpu:
    return target.host if isinstance(target, Gpu) else target


def cuda(host: Cpu) -> Gpu:
    """The A100's 108 multiprocessors and the H100's 132 both want about 128 blocks."""
    return Gpu(
        name="cuda",
        api="cuda",
        host=host,
        multiprocessors=128,
        block_threads=1024,
        shared_bytes=48 << 10,
        has_tensor_cores=True,
        has_float64=True,
        has_float16=True,
        # A Jetson Orin, whose host is Arm, runs no other GPU's machine code.
        architectures=("sm_80", *["sm_87"] * (host.architecture == "aarch64"), "sm_90"),
    )


def opencl(host: Cpu) -> Gpu:
    """The limits are the least that common OpenCL 1.2 devices have, those in phones included."""
    return Gpu(
        name="opencl",
        api="opencl",
        host=host,
        multiprocessors=16,
        block_threads=256,
        shared_bytes=32 << 10,
        has_tensor_cores=False,
        has_float64=False,
        has_float16=False,
    )
