"""What the benchmark needs of an engine: tokens in, and the last one's logits out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import numpy as np

from nnkiln.runtime.arrays import Array

# Makes a model's inputs, other than its cache, from the new tokens and the number before them.
Inputs: TypeAlias = Callable[[Array, int], dict[str, Array]]


class Decoder(Protocol):
    def reset(self, capacity: int) -> None:
        """Empty the cache. At most `capacity` tokens will be fed before the next reset."""

    def feed(self, tokens: Array) -> Array:
        """Append tokens, and return the last one's logits, which the next call may overwrite."""

    def close(self) -> None: ...


def ids_and_mask(tokens: Array, past: int) -> dict[str, Array]:
    return {"input_ids": tokens[None], "attention_mask": np.ones((1, past + len(tokens)), np.int64)}


def greedy(decoder: Decoder, prompt: Sequence[Array], count: int) -> list[int]:
    """Feed the pieces of a prompt, and return the next `count` tokens, each the likeliest."""
    tokens = [int(_start(decoder, prompt, count).argmax())]
    while len(tokens) < count:
        tokens.append(int(decoder.feed(np.array(tokens[-1:])).argmax()))
    return tokens


def logits_along(decoder: Decoder, prompt: Sequence[Array], tokens: Array) -> Array:
    """Return the logits from which each of `tokens` would be chosen, feeding them one by one."""
    first = _start(decoder, prompt, len(tokens))
    logits = np.empty((len(tokens), len(first)), np.float32)
    logits[0] = first
    for position in range(1, len(tokens)):
        logits[position] = decoder.feed(tokens[position - 1 : position])
    return logits


def _start(decoder: Decoder, prompt: Sequence[Array], count: int) -> Array:
    decoder.reset(sum(map(len, prompt)) + count)
    for piece in prompt:
        logits = decoder.feed(piece)
    return logits
