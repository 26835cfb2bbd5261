"""What llvm-mca predicts for each precision's microkernel, on processors that are not at hand.

    python -m benchmarks.inner_loops [--mca llvm-mca]     (from LLVM 18 on)

It takes every load to hit L1, so the figures are peaks.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import nnkiln

from .report import markdown_table

# A target and its features, the precision, the multiply-add, its products, and llvm-mca's model.
_ARM, _X86 = ("aarch64", "neoverse-v1"), ("x86_64", "znver4")
_KERNELS = (
    ("aarch64-dotprod", None, "float32", "fmla", 4, _ARM),
    ("aarch64-dotprod", None, "float16", "fmla", 8, _ARM),
    ("aarch64-i8mm", "+bf16", "bfloat16", "bfdot", 8, _ARM),
    ("aarch64-dotprod", None, "int8", "sdot", 16, _ARM),
    ("aarch64-i8mm", None, "int8", "smmla", 32, _ARM),
    ("x86-64-v4", None, "float32", "vfmadd", 16, _X86),
    ("x86-64-v4", "+avx512bf16", "bfloat16", "vdpbf16ps", 32, _X86),
    ("x86-64-v4", "+avx512vnni", "int8", "vpdpbusd", 64, _X86),
)
_ITERATIONS = 100


def inner_loop(target: str, mattr: str | None, precision: str, instruction: str) -> str:
    """Return the basic block of a matmul that has the most of this instruction."""
    b = nnkiln.Builder()
    weight = np.random.default_rng(0).standard_normal((512, 192), np.float32)
    b.output(b.matmul(b.input("x", "float32", (168, 512)), weight), name="y")
    with tempfile.TemporaryDirectory() as folder:
        options = {"target": target, "mattr": mattr, "precision": precision, "dump": folder}
        nnkiln.compile(b, Path(folder, "model.so"), **options)  # type: ignore[arg-type]
        text = "".join(path.read_text() for path in Path(folder).glob("*.s"))
    blocks: list[str] = re.split(r"^(?:\.LBB\w+:.*|\t(?:b\.\w+|cbn?z|j\w+)\t.*)$", text, flags=re.M)
    return max(blocks, key=lambda block: block.count(f"\t{instruction}"))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.inner_loops", description=__doc__)
    parser.add_argument("--mca", default="llvm-mca")
    mca, rows = parser.parse_args().mca, []
    for target, mattr, precision, instruction, products, (triple, model) in _KERNELS:
        loop = inner_loop(target, mattr, precision, instruction)
        command = [mca, f"-mtriple={triple}", f"-mcpu={model}", f"-iterations={_ITERATIONS}"]
        report = subprocess.check_output(command, input=loop, text=True)
        (cycles,) = re.findall(r"Total Cycles: +(\d+)", report)
        rate = loop.count(f"\t{instruction}") * products * _ITERATIONS / int(cycles)
        rows.append([model, precision, f"`{instruction}`", f"{rate:.1f}"])
    print(markdown_table(["Processor", "Precision", "Instruction", "Products a cycle"], rows))


if __name__ == "__main__":
    main()
