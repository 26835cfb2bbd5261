"""Build the benchmark suite of ONNX models.

    python -m benchmarks.make_models OUTPUT_DIR [NAME ...]

Each model is written as ``NAME.onnx`` (weights inside the file), beside
``NAME.inputs.npz``, a seeded sample input keyed by input name. Every model is
run once in ONNX Runtime, and those exported here are compared with PyTorch.

It needs ``requirements.txt``, which ``python -m benchmarks`` installs in an
environment of its own, so that PyTorch is no dependency of nnkiln.

``mobilenetv2``, ``lstm``, ``mlp`` and those of ``networks.py`` have seeded random
weights, and ``resnet18_qdq`` is calibrated on synthetic images. They measure speed and
agreement between runtimes; they say nothing about accuracy on a task.
"""

from __future__ import annotations

import argparse
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
import torch
import transformers
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from onnxruntime import quantization
from safetensors.torch import load_file
from torch import Tensor, nn

from . import networks

OPSET = 18
SEED = 0
PROMPT = (464, 3139, 286, 4881, 318, 257, 1748, 326)  # "The capital of France is a city that"

Feed = dict[str, NDArray[Any]]


def images(count: int, seed: int = SEED, size: int = 224) -> NDArray[np.float32]:
    """Return normalised NCHW noise with the 1/f spectrum of a photograph."""
    noise = np.random.default_rng(seed).standard_normal((count, 3, size, size))
    radius = np.hypot(np.fft.fftfreq(size)[:, None], np.fft.rfftfreq(size))
    pink = np.fft.irfft2(np.fft.rfft2(noise) / np.maximum(radius, 1 / size))
    pink /= pink.std(axis=(1, 2, 3), keepdims=True)
    return pink.clip(-2.1, 2.6).astype(np.float32)


def normal(*shape: int) -> NDArray[np.float32]:
    return np.random.default_rng(SEED).standard_normal(shape, dtype=np.float32)


def token_ids(length: int) -> NDArray[np.int64]:
    return np.random.default_rng(SEED).integers(1000, 30000, (1, length), dtype=np.int64)


def run(path: Path, feed: Feed) -> list[NDArray[Any]]:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return list(session.run(None, feed))


def export(
    module: nn.Module,
    path: Path,
    feed: Feed,
    output: str,
    dynamic_axes: Mapping[int, str] | None = None,
) -> Feed:
    """Export a module with one input and one output, and check it against PyTorch."""
    module.eval()
    args = tuple(torch.from_numpy(value) for value in feed.values())
    torch.onnx.export(
        module,
        args,
        path,
        input_names=list(feed),
        output_names=[output],
        opset_version=OPSET,
        dynamic_shapes=(dict(dynamic_axes),) if dynamic_axes else None,
        external_data=False,
        verbose=False,
    )
    strip_metadata(path)
    with torch.no_grad():
        require_close(run(path, feed)[0], module(*args).numpy())
    return feed


def require_close(found: NDArray[Any], expected: NDArray[Any]) -> None:
    tolerance = 1e-3 * float(np.abs(expected).max())
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


def strip_metadata(path: Path) -> None:
    """Drop the exporter's per-node stack traces, which hold local file paths."""
    model = onnx.load(path)
    for node in model.graph.node:
        del node.metadata_props[:]
    onnx.save(model, path)


class FirstOutput(nn.Module):
    """Reduce a transformers model to one tensor in, one tensor out."""

    def __init__(self, model: nn.Module, **options: bool) -> None:
        super().__init__()
        self.model = model
        self.options = options

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x, **self.options)[0]


class WithCache(nn.Module):
    """Give a decoder its keys and values as plain tensors, two for each layer, and return them."""

    def __init__(self, model: nn.Module, **options: int) -> None:
        super().__init__()
        self.model = model
        self.options = options

    def forward(self, ids: Tensor, mask: Tensor, past: list[Tensor]) -> list[Tensor]:
        cache = transformers.DynamicCache(zip(past[::2], past[1::2], strict=True))
        logits = self.model(
            ids, attention_mask=mask, past_key_values=cache, use_cache=True, **self.options
        )[0]
        return [logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))]


class LstmTagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(64, 128, num_layers=2, batch_first=True)
        self.head = nn.Linear(128, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(x)[0])


def resnet18(path: Path) -> Feed:
    model = networks.ResNet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return export(model, path, {"input": images(1)}, "logits")


class ImageCalibration(quantization.CalibrationDataReader):
    def __init__(self, count: int) -> None:
        self.feeds = ({"input": image[None]} for image in images(count, seed=SEED + 1))

    def get_next(self) -> Feed | None:
        return next(self.feeds, None)


def resnet18_qdq(path: Path) -> Feed:
    """Static QDQ: uint8 activations, per-channel int8 weights."""
    with tempfile.TemporaryDirectory() as scratch:
        source = path.with_name("resnet18.onnx")
        if not source.exists():
            source = Path(scratch, source.name)
            resnet18(source)
        quantization.quantize_static(
            source,
            path,
            ImageCalibration(16),
            quant_format=quantization.QuantFormat.QDQ,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            per_channel=True,
        )
    return {"input": images(1)}


def resnet50(path: Path) -> Feed:
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    return export(FirstOutput(model), path, {"input": images(1)}, "logits")


def mobilenetv2(path: Path) -> Feed:
    """Random weights, with batch-norm statistics fitted to keep activations near 1."""
    config = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    model = transformers.MobileNetV2ForImageClassification(config)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
        elif isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            nn.init.uniform_(layer.weight, 0.5, 1.0)
            nn.init.normal_(layer.bias, 0.5, 0.2)
    with torch.no_grad():
        model.train()(torch.from_numpy(images(8, seed=SEED + 1)))
    return export(FirstOutput(model), path, {"input": images(1)}, "logits")


def published_minilm(path: Path, filename: str) -> Feed:
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", filename), path)
    ids = token_ids(128)
    return {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "token_type_ids": np.zeros_like(ids),
    }


def minilm(path: Path) -> Feed:
    return published_minilm(path, "onnx/model.onnx")


def minilm_int8(path: Path) -> Feed:
    return published_minilm(path, "onnx/model_quantized.onnx")


def vit_base(path: Path) -> Feed:
    model = transformers.ViTForImageClassification.from_pretrained(
        "google/vit-base-patch16-224", attn_implementation="eager"
    )
    return export(FirstOutput(model), path, {"input": images(1)}, "logits")


def pretrained_distilgpt2() -> nn.Module:
    return transformers.GPT2LMHeadModel.from_pretrained(
        "distilbert/distilgpt2", attn_implementation="eager"
    )


def distilgpt2(path: Path) -> Feed:
    module, feed = FirstOutput(pretrained_distilgpt2(), use_cache=False), token_ids(64)
    return export(module, path, {"input_ids": feed}, "logits", {1: "sequence"})


def distilgpt2_cache(path: Path) -> Feed:
    return export_decoder(WithCache(pretrained_distilgpt2()), path)


def export_decoder(module: WithCache, path: Path, opset: int = OPSET) -> Feed:
    """One graph for the prompt and for each later token. The sample is a prompt, with no cache."""
    config = module.eval().model.config
    layers = range(config.num_hidden_layers)
    parts = [f"{layer}.{kind}" for layer in layers for kind in ("key", "value")]
    key_heads = getattr(config, "num_key_value_heads", config.num_attention_heads)

    def feed_for(past: int) -> Feed:
        ids = np.array([PROMPT])
        cache = normal(1, key_heads, past, config.hidden_size // config.num_attention_heads)
        return {
            "input_ids": ids,
            "attention_mask": np.ones((1, past + len(PROMPT)), np.int64),
            **{f"past_key_values.{part}": cache.copy() for part in parts},
        }

    # The exporter takes an extent of 0 or 1 for fixed, so it is shown a cache that holds more.
    feed = feed_for(past=3)
    ids, mask, *past = map(torch.from_numpy, feed.values())
    torch.onnx.export(
        module,
        (ids, mask, past),
        path,
        input_names=list(feed),
        output_names=["logits", *(f"present.{part}" for part in parts)],
        opset_version=opset,
        dynamic_shapes=({1: "sequence"}, {1: "total"}, [{2: "past"}] * len(past)),
        external_data=False,
        verbose=False,
    )
    strip_metadata(path)
    with torch.no_grad():
        require_close(run(path, feed)[0], module(ids, mask, past)[0].numpy())
    return feed_for(past=0)


def lstm(path: Path) -> Feed:
    return export(LstmTagger(), path, {"input": normal(1, 50, 64)}, "logits")


def mlp(path: Path) -> Feed:
    model = nn.Sequential(
        nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    )
    return export(model, path, {"input": normal(1, 64)}, "logits")


def unet(path: Path) -> Feed:
    return export(networks.UNet(), path, {"input": normal(1, 3, 181, 243)}, "mask")


def senet(path: Path) -> Feed:
    return export(networks.squeeze_excite_net(), path, {"input": images(1)}, "logits")


def convnext(path: Path) -> Feed:
    return export(networks.convnext(), path, {"input": images(1)}, "logits")


def resnext(path: Path) -> Feed:
    return export(networks.resnext(), path, {"input": images(4, size=128)}, "logits")


def conv1d(path: Path) -> Feed:
    return export(networks.audio_net(), path, {"input": normal(1, 1, 16000)}, "logits")


BUILDERS: dict[str, Callable[[Path], Feed]] = {
    builder.__name__: builder
    for builder in (
        resnet18,
        minilm,
        minilm_int8,
        resnet50,
        mobilenetv2,
        mlp,
        lstm,
        resnet18_qdq,
        vit_base,
        distilgpt2,
        distilgpt2_cache,
        unet,
        senet,
        convnext,
        resnext,
        conv1d,
    )
}


def build(name: str, directory: Path) -> None:
    start = time.perf_counter()
    torch.manual_seed(SEED)
    path = directory / f"{name}.onnx"
    feed = BUILDERS[name](path)
    output = run(path, feed)[0]
    if not np.isfinite(output).all():
        raise ValueError(f"{name} gives non-finite values")
    np.savez(directory / f"{name}.inputs.npz", allow_pickle=False, **feed)
    print(
        f"{name}: {path.stat().st_size / 1e6:.1f} MB, output {output.shape} "
        f"std {output.std():.3g}, {time.perf_counter() - start:.0f} s",
        flush=True,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description="Build the benchmark suite of ONNX models.")
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(BUILDERS)}")
    args = parser.parse_args()
    if unknown := sorted(set(args.names) - set(BUILDERS)):
        parser.error(f"unknown model {', '.join(unknown)}; choose from {', '.join(BUILDERS)}")

    ort.disable_telemetry_events()
    args.output_dir.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in args.names or BUILDERS:
        try:
            build(name, args.output_dir)
        except Exception:  # One model that cannot be downloaded should not stop the rest.
            traceback.print_exc()
            failed.append(name)
    if failed:
        print(f"failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
