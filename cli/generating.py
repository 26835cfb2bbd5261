"""`nnkiln generate`: `nnkiln.generate`, shown as it comes, and an account of its speed."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..tools.generation import generate
from ..tools.libraries import File


@dataclass(frozen=True)
class Generation:
    text: str
    tokens: int
    first_token_seconds: float | None  # with loading and the prompt; None if no token came
    tokens_per_second: float | None  # after the first


def generate_text(
    library: File, tokenizer: File, prompt: str, *, show: Callable[[str], None], **settings: Any
) -> Generation:
    start = time.perf_counter()
    pieces, times = [], []
    for piece in generate(library, tokenizer, prompt, **settings):
        times.append(time.perf_counter() - start)
        pieces.append(piece)
        show(piece)
    rate = (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else None
    return Generation("".join(pieces), len(pieces), times[0] if times else None, rate)
