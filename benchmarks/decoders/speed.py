"""Times prompts and generation. The engines of a width take turns, so that they share the drift."""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from nnkiln.runtime.arrays import Array

from ..report import markdown_table
from .bandwidth import measure_bandwidth
from .decoder import Decoder
from .files import Files
from .sizes import cache_bytes, weight_bytes
from .variants import Variant

Rates: TypeAlias = dict[Variant, float]  # tokens a second

_REST_SECONDS = 0.1  # an idle pool spins for a while, on the cores that the next engine needs
_WARM_UP_STEPS = 2
_TIMED_STEPS = 10


@dataclass(frozen=True)
class Plan:
    threads: Sequence[int]
    prompts: Sequence[int]
    contexts: Sequence[int]
    rounds: int


def report_speed(files: Files, variants: Sequence[Variant], plan: Plan) -> Iterator[str]:
    """Yield a table for each number of threads."""
    text, config = np.concatenate(files.texts()), files.config()
    titles = [f"Prompt of {length}" for length in plan.prompts]
    titles += [f"Generate at {context}" for context in plan.contexts]
    shares = [f"Bandwidth at {context}" for context in plan.contexts]
    for threads in plan.threads:
        bandwidth = measure_bandwidth(threads)
        rows = []
        for bits in sorted({variant.bits for variant in variants}):
            group = [variant for variant in variants if variant.bits == bits]
            with ExitStack() as stack:
                decoders = {v: stack.enter_context(closing(v.open(files, threads))) for v in group}
                print(f"timing {bits} bits, threads {threads}", file=sys.stderr)
                prompts = [time_prompt(decoders, text, n, plan.rounds) for n in plan.prompts]
                steps = [time_generation(decoders, text, n, plan.rounds) for n in plan.contexts]
            for variant in group:
                row = [variant.name, bits, *(_cell(variant, rates) for rates in prompts + steps)]
                for context, rates in zip(plan.contexts, steps, strict=True):
                    read = weight_bytes(config, bits) + cache_bytes(config, bits, context)
                    row.append(f"{read * rates[variant] / bandwidth:.0%}" if variant.ours else "")
                rows.append(row)
        yield (
            f"Threads: {threads}. Tokens a second, and in brackets over the fastest peer of the "
            f"width. Memory reads at {bandwidth / 1e9:.1f} GB/s."
        )
        yield markdown_table(["Engine and file", "Bits", *titles, *shares], rows)


def time_prompt(
    decoders: Mapping[Variant, Decoder], text: Array, length: int, rounds: int
) -> Rates:
    prompt = np.resize(text, length)
    for decoder in decoders.values():
        decoder.reset(length)
        decoder.feed(prompt)  # the first run of a length allocates

    def turn(decoder: Decoder, round_: int) -> list[float]:
        decoder.reset(length)
        return [_seconds(decoder, prompt) / length]

    return _take_turns(decoders, turn, rounds)


def time_generation(
    decoders: Mapping[Variant, Decoder], text: Array, context: int, rounds: int
) -> Rates:
    """Time the steps that follow `context` tokens. Each round goes on from the one before."""
    steps = _WARM_UP_STEPS + _TIMED_STEPS
    tokens = np.resize(text, context + rounds * steps)
    for decoder in decoders.values():
        decoder.reset(len(tokens))
        decoder.feed(tokens[:context])
    later = tokens[context:].reshape(rounds, steps, 1)

    def turn(decoder: Decoder, round_: int) -> list[float]:
        return [_seconds(decoder, token) for token in later[round_]][_WARM_UP_STEPS:]

    return _take_turns(decoders, turn, rounds)


def _take_turns(
    decoders: Mapping[Variant, Decoder], turn: Callable[[Decoder, int], list[float]], rounds: int
) -> Rates:
    """`turn` gives seconds for a token. Each round starts with a different engine."""
    order = list(decoders)
    samples: dict[Variant, list[float]] = {variant: [] for variant in order}
    for round_ in range(rounds):
        for variant in order:
            time.sleep(_REST_SECONDS)
            samples[variant] += turn(decoders[variant], round_)
        order.append(order.pop(0))
    return {variant: 1 / statistics.median(seconds) for variant, seconds in samples.items()}


def _seconds(decoder: Decoder, tokens: Array) -> float:
    start = time.perf_counter()
    decoder.feed(tokens)
    return time.perf_counter() - start


def _cell(variant: Variant, rates: Rates) -> str:
    peers = [rate for other, rate in rates.items() if not other.ours]
    if variant.ours and peers:
        return f"{rates[variant]:.0f} ({rates[variant] / max(peers):.2f})"
    return f"{rates[variant]:.0f}"
