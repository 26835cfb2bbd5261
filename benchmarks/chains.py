"""Times the compiler on long models, whose cost should grow as their length does.

python -m benchmarks.chains [NAME...]
"""

from __future__ import annotations

import argparse
import gc
import os
import tempfile
import time
from pathlib import Path

import onnx

import nnkiln

from .chain_models import CHAINS

_SHORT, _LONG = 1000, 10_000


def compile_seconds(model: onnx.ModelProto) -> float:
    """Only the kernels that the cache lacks are built."""
    with tempfile.TemporaryDirectory() as folder:
        gc.collect()
        start = time.perf_counter()
        nnkiln.compile(model, Path(folder, "chain.so"))
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CHAINS))
    names = parser.parse_args().names or list(CHAINS)
    if unknown := [name for name in names if name not in CHAINS]:
        parser.error(f"there is no chain {unknown[0]!r}; choose from {', '.join(CHAINS)}")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["NNKILN_CACHE_DIR"] = cache
        _report(names)


def _report(names: list[str]) -> None:
    print(f"| Chain | {_SHORT:,} nodes (s) | {_LONG:,} nodes (s) | Ratio |\n|---|---|---|---|")
    for name in names:
        # Kernels cost the same at any length, so building them first shows the growth of the rest.
        compile_seconds(CHAINS[name](_SHORT))
        short, long = (compile_seconds(CHAINS[name](nodes)) for nodes in (_SHORT, _LONG))
        print(f"| {name} | {short:.2f} | {long:.2f} | {long / short:.1f} |", flush=True)


if __name__ == "__main__":
    main()
