"""How far each variant's predictions of real text are from those of ONNX Runtime in float32."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np

import nnkiln
from nnkiln.runtime.arrays import Array

from ..report import markdown_table
from .decoder import Decoder, greedy, logits_along
from .files import Files
from .variants import Variant, onnxruntime_variant

# Each text starts as a prompt and goes on token by token, so both kinds of kernel count.
_PROMPT = 64
_GREEDY_TOKENS = 48


def report_accuracy(
    files: Files, variants: Sequence[Variant], threads: int, tokens: int
) -> Iterator[str]:
    """Score about `tokens` tokens. Fails if float32 does not give ONNX Runtime's greedy tokens."""
    texts = files.texts()
    texts = [text[: _PROMPT + -(-tokens // len(texts))] for text in texts]
    truth = np.concatenate([text[_PROMPT:] for text in texts])
    prompt = [texts[0][:_PROMPT]]

    def row(variant: Variant, found: Array) -> list[object]:
        perplexity = np.exp(-found[np.arange(len(truth)), truth].mean())
        same = (found.argmax(-1) == expected.argmax(-1)).mean()
        cells = [f"{perplexity:.2f}", f"{divergence(expected, found):z.5f}", f"{same:.1%}"]
        return [variant.name, variant.bits, *cells]

    reference = onnxruntime_variant(32)
    with closing(reference.open(files, threads)) as decoder:
        expected = _predict(decoder, texts)
        expected_tokens = greedy(decoder, prompt, _GREEDY_TOKENS)
    rows, chosen = [row(reference, expected)], {}
    for variant in variants:
        if variant == reference or variant.options.get("flash_attention"):
            continue
        with closing(variant.open(files, threads)) as decoder:
            print(f"scoring {variant.name}", file=sys.stderr)
            rows.append(row(variant, _predict(decoder, texts)))
            if variant.bits == 32:
                chosen[variant] = greedy(decoder, prompt, _GREEDY_TOKENS)

    yield f"{len(truth)} tokens of Python's manual, against the first row."
    yield markdown_table(["Engine and file", "Bits", "Perplexity", "KL", "Same top token"], rows)
    for variant, found_tokens in chosen.items():
        if found_tokens != expected_tokens:
            raise nnkiln.Error(
                f"{variant.name} chose {found_tokens}, and ONNX Runtime {expected_tokens}"
            )
        yield f"{variant.name} gives ONNX Runtime's {_GREEDY_TOKENS} greedy tokens."


def log_softmax(logits: Array) -> Array:
    shifted: Array = logits - logits.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted


def divergence(expected: Array, found: Array) -> float:
    """Return the mean Kullback-Leibler divergence of rows of log-probabilities."""
    return float((np.exp(expected) * (expected - found)).sum(-1).mean())


def _predict(decoder: Decoder, texts: Sequence[Array]) -> Array:
    logits = (logits_along(decoder, [text[:_PROMPT]], text[_PROMPT:]) for text in texts)
    return np.concatenate([log_softmax(rows) for rows in logits])
