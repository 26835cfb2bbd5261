"""Build models, real inputs and the peers' quantised models, in the exporter's environment.

    python -m benchmarks.precision.export FOLDER NAME ...

FOLDER/NAME gets model.onnx, and feeds in calibration/ and evaluation/, which share no source.
With --peers it also gets onnxruntime.onnx and openvino.xml.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import onnxruntime as ort
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from PIL import Image
from scipy.signal import resample_poly
from sklearn.datasets import load_sample_images
from tokenizers import Tokenizer

from .. import real_models
from ..real_models import Feed

# Given the folder, and whether they are for calibration.
Feeds = Callable[[Path, bool], Iterator[Feed]]

_PHOTOGRAPHS = "scikit-image==0.26.0"
_CALIBRATION_PHOTOGRAPHS = ("astronaut.png", "rocket.jpg", "ihc.png", "coins.png")
_EVALUATION_PHOTOGRAPHS = ("chelsea.png", "coffee.png", "motorcycle_left.png", "camera.png")
_CALIBRATION_FEEDS, _CROPS = 32, 480
_IMAGENET = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def _words(is_calibration: bool) -> list[str]:
    chosen = ("objects", "exceptions") if is_calibration else ("execmodel", "import", "class")
    return " ".join(topics[name] for name in chosen).split()


def sentences(folder: Path, is_calibration: bool) -> Iterator[Feed]:
    """Passages of Python's manual, of which the first has 128 tokens."""
    tokenizer = Tokenizer.from_file(hf_hub_download(real_models.MINILM, "tokenizer.json"))
    tokenizer.no_padding()
    words = _words(is_calibration)
    for number in range(_CALIBRATION_FEEDS if is_calibration else 64):
        text = " ".join(words[35 * number :][: 150 if number % 2 == 0 else 5 + number])
        ids = np.array([tokenizer.encode(text).ids])
        yield {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def crops(mean: Any, deviation: Any) -> Feeds:
    def feeds(folder: Path, is_calibration: bool) -> Iterator[Feed]:
        china, flower = map(Image.fromarray, load_sample_images().images)
        photographs = [china] if is_calibration else [flower]
        for name in _CALIBRATION_PHOTOGRAPHS if is_calibration else _EVALUATION_PHOTOGRAPHS:
            real_models.copy_from_wheel(_PHOTOGRAPHS, f"skimage/data/{name}", folder / name)
            photographs.append(Image.open(folder / name).convert("RGB"))
        random = np.random.default_rng(0)
        for number in range(_CALIBRATION_FEEDS if is_calibration else _CROPS):
            image = photographs[number % len(photographs)]
            side = min(image.size) * random.uniform(0.6, 1)
            x, y = (random.uniform(0, extent - side) for extent in image.size)
            crop = np.asarray(image.resize((224, 224), box=(x, y, x + side, y + side))) / 255
            crop = crop[:, ::-1] if random.random() < 0.5 else crop
            yield {"input": ((crop - mean) / deviation).transpose(2, 0, 1)[None].astype("f")}

    return feeds


def lines(folder: Path, is_calibration: bool) -> Iterator[Feed]:
    words = _words(is_calibration)
    texts = [" ".join(words[4 * n : 4 * n + 4]) for n in range(96)]
    for start in range(0, len(texts), 6):
        yield {"x": np.stack([real_models.page([x], 400, 48) for x in texts[start : start + 6]])}


def spectrograms(folder: Path, is_calibration: bool) -> Iterator[Feed]:
    """Piper speaks its sentence with the words in other orders, at other speeds."""
    import transformers

    from ..real_exports import WHISPER

    path, feed = real_models.built("piper", folder)
    voice, random = ort.InferenceSession(path), np.random.default_rng(int(is_calibration))
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(WHISPER)
    (name,) = np.load(folder / "whisper_enc.inputs.npz")
    for _ in range(6):
        phrases = np.array_split(feed["input"][0, 2:-1].reshape(-1, 2), 6)
        ids = np.concatenate([phrases[i] for i in random.integers(6, size=9)]).reshape(1, -1)
        scales = np.array([0, random.uniform(0.9, 1.4), 0], "f")
        spoken = {"input": ids, "input_lengths": np.array([ids.size]), "scales": scales}
        audio = resample_poly(voice.run(None, spoken)[0].ravel(), 16_000, 22_050)
        yield {name: extractor(audio, sampling_rate=16000, return_tensors="np").input_features}


FEEDS: dict[str, Feeds] = {
    "minilm": sentences,
    "resnet50": crops(*_IMAGENET),
    "vit_base": crops(0.5, 0.5),
    "ocr4_rec": lines,
    "whisper_enc": spectrograms,
}


def build(name: str, folder: Path) -> None:
    if name in real_models.BUILDERS:
        real_models.built(name, folder)
    elif not (folder / f"{name}.onnx").exists():
        from .. import make_models  # which imports PyTorch

        make_models.build(name, folder)
    for part in "calibration", "evaluation":
        (folder / name / part).mkdir(parents=True, exist_ok=True)
        for number, feed in enumerate(FEEDS[name](folder, part == "calibration")):
            np.savez(folder / name / part / f"{number:03}.npz", allow_pickle=False, **feed)
    (folder / name / "model.onnx").symlink_to(Path("..", f"{name}.onnx"))


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds: list[Feed]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)


def quantise_for_peers(name: str, folder: Path) -> None:
    """As each one's manual advises: for ONNX Runtime, static for CNNs and dynamic for the rest."""
    modules: dict[str, Any] = sys.modules
    modules["openvino_telemetry"] = None
    import nncf
    import openvino

    source, is_cnn = (folder / "model.onnx").resolve(), name == "resnet50"
    feeds = [dict(np.load(path)) for path in sorted((folder / "calibration").iterdir())]
    if is_cnn:
        options = {"activation_type": quantization.QuantType.QUInt8, "per_channel": True}
        quantization.quantize_static(source, folder / "onnxruntime.onnx", _Reader(feeds), **options)
    else:
        options = {"per_channel": True, "op_types_to_quantize": ["MatMul"]}
        quantization.quantize_dynamic(source, folder / "onnxruntime.onnx", **options)
    kind = None if is_cnn else nncf.ModelType.TRANSFORMER
    model = openvino.Core().read_model(source)
    quantised = nncf.quantize(model, nncf.Dataset(feeds), model_type=kind, subset_size=len(feeds))
    openvino.save_model(quantised, folder / "openvino.xml", compress_to_fp16=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="+", choices=list(FEEDS))
    parser.add_argument("--peers", action="store_true")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    ort.disable_telemetry_events()
    for name in args.names:
        if not (args.folder / name / "model.onnx").exists():
            build(name, args.folder)
        if args.peers and not (args.folder / name / "openvino.xml").exists():
            quantise_for_peers(name, args.folder / name)


if __name__ == "__main__":
    main()
