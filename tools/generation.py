"""`nnkiln.generate`: text from a decoder, a token at a time."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from numbers import Integral, Real

import numpy as np

from ..runtime.arrays import Array
from ..runtime.errors import Error, ReturnCode
from ..runtime.feeds import Inputs, given_inputs
from ..runtime.loader import load
from .decoding import Decoder
from .libraries import File, require_library
from .tokenizing import Tokenizer

DEFAULT_TOKENS = 128


def generate(
    library: File,
    tokenizer: File,
    prompt: str,
    *,
    tokens: int = DEFAULT_TOKENS,
    temperature: float = 0.0,
    seed: int = 0,
    stop: Sequence[str | int] = (),
    inputs: Inputs | None = None,
    threads: int | None = None,
) -> Iterator[str]:
    """Yield the text of each token that follows the prompt, as soon as it is known.

    Args:
        tokenizer: A tokenizer.json, or its folder. The files beside it say which tokens end a text.
        tokens: The most to generate.
        temperature: 0 takes the likeliest token. Above that, `seed` decides the draws.
        stop: More tokens that end the text, by their text or their number.
        inputs: Arrays or an `.npz` file for any other inputs, such as an encoder's result.
    """
    for name, count in ("tokens", tokens), ("the seed", seed):
        if not isinstance(count, Integral) or count < 0:
            raise Error(f"{name} is {count!r}; give a whole number from 0 up")
    if not isinstance(temperature, Real) or not 0 <= temperature < math.inf:
        raise Error(f"the temperature is {temperature!r}; give a finite number from 0 up")
    require_library(library)
    vocabulary = Tokenizer(tokenizer)
    start = vocabulary.encode(prompt)
    ends = vocabulary.stop_tokens([stop] if isinstance(stop, str) else stop)
    with load(library, threads) as net, net.session() as session:
        decoder = Decoder(session, dict(given_inputs(net.description, inputs)))
        drawn = _continuation(decoder, start, ends, tokens, temperature, seed)
        yield from vocabulary.decode(start, drawn)


def _continuation(
    decoder: Decoder,
    prompt: list[int],
    ends: Collection[int],
    count: int,
    temperature: float,
    seed: int,
) -> Iterator[int]:
    generator, latest = np.random.default_rng(seed), prompt
    for _ in range(count):
        token = _choose(decoder.extend(latest), temperature, generator)
        if token in ends:
            return
        yield token
        latest = [token]


def _choose(logits: Array, temperature: float, generator: np.random.Generator) -> int:
    best = int(logits.argmax())  # or the first NaN
    if not math.isfinite(logits[best]):
        raise Error(
            f"the model's logits hold {logits[best]}; compare it with its file by `nnkiln verify`",
            ReturnCode.FAILED,
        )
    if not temperature:
        return best
    with np.errstate(over="ignore"):
        totals = np.exp((logits.astype(np.float64) - float(logits[best])) / temperature).cumsum()
    return int(totals.searchsorted(generator.random() * totals[-1], side="right"))
