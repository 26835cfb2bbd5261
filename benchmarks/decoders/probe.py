"""One measurement that needs a fresh process. Prints the seconds that it took.

python -m benchmarks.decoders.probe compile MODEL LIBRARY OPTIONS_AS_JSON
python -m benchmarks.decoders.probe first-token LIBRARY THREADS
"""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path

import numpy as np

import nnkiln

from .decoder import greedy
from .engines import SessionDecoder

PROMPT_TOKENS = 8


def compile_model(model: str, library: str, options: str) -> None:
    """Importing TVM counts, since every compile waits for it."""
    start = time.perf_counter()
    nnkiln.compile(model, library, **json.loads(options))
    print(time.perf_counter() - start)


def first_token(library: str, threads: str) -> None:
    """The time runs from the call of `load`, so importing nnkiln's runtime does not count."""
    _ = nnkiln.load
    start = time.perf_counter()
    decoder = SessionDecoder(Path(library), int(threads))
    greedy(decoder, [np.arange(PROMPT_TOKENS)], 1)
    print(time.perf_counter() - start)
    decoder.close()


if __name__ == "__main__":
    kind, *rest = sys.argv[1:]
    if kind == "compile":
        compile_model(*rest)
    else:
        first_token(*rest)
