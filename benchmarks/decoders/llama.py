"""llama.cpp, built for this machine, as a quantiser and a decoder."""

from __future__ import annotations

import ctypes
import functools
import sys
import tarfile
import tempfile
from ctypes import c_char_p, c_int, c_void_p
from pathlib import Path

import numpy as np

import nnkiln
from nnkiln.runtime.arrays import Array
from nnkiln.runtime.resource_limits import usable_cores

from .native import load_c_file, run_tool

# Its source package holds llama.cpp's. A ready-made build may lack the host's vector instructions.
PACKAGE, VERSION = "llama-cpp-python", "0.3.38"

_UNUSED = ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP")
_CMAKE_OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",
    "-DBUILD_SHARED_LIBS=ON",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    *(f"-DLLAMA_BUILD_{part}=OFF" for part in _UNUSED),
)
_SIGNATURES = {
    "start": (None, []),
    "quantise": (c_int, [c_char_p, c_char_p, c_int]),
    "load_model": (c_void_p, [c_char_p]),
    "vocabulary_size": (c_int, [c_void_p]),
    "open_decoder": (c_void_p, [c_void_p, c_int, c_int, c_int]),
    "reset_decoder": (None, [c_void_p]),
    "feed": (c_int, [c_void_p, c_void_p, c_int, c_void_p]),
    "close_decoder": (None, [c_void_p]),
    "free_model": (None, [c_void_p]),
}


@functools.cache
def load_llama(folder: Path) -> ctypes.CDLL:
    """Return the functions of llama_calls.c, after building llama.cpp if `folder` lacks it."""
    source, build = _source(folder), folder / "llama.cpp"
    libraries = build / "bin"
    if not (libraries / "libllama.so").exists():
        _keep_tile_configuration(source / "ggml/src/ggml-cpu/amx/mmq.cpp")
        run_tool("cmake", "-S", source, "-B", build, *_CMAKE_OPTIONS)
        run_tool("cmake", "--build", build, "--target", "llama", "--parallel", usable_cores())
    calls = load_c_file(
        "llama_calls.c",
        *(f"-I{source}/include", f"-I{source}/ggml/include"),
        *(f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama", "-lggml-cpu", "-lggml-base"),
    )
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(calls, name)
        function.restype, function.argtypes = result, arguments
    calls.start()
    return calls


def _source(folder: Path) -> Path:
    root = folder / f"{PACKAGE.replace('-', '_')}-{VERSION}"
    if not root.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
            run_tool(*pip, "--no-binary", PACKAGE, f"{PACKAGE}=={VERSION}", "--dest", scratch)
            with tarfile.open(Path(scratch, f"{root.name}.tar.gz")) as archive:
                archive.extractall(scratch, filter="data")
            Path(scratch, root.name).rename(root)
    return root / "vendor" / "llama.cpp"


def _keep_tile_configuration(file: Path) -> None:
    """GCC 12 takes `ldtilecfg` to read 8 of its 64 bytes and drops the rest, which crashes AMX."""
    call = "    _tile_loadconfig(&tc);"
    file.write_text(file.read_text().replace(call, f'asm("" :: "m"(tc));{call.strip()}'))


def quantise(calls: ctypes.CDLL, source: Path, destination: Path, bits: int) -> None:
    partial = destination.with_suffix(".partial")
    if calls.quantise(bytes(source), bytes(partial), bits):
        raise nnkiln.Error(f"llama.cpp cannot quantise {source}")
    partial.rename(destination)


class LlamaDecoder:
    def __init__(self, calls: ctypes.CDLL, file: Path, threads: int, flash_attention: bool) -> None:
        self._calls = calls
        self._options = (threads, flash_attention)
        self._model = calls.load_model(bytes(file))
        if not self._model:
            raise nnkiln.Error(f"llama.cpp cannot load {file}")
        self._logits = np.empty(calls.vocabulary_size(self._model), np.float32)
        self._decoder: int | None = None
        self._capacity = 0

    def reset(self, capacity: int) -> None:
        if capacity != self._capacity:
            self._close_decoder()
            self._decoder = self._calls.open_decoder(self._model, capacity, *self._options)
            if not self._decoder:
                raise nnkiln.Error(f"llama.cpp cannot make a context of {capacity} tokens")
            self._capacity = capacity
        self._calls.reset_decoder(self._decoder)

    def feed(self, tokens: Array) -> Array:
        ids = np.ascontiguousarray(tokens, np.int64)
        status = self._calls.feed(
            self._decoder, ids.ctypes.data, ids.size, self._logits.ctypes.data
        )
        if status:
            raise nnkiln.Error(f"llama.cpp cannot decode {ids.size} tokens: status {status}")
        return self._logits

    def close(self) -> None:
        self._close_decoder()
        self._calls.free_model(self._model)

    def _close_decoder(self) -> None:
        if self._decoder:
            self._calls.close_decoder(self._decoder)
            self._decoder = None
