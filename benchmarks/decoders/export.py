"""Build the files of the decoder benchmark that are missing, in the exporter's environment.

python -m benchmarks.decoders.export FOLDER NAME ...
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from torch import Tensor

from .. import make_models, real_exports
from .gguf_file import write_gguf

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHECKPOINT_FILES = (
    *("config.json", "generation_config.json", "model.safetensors"),
    *("tokenizer.json", "tokenizer_config.json"),
)
TOPICS = ("objects", "execmodel", "exceptions", "naming")  # of Python's manual
PLAIN_OPSET = 21


def built(name: str, folder: Path) -> Path:
    """Return a file or a folder, which appears only once it is whole."""
    path = folder / name
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            BUILDERS[name](folder, Path(scratch, name))
            Path(scratch, name).rename(path)
    return path


def checkpoint(folder: Path, path: Path) -> None:
    for name in CHECKPOINT_FILES:
        hf_hub_download(CHECKPOINT, name, local_dir=path)


def texts(folder: Path, path: Path) -> None:
    tokenizer = Tokenizer.from_file(str(built("checkpoint", folder) / "tokenizer.json"))
    tokens = {name: tokenizer.encode(" ".join(topics[name].split())).ids for name in TOPICS}
    np.savez(path, allow_pickle=False, **tokens)


def genai(precision: str, folder: Path, path: Path) -> None:
    command = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
    command += ["--input", str(built("checkpoint", folder)), "--output", str(path)]
    command += ["--precision", precision, "--execution_provider", "cpu"]
    command += ["--cache_dir", str(path.with_name("cache"))]
    command += ["--extra_options", "hf_token=false", "prune_lm_head=true"]
    subprocess.run(command, check=True)


def plain(folder: Path, path: Path) -> None:
    """transformers' own model in standard operators, with the last token's logits."""
    source = built("checkpoint", folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    make_models.export_decoder(make_models.WithCache(model, logits_to_keep=1), path, PLAIN_OPSET)


def gguf_file(dtype: str, folder: Path, path: Path) -> None:
    write_gguf(built("checkpoint", folder), path, dtype)


def whisper_keys(folder: Path, path: Path) -> None:
    """Whisper's encoder, as far as the keys and values that `whisper_step` attends to."""
    model = transformers.WhisperForConditionalGeneration.from_pretrained(real_exports.WHISPER)
    heads = model.config.decoder_attention_heads

    def encode(whisper: Any, mel: Tensor) -> list[Tensor]:
        hidden = whisper.encoder(mel).last_hidden_state
        return [
            projection(hidden).unflatten(2, (heads, -1)).transpose(1, 2)
            for layer in whisper.decoder.layers
            for projection in (layer.encoder_attn.k_proj, layer.encoder_attn.v_proj)
        ]

    frames = 2 * model.config.max_source_positions
    feed = {"mel": np.zeros((1, model.config.num_mel_bins, frames), np.float32)}
    layers = range(real_exports.WHISPER_LAYERS)
    outputs = [f"cross_{kind}{layer}" for layer in layers for kind in "kv"]
    encoder = real_exports.Calling(model.model, encode)
    real_exports.export(path, encoder, feed, [{0: "batch"}], outputs)


BUILDERS: dict[str, Callable[[Path, Path], None]] = {
    "checkpoint": checkpoint,
    "texts.npz": texts,
    **{f"genai_{name}": partial(genai, name) for name in ("int4", "int8", "fp32")},
    "plain.onnx": plain,
    "f16.gguf": partial(gguf_file, "float16"),
    "f32.gguf": partial(gguf_file, "float32"),
    "whisper_keys.onnx": whisper_keys,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="+", choices=list(BUILDERS))
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.names:
        built(name, args.folder)


if __name__ == "__main__":
    main()
