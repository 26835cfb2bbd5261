"""SmolLM2-135M-Instruct beside llama.cpp and ONNX Runtime, with weights of 4 to 32 bits.

    python -m benchmarks.decoders [costs] [speed] [accuracy] [architectures] [--bits 4] ...

It downloads and builds what its folder lacks, and prints Markdown. Building llama.cpp takes some
minutes, and needs CMake and compilers for C and C++.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import nnkiln
from nnkiln.tools.peers import import_peer
from nnkiln.tools.timing import cpu_model

from ..suite import BUILD
from . import llama
from .accuracy import report_accuracy
from .architectures import ARCHITECTURES, report_architectures
from .costs import report_costs
from .files import Files
from .speed import Plan, report_speed
from .variants import BITS, EXPORTS, Variant, our_variants, peer_variants

# The costs come first, since the other reports use the libraries that they leave.
REPORTS = ("costs", "speed", "accuracy", "architectures")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not above 0")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.decoders",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("reports", nargs="*", help=f"default: all of {', '.join(REPORTS)}")
    add("--models-dir", type=Path, default=BUILD / "decoders", help="for models and llama.cpp")
    add("--exporter-python", type=Path, help="one that has benchmarks/requirements.txt")
    add("--bits", type=int, nargs="+", choices=BITS, default=BITS, help="widths of the weights")
    add("--only", choices=["nnkiln", "peers"], help="leave out the others")
    add("--export", choices=list(EXPORTS), default="genai", help="the float32 file to compile")
    add("--threads", type=positive, nargs="+", default=[1, 2], help="all but speed use the most")
    add("--prompts", type=positive, nargs="*", default=[128, 512], help="speed: their lengths")
    add("--contexts", type=positive, nargs="*", default=[32, 1024], help="speed: generate at these")
    add("--rounds", type=positive, default=3, help="speed: each engine's turns")
    add("--tokens", type=positive, default=1024, help="accuracy: how many to score")
    add("--architectures", nargs="+", choices=list(ARCHITECTURES), default=list(ARCHITECTURES))
    args = parser.parse_args()
    if unknown := sorted(set(args.reports) - set(REPORTS)):
        parser.error(f"unknown report {', '.join(unknown)}; choose from {', '.join(REPORTS)}")
    return args


def paragraphs(args: argparse.Namespace) -> Iterator[str]:
    files = Files(args.models_dir.absolute(), args.exporter_python)
    files.folder.mkdir(parents=True, exist_ok=True)
    variants: list[Variant] = []
    for bits in sorted(set(args.bits)):
        if args.only != "peers":
            variants += our_variants(bits, args.export)
        if args.only != "nnkiln":
            variants += peer_variants(bits)
    reports, threads = args.reports or REPORTS, max(args.threads)

    yield (
        f"{cpu_model()}. nnkiln {nnkiln.__version__}, ONNX Runtime "
        f"{import_peer('onnxruntime').__version__}, llama.cpp of {llama.PACKAGE} {llama.VERSION}."
    )
    if "costs" in reports:
        yield from report_costs(files, variants, threads)
    if "speed" in reports:
        plan = Plan(args.threads, args.prompts, args.contexts, args.rounds)
        yield from report_speed(files, variants, plan)
    if "accuracy" in reports:
        yield from report_accuracy(files, variants, threads, args.tokens)
    if "architectures" in reports:
        yield from report_architectures(files, args.architectures, threads)


if __name__ == "__main__":
    try:
        for paragraph in paragraphs(parse_arguments()):
            print(paragraph, end="\n\n", flush=True)
    except nnkiln.Error as error:
        sys.exit(f"error: {error}")
