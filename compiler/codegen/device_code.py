"""Joins the sources of GPU kernels into translation units, in the forms that a driver loads."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from ...runtime.errors import InternalError
from ...runtime.resource_limits import usable_cores
from ...targets.gpu import Gpu
from ...toolchain import cuda
from . import build_cache

# nvcc takes about as long to start as to compile this much, and the driver loads each unit apart.
_UNIT_CHARACTERS = 60_000
_MAX_UNITS = 8
_KERNEL = re.compile(r"__global__ void (?:__launch_bounds__\(.*?\) )?(\w+)\(")


@dataclass(frozen=True)
class Image:
    """One form of a unit: machine code, or text that the driver compiles."""

    unit: int
    capability: int  # CUDA's, such as 90; 0 for OpenCL
    is_text: bool
    content: bytes


@dataclass(frozen=True)
class DeviceCode:
    """Each unit's machine code comes oldest first."""

    images: tuple[Image, ...]
    units: Mapping[str, int]  # by kernel


NO_CODE = DeviceCode((), {})


def build_device_code(sources: Mapping[str, str], preamble: str, gpu: Gpu) -> DeviceCode:
    """`sources` has, by kernel, a text that defines it. Several kernels may share a text."""
    texts = list(dict.fromkeys(sources.values()))
    units = _divided(texts) if gpu.api == "cuda" else dict.fromkeys(texts, 0)
    joined = [
        "\n".join([preamble, *(text for text in texts if units[text] == unit)])
        for unit in sorted(set(units.values()))
    ]
    if gpu.api == "cuda":
        images = _cuda_images(joined, gpu)
    else:
        images = [
            Image(unit, capability=0, is_text=True, content=text.encode())
            for unit, text in enumerate(joined)
        ]
    return DeviceCode(tuple(images), {kernel: units[text] for kernel, text in sources.items()})


def _divided(texts: Sequence[str]) -> dict[str, int]:
    """Even out the units. Their number is not that of the cores, so any machine builds the same."""
    share = max([_UNIT_CHARACTERS, *map(len, texts)])
    count = min(sum(map(len, texts)) // share + 1, _MAX_UNITS)
    sizes, units = [0] * count, {}
    for text in sorted(texts, key=len, reverse=True):
        units[text] = sizes.index(min(sizes))
        sizes[units[text]] += len(text)
    return units


def _cuda_images(units: Sequence[str], gpu: Gpu) -> list[Image]:
    compiler, architectures = cuda.find_compiler(), gpu.architectures
    recipe = repr((compiler.version, architectures, Path(cuda.__file__).read_bytes()))

    def build(source: str) -> cuda.Compiled:
        key = hashlib.sha256((recipe + source).encode()).hexdigest()
        compiled: cuda.Compiled | None = build_cache.load(key)
        if compiled is None:
            try:
                compiled = compiler.compile(source, architectures)
            except InternalError as error:
                kernels = ", ".join(_kernels_at_fault(source, error.args[0]))
                raise InternalError(f"failed to compile {kernels}: {error.args[0]}") from error
            build_cache.save(key, compiled)
        return compiled

    capabilities, images = gpu.capabilities, []
    with ThreadPoolExecutor(usable_cores()) as pool:
        for unit, compiled in enumerate(pool.map(build, units)):
            cubins = zip(capabilities, compiled.cubins, strict=True)
            for capability, cubin in cubins:
                images.append(Image(unit, capability, is_text=False, content=cubin))
            images.append(Image(unit, capabilities[0], is_text=True, content=compiled.ptx))
    return images


def _kernels_at_fault(source: str, report: str) -> list[str]:
    """Return those that hold the lines or have the names in a report, or else all in the unit."""
    lines, kernels = source.split("\n"), dict.fromkeys(_KERNEL.findall(source))
    found = [name for name in kernels if name in report]
    for number in re.findall(r"kernels\.cu\((\d+)\)", report):
        found += _KERNEL.findall("\n".join(lines[: int(number)]))[-1:]
    return list(dict.fromkeys(found) or kernels)
