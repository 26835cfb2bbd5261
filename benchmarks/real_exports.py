"""The speech models of real_models.py that are exported from PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor, nn

Feed = dict[str, NDArray[Any]]

WHISPER = "openai/whisper-tiny"
WHISPER_LAYERS = 4
PROMPT = [50258, 50259, 50359, 50363]  # start, English, transcribe, no timestamps
THE = 440


class Calling(nn.Module):
    """Gives the exporter a function, with the module that owns its weights."""

    def __init__(self, module: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.module, self.function = module, function

    def forward(self, *arguments: Tensor) -> Any:
        return self.function(self.module, *arguments)


def export(
    path: Path, model: Calling, feed: Feed, axes: Sequence[dict[int, str]], outputs: list[str]
) -> Feed:
    # The exporter would fix a batch of 1.
    sample = tuple(torch.from_numpy(np.concatenate([array, array])) for array in feed.values())
    torch.onnx.export(
        model.eval(),
        sample,
        path,
        dynamo=True,
        external_data=False,
        verbose=False,
        input_names=list(feed),
        output_names=outputs,
        dynamic_shapes=(tuple(axes),),
    )
    return feed


def whisper(audio: NDArray[Any]) -> tuple[Any, Tensor]:
    """Return the model, and the audio's spectrogram."""
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER).eval()
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(WHISPER)
    return model, extractor(audio, sampling_rate=16000, return_tensors="pt").input_features


def whisper_enc(path: Path, audio: NDArray[Any]) -> Feed:
    model, mel = whisper(audio)
    encode = Calling(model.model.encoder, lambda encoder, x: encoder(x).last_hidden_state)
    return export(path, encode, {"mel": mel.numpy()}, [{0: "batch"}], ["hidden"])


def whisper_dec(path: Path, audio: NDArray[Any]) -> Feed:
    def decode(model: Any, ids: Tensor, states: Tensor) -> Any:
        result = model.model.decoder(input_ids=ids, encoder_hidden_states=states, use_cache=False)
        return model.proj_out(result.last_hidden_state)

    model, mel = whisper(audio)
    with torch.no_grad():
        states = model.model.encoder(mel).last_hidden_state.numpy()
    tokenizer = transformers.AutoTokenizer.from_pretrained(WHISPER)
    words = tokenizer(" The quick brown fox", add_special_tokens=False).input_ids
    feed = {"input_ids": np.array([PROMPT + words], "int64"), "encoder_hidden_states": states}
    axes = [{0: "batch", 1: "seq"}, {0: "batch", 1: "frames"}]
    return export(path, Calling(model, decode), feed, axes, ["logits"])


def whisper_step(path: Path, audio: NDArray[Any]) -> Feed:
    """One token with caches, as a transcriber runs the decoder."""
    model, mel = whisper(audio)
    with torch.no_grad():
        cache = model(mel, decoder_input_ids=torch.tensor([PROMPT]), use_cache=True).past_key_values
    feed, axes = {"input_ids": np.array([[THE]], "int64")}, [{0: "batch"}]
    for kind, part, length in (
        ("self", cache.self_attention_cache, "past"),
        ("cross", cache.cross_attention_cache, "frames"),
    ):
        for index, layer in enumerate(part.layers):
            feed[f"{kind}_k{index}"] = layer.keys.contiguous().numpy()
            feed[f"{kind}_v{index}"] = layer.values.contiguous().numpy()
            axes += [{0: "batch", 2: length}] * 2
    outputs = ["logits", *(f"present_{index}" for index in range(2 * WHISPER_LAYERS))]
    return export(path, Calling(model, _step), feed, axes, outputs)


def _step(model: Any, ids: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
    past, encoded = tensors[: 2 * WHISPER_LAYERS], tensors[2 * WHISPER_LAYERS :]
    own, cross = transformers.DynamicCache(), transformers.DynamicCache()
    for layer in range(WHISPER_LAYERS):
        own.update(past[2 * layer], past[2 * layer + 1], layer)
        cross.update(encoded[2 * layer], encoded[2 * layer + 1], layer)
    result = model.model.decoder(
        input_ids=ids,
        encoder_hidden_states=encoded[0].transpose(1, 2).flatten(2),  # only its shape is read
        past_key_values=transformers.EncoderDecoderCache(own, cross),
        use_cache=True,
    )
    present = [tensor for layer in own.layers for tensor in (layer.keys, layer.values)]
    return model.proj_out(result.last_hidden_state), *present


def wav2vec2(path: Path, audio: NDArray[Any]) -> Feed:
    model = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    clip = audio[None, 4000:52000]
    feed = {"input_values": (clip - clip.mean()) / clip.std()}
    recognise = Calling(model, lambda module, x: module(x).logits)
    return export(path, recognise, feed, [{0: "batch", 1: "samples"}], ["logits"])
