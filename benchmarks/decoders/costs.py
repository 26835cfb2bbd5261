"""What a library costs: its size, the time and memory to compile it, and its first token."""

from __future__ import annotations

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import nnkiln

from ..report import markdown_table
from ..suite import HERE
from .files import Files
from .probe import PROMPT_TOKENS
from .sizes import weight_bytes
from .variants import Variant

_STARTS = 3
_SAMPLE_SECONDS = 0.25  # reading a large process's memory map takes milliseconds of a core
_TITLES = (
    *("Library", "File (MB)", "Library (MB)", "Over its weights"),
    *("Compile (s)", "Peak (MB)", "Over the file", "First token (ms)"),
)


def report_costs(files: Files, variants: Sequence[Variant], threads: int) -> Iterator[str]:
    rows = [_row(files, variant, threads) for variant in variants if variant.ours]
    yield (
        "Compiling with an empty cache, and the peak memory of all its processes. The first token "
        f"is timed from `load` in a new process, after a prompt of {PROMPT_TOKENS}, with threads: "
        f"{threads}. With `weights=`, the weights are the model's matrices at that width."
    )
    yield markdown_table(_TITLES, rows)


def _row(files: Files, variant: Variant, threads: int) -> list[object]:
    model = files.path(variant.file)
    library = files.library_path(model, variant.options)
    print(f"compiling {variant.name}", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="nnkiln-") as cache:
        options = json.dumps(variant.options)
        with _probe("compile", model, library, options, NNKILN_CACHE_DIR=cache) as process:
            peak = _peak_memory(process)
            compile_seconds = _seconds(process)
    starts = [_seconds(_probe("first-token", library, threads)) for _ in range(_STARTS)]

    file_bytes = sum(part.stat().st_size for part in model.parent.glob(f"{model.name}*"))
    narrowed = "weights" in variant.options
    weights = weight_bytes(files.config(), variant.bits) if narrowed else file_bytes
    size = library.stat().st_size
    return [
        variant.name,
        f"{file_bytes / 1e6:.0f}",
        f"{size / 1e6:.1f}",
        f"{size / weights:.2f}",
        f"{compile_seconds:.1f}",
        f"{peak / 1e6:.0f}",
        f"{peak / file_bytes:.1f}",
        f"{statistics.median(starts) * 1e3:.0f}",
    ]


def _probe(*arguments: object, **environment: str) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "benchmarks.decoders.probe", *map(str, arguments)]
    return subprocess.Popen(
        command, cwd=HERE.parent, env=os.environ | environment, stdout=subprocess.PIPE
    )


def _seconds(process: subprocess.Popen[bytes]) -> float:
    output, _ = process.communicate()
    if process.returncode:
        raise nnkiln.Error(f"{process.args!r} failed; its messages are above")
    return float(output)


def _peak_memory(process: subprocess.Popen[bytes]) -> int:
    """Wait for a process. Its own high-water mark catches a peak between two samples."""
    peak = 0
    while process.poll() is None:
        own = _field(process.pid, "status", "VmHWM")
        # Forked workers share pages, of which the proportional size counts each once.
        together = sum(_field(pid, "smaps_rollup", "Pss") for pid in _family(process.pid))
        peak = max(peak, own, together)
        time.sleep(_SAMPLE_SECONDS)
    return peak


def _family(pid: int) -> Iterator[int]:
    yield pid
    try:
        children = [file.read_text() for file in Path(f"/proc/{pid}/task").glob("*/children")]
    except OSError:  # it has just ended
        return
    for child in " ".join(children).split():
        yield from _family(int(child))


def _field(pid: int, file: str, name: str) -> int:
    """Return a size in bytes, or 0 for a process that has ended."""
    try:
        text = Path(f"/proc/{pid}/{file}").read_text()
    except OSError:
        return 0
    found = re.search(rf"^{name}:\s*(\d+) kB", text, re.MULTILINE)
    return int(found[1]) * 1024 if found else 0
