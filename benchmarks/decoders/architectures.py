"""Checks a second decoder, and an encoder-decoder, against ONNX Runtime's greedy tokens."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import nnkiln
from nnkiln.runtime.arrays import Array
from nnkiln.tools.peers import onnxruntime_session

from ..report import markdown_table
from .accuracy import divergence, log_softmax
from .decoder import Decoder, Inputs, greedy, ids_and_mask, logits_along
from .engines import CopyingDecoder, SessionDecoder
from .files import Files

_TOKENS = 20
_WHISPER_PROMPT = (50258, 50259, 50359, 50363)  # start, English, transcribe, no timestamps
_WHISPER_END = 50257


@dataclass(frozen=True)
class Architecture:
    file: Path
    prompt: Sequence[Array]  # in the pieces that the model can take
    empty_cache: Mapping[str, Array]
    state: str | Mapping[str, str]
    # An encoder's outputs are inputs of each step, by name.
    encoder: Path | None = None
    encoder_feed: Mapping[str, Array] | None = None
    end_token: int | None = None


def distilgpt2(files: Files) -> Architecture:
    file, sample = files.with_sample("distilgpt2_cache", "benchmarks.make_models")
    cache = {name: array for name, array in sample.items() if name.startswith("past")}
    return Architecture(file, [sample["input_ids"][0]], cache, "auto")


def whisper(files: Files) -> Architecture:
    file, sample = files.with_sample("whisper_step", "benchmarks.real_models")
    _, speech = files.with_sample("whisper_enc", "benchmarks.real_models")
    cache = {name: array[:, :, :0] for name, array in sample.items() if name.startswith("self")}
    return Architecture(
        file,
        [np.array([token]) for token in _WHISPER_PROMPT],
        cache,
        state={name: f"present_{index}" for index, name in enumerate(cache)},
        encoder=files.path("whisper_keys.onnx"),
        encoder_feed=speech,
        end_token=_WHISPER_END,
    )


ARCHITECTURES: dict[str, Callable[[Files], Architecture]] = {
    "distilgpt2": distilgpt2,
    "whisper-tiny": whisper,
}


def report_architectures(files: Files, names: Sequence[str], threads: int) -> Iterator[str]:
    """Fails if float32 chooses another token. Narrow weights may, where two are nearly tied."""
    rows, wrong = [], []
    for name in names:
        model = ARCHITECTURES[name](files)
        with closing(_reference(model, threads)) as reference:
            chosen = greedy(reference, model.prompt, _TOKENS)
            if model.end_token in chosen:
                del chosen[chosen.index(model.end_token) + 1 :]
            tokens = np.array(chosen)
            expected, milliseconds = _follow(reference, model, tokens)
        rows.append([f"{name}, ONNX Runtime", "", "", f"{milliseconds:.1f}"])

        for label, weights, decoder in _our_decoders(files, model, threads):
            found, milliseconds = _follow(decoder, model, tokens)
            same = int((found.argmax(-1) == tokens).sum())
            cells = [f"{same} of {len(tokens)}", f"{divergence(expected, found):z.5f}"]
            rows.append([f"{name}, {label}", *cells, f"{milliseconds:.1f}"])
            if weights is None and same < len(tokens):
                wrong.append(f"{name}, {label}")

    yield f"Each engine is fed ONNX Runtime's greedy tokens. Threads: {threads}."
    yield markdown_table(["Model", "Same token", "KL", "ms a token, with the prompt"], rows)
    if wrong:
        raise nnkiln.Error(f"other tokens than ONNX Runtime's came from {'; '.join(wrong)}")


def _reference(model: Architecture, threads: int) -> Decoder:
    inputs: Inputs = ids_and_mask
    if model.encoder:
        encoder = onnxruntime_session(model.encoder, threads)
        inputs = _with_encoded(encoder.get_outputs(), encoder.run(None, model.encoder_feed))
    run = partial(onnxruntime_session(model.file, threads).run, None)
    return CopyingDecoder(run, model.empty_cache, inputs)


def _our_decoders(
    files: Files, model: Architecture, threads: int
) -> Iterator[tuple[str, str | None, Decoder]]:
    """Yield a label, the `weights=` and a decoder, which is open until the next is asked for."""
    inputs = _our_inputs(files, model, None, threads)
    with nnkiln.load(files.library(model.file, {}), threads) as net:
        yield "without state", None, CopyingDecoder(net.run, model.empty_cache, inputs)
    for weights in (None, "int8"):
        library = files.library(model.file, {"state": model.state, "weights": weights})
        inputs = _our_inputs(files, model, weights, threads)
        with closing(SessionDecoder(library, threads, inputs)) as decoder:
            yield f"with state, {weights or 'float32'}", weights, decoder


def _our_inputs(files: Files, model: Architecture, weights: str | None, threads: int) -> Inputs:
    if not (model.encoder and model.encoder_feed):
        return ids_and_mask
    with nnkiln.load(files.library(model.encoder, {"weights": weights}), threads) as net:
        return _with_encoded(net.outputs, net.run(model.encoder_feed))


def _with_encoded(outputs: Sequence[Any], arrays: Sequence[Array]) -> Inputs:
    encoded = {output.name: array for output, array in zip(outputs, arrays, strict=True)}
    return lambda tokens, past: {"input_ids": tokens[None], **encoded}


def _follow(decoder: Decoder, model: Architecture, tokens: Array) -> tuple[Array, float]:
    """Return the log-probabilities along `tokens`, and the milliseconds a token of a second run."""
    logits_along(decoder, model.prompt, tokens)
    start = time.perf_counter()
    logits = logits_along(decoder, model.prompt, tokens)
    milliseconds = (time.perf_counter() - start) * 1e3 / len(tokens)
    return log_softmax(logits), milliseconds
