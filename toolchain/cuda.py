"""Compiles CUDA C, with nvcc if there is one, or else with NVRTC from the extra `cuda`."""

from __future__ import annotations

import ctypes
import os
import re
import shutil
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from ..runtime.errors import Error, InternalError, ReturnCode
from .folders import temporary_root, work_folder
from .process import ending, raise_shortage, run_tool

# The defaults, spelled out: nothing approximate, and no subnormal number flushed to zero.
# Schedules write their own FMAs; a model's multiply and add round twice, as on a CPU.
_OPTIONS = ("--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true", "-w")


@dataclass(frozen=True)
class Compiled:
    """A cubin for each architecture, and PTX for the oldest, which later GPUs can compile."""

    cubins: tuple[bytes, ...]
    ptx: bytes


class Nvcc:
    def __init__(self, program: str) -> None:
        self._program = program
        self.version = self._run(["--version"], None)

    def compile(self, source: str, architectures: Sequence[str]) -> Compiled:
        """Parse once: that, with the headers that nvcc always includes, is most of the time."""
        with work_folder(_plain_folder()) as folder:
            Path(folder, "kernels.cu").write_text(source)
            self._run([*_OPTIONS, "-ptx", f"-arch={architectures[0]}", "kernels.cu"], folder)
            for name in architectures:
                self._run(["-w", "-cubin", f"-arch={name}", "kernels.ptx", "-o", name], folder)
            cubins = tuple(Path(folder, name).read_bytes() for name in architectures)
            return Compiled(cubins, Path(folder, "kernels.ptx").read_bytes())

    def _run(self, arguments: Sequence[str], folder: Path | None) -> str:
        # NVCC_APPEND_FLAGS and its like could bring in fast math.
        environment = {k: v for k, v in os.environ.items() if not k.endswith("_FLAGS")}
        try:
            done = run_tool([self._program, *arguments], folder, {**environment, "TMPDIR": "."})
        except OSError as error:
            raise Error(
                f"cannot run {self._program}: {error.strerror}", ReturnCode.FAILED
            ) from None
        if done.returncode == 0:
            return done.stdout
        if folder:
            raise_shortage(done, folder)
        report = f"{self._program} ended with {ending(done.returncode)}:\n{done.stderr}"
        if "kernels.cu(" in report or "kernels.ptx, line" in report:
            raise InternalError(report)
        raise Error(f"{report}\nRepair it, or set NNKILN_NVCC=none to use NVRTC", ReturnCode.FAILED)


def _plain_folder() -> Path:
    """nvcc runs its own steps through a shell, which it tells the real path of its folder."""
    for folder in (temporary_root(), Path("/tmp"), Path("/var/tmp"), Path("/dev/shm")):
        real = folder.resolve()
        if re.fullmatch(r"[\w/.+-]+", str(real), re.ASCII) and os.access(real, os.W_OK):
            return real
    raise Error(
        f"nvcc cannot work in {temporary_root()}; set TMPDIR to a folder whose path has only "
        "letters, digits and / . _ + -, or set NNKILN_NVCC=none to use NVRTC",
        ReturnCode.INVALID_PATH,
    )


class Nvrtc:
    def __init__(self, path: Path) -> None:
        try:
            # NVRTC opens this one by name, and its folder is on no search path.
            for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
                ctypes.CDLL(str(builtins))
            self._library = ctypes.CDLL(str(path))
        except OSError as error:
            raise Error(f"cannot load NVRTC: {error}", ReturnCode.FAILED) from None
        major, minor = c_int(), c_int()
        self._library.nvrtcVersion(byref(major), byref(minor))
        self.version = f"NVRTC {major.value}.{minor.value}"

    def compile(self, source: str, architectures: Sequence[str]) -> Compiled:
        results = [self._compile_for(source, name) for name in architectures]
        return Compiled(tuple(cubin for cubin, _ in results), results[0][1].rstrip(b"\0"))

    def _compile_for(self, source: str, architecture: str) -> tuple[bytes, bytes]:
        library, program = self._library, c_void_p()
        options = [option.encode() for option in (*_OPTIONS, f"-arch={architecture}")]
        status = library.nvrtcCreateProgram(
            byref(program), source.encode(), b"kernels.cu", 0, None, None
        )
        if status:
            raise InternalError(f"NVRTC refused a program with status {status}")
        try:
            array = (c_char_p * len(options))(*options)
            if status := library.nvrtcCompileProgram(program, len(options), array):
                log = self._read(program, "ProgramLog").decode(errors="replace").strip("\0\n")
                raise InternalError(f"NVRTC ended with status {status}:\n{log}")
            return self._read(program, "CUBIN"), self._read(program, "PTX")
        finally:
            library.nvrtcDestroyProgram(byref(program))

    def _read(self, program: c_void_p, part: str) -> bytes:
        size = c_size_t()
        status = self._library[f"nvrtcGet{part}Size"](program, byref(size))
        content = ctypes.create_string_buffer(size.value)
        if status or self._library[f"nvrtcGet{part}"](program, content):
            raise InternalError(f"NVRTC did not give its {part}")
        return content.raw


def find_compiler() -> Nvcc | Nvrtc:
    """`NNKILN_NVCC` names the nvcc to use, or is "none"."""
    named = os.environ.get("NNKILN_NVCC")
    if named == "none":
        return _compiler(None)
    program = shutil.which(named or "nvcc")
    if named and not program:
        message = f"NNKILN_NVCC is {named!r}, which is no program; give nvcc's path, or 'none'"
        raise Error(message, ReturnCode.INVALID_PATH)
    return _compiler(program and str(Path(program).absolute()))


@cache
def _compiler(nvcc: str | None) -> Nvcc | Nvrtc:
    if nvcc:
        return Nvcc(nvcc)
    spec = find_spec("nvidia")
    for folder in spec.submodule_search_locations or () if spec else ():
        # The oldest, since a driver runs no code from a later major version of CUDA.
        if found := sorted(Path(folder).glob("*/lib/libnvrtc.so.1[2-9]"), key=lambda p: p.name):
            return Nvrtc(found[0])
    message = "the target 'cuda' needs nvcc on PATH, or else NVRTC: pip install 'nnkiln[cuda]'"
    raise Error(message, ReturnCode.UNSUPPORTED)
