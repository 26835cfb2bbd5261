"""Checks a Piper voice against ONNX Runtime at several text lengths, and times both, interleaved.

hf download rhasspy/piper-voices en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx --local-dir .
python -m benchmarks.piper en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import nnkiln
from nnkiln.runtime.feeds import Feed
from nnkiln.tools.peers import onnxruntime_session
from nnkiln.tools.timing import cpu_model, time_interleaved

# The phonemes in each text of a batch.
BATCHES = ((1,), (12,), (60,), (200,), (30, 17))
_PHONEME_IDS = 130
# Of the loudest sample. Thirty layers of the decoder each magnify the rounding before them.
_TOLERANCE = 2e-3


def texts(lengths: tuple[int, ...]) -> Feed:
    """The scales are of the noise, the durations and their noise. With no noise, runs repeat."""
    generator = np.random.default_rng(lengths)
    return {
        "input": generator.integers(1, _PHONEME_IDS, (len(lengths), max(lengths))),
        "input_lengths": np.array(lengths),
        "scales": np.array([0, 1, 0], np.float32),
    }


def compare(voice: Path, library: Path, threads: int, seconds: float) -> bool:
    session, agrees = onnxruntime_session(voice, threads), True
    print(f"{cpu_model()}, threads: {threads}")
    print("phonemes   samples     error  nnkiln ms  ONNX Runtime ms  speed")
    with nnkiln.load(library, threads) as net:
        for lengths in BATCHES:
            feed = texts(lengths)
            ours, theirs = partial(net.run, feed), partial(session.run, None, feed)
            (found,), (expected,) = ours(), theirs()
            error = np.inf
            if found.shape == expected.shape:
                error = np.abs(found - expected).max() / np.abs(expected).max()
            agrees &= bool(error <= _TOLERANCE)
            timings = time_interleaved({"ours": ours, "theirs": theirs}, seconds, blocks=3)
            a, b = (timing.median_ms for timing in timings.values())
            label = "+".join(map(str, lengths))
            print(f"{label:>8} {found.size:9} {error:9.1e} {a:10.1f} {b:16.1f} {b / a:5.2f}x")
    return agrees


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("voice", type=Path)
    parser.add_argument("--library", type=Path, help="one that was compiled from the voice")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=1.0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="nnkiln-") as folder:
        library = options.library or nnkiln.compile(options.voice, Path(folder, "voice.so"))
        return int(not compare(options.voice, library, options.threads, options.seconds))


if __name__ == "__main__":
    sys.exit(main())
