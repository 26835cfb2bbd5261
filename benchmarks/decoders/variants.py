"""The ways to run SmolLM2 that are compared: an engine, a file and its options."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from .decoder import Decoder
from .engines import SessionDecoder, SharedBufferDecoder
from .files import Files
from .llama import LlamaDecoder, load_llama

BITS = (4, 8, 16, 32)
EXPORTS = {"genai": "genai_fp32/model.onnx", "plain": "plain.onnx"}  # the float32 files

_WEIGHTS = {4: "int4", 8: "int8", 16: "float16"}
_GGUF = {4: "q4_0.gguf", 8: "q8_0.gguf", 16: "f16.gguf"}
# The builder does not support float16 on a CPU, and ONNX Runtime fails on the file that it writes.
_GENAI = {4: "genai_int4", 8: "genai_int8", 32: "genai_fp32"}


@dataclass(frozen=True)
class Variant:
    engine: str
    bits: int
    file: str
    options: dict[str, Any] = field(default_factory=dict, hash=False)

    @property
    def ours(self) -> bool:
        return self.engine == "nnkiln"

    @property
    def name(self) -> str:
        parts = [self.engine, self.file.removesuffix("/model.onnx")]
        if weights := self.options.get("weights"):
            parts.append(f"weights={weights}")
        if self.options.get("flash_attention"):
            parts.append("flash attention")
        return ", ".join(parts)

    def open(self, files: Files, threads: int) -> Decoder:
        file = files.path(self.file)
        if self.ours:
            return SessionDecoder(files.library(file, self.options), threads)
        if self.engine == "llama.cpp":
            return LlamaDecoder(load_llama(files.folder), file, threads, **self.options)
        return SharedBufferDecoder(file, threads)


def onnxruntime_variant(bits: int) -> Variant:
    return Variant("ONNX Runtime", bits, f"{_GENAI[bits]}/model.onnx")


def peer_variants(bits: int) -> list[Variant]:
    variants = [onnxruntime_variant(bits)] if bits in _GENAI else []
    if bits in _GGUF:
        for flash in (False, True):
            variants.append(Variant("llama.cpp", bits, _GGUF[bits], {"flash_attention": flash}))
    return variants


def our_variants(bits: int, export: str) -> list[Variant]:
    if bits == 32:
        return [Variant("nnkiln", bits, EXPORTS[export], {"state": "auto"})]
    state = {"state": "auto", "state_dtype": "float16"}
    narrowed = Variant("nnkiln", bits, EXPORTS[export], {**state, "weights": _WEIGHTS[bits]})
    if bits not in _GENAI:
        return [narrowed]
    return [Variant("nnkiln", bits, onnxruntime_variant(bits).file, state), narrowed]
