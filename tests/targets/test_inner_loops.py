"""Reads the assembly of each target's matrix product: vector multiply-adds, and no spills."""

import importlib
import re
from pathlib import Path

import numpy as np
import pytest

from nnkiln.compiler.codegen.kernels import build_kernels
from nnkiln.compiler.codegen.lowering import Lowering
from nnkiln.compiler.fusion.groups import fuse
from nnkiln.compiler.ops.linear import matmul
from nnkiln.compiler.ops.quantized import integer_matmul
from nnkiln.compiler.passes.pipeline import simplify
from nnkiln.ir.graph import Graph, Tensor, constant
from nnkiln.ir.problems import ScheduleOptions
from nnkiln.ir.symbolic import symbol
from nnkiln.targets import portable
from nnkiln.targets.custom import customize

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).resolve().parents[2])
    inner_loop = importlib.import_module("benchmarks.inner_loops").inner_loop

pytestmark = pytest.mark.usefixtures("graph_builder")

LOOP = re.compile(r"^(\.LBB\w+):((?:(?!^\.LBB).)*?)\s\1$", re.MULTILINE | re.DOTALL)
ON_THE_STACK = re.compile(r"\bsp\b|%rsp|Spill|Reload")
# 32-bit Arm has so few integer registers that with dynamic rows it reloads two addresses.
VECTOR_ON_THE_STACK = re.compile(r"^(?!\tldr\tr).*(\bsp\b|Spill|Reload)")
BY_LANE = r"fmla\tv\d+\.4s, v\d+\.4s, v\d+\.s\[[0-3]\]"
# The instructions that each multiply-add of the tile must be.
MULTIPLY_ADDS = {
    "x86-64": [r"vfmadd\d+ps\t.*%ymm"],
    "x86-64-v2": [r"\tmulps\t", r"\taddps\t"],
    "x86-64-v3": [r"vfmadd\d+ps\t.*%ymm"],
    "x86-64-v4": [r"vfmadd\d+ps\t.*%zmm"],
    "aarch64": [BY_LANE],
    "aarch64-dotprod": [BY_LANE],
    "aarch64-i8mm": [BY_LANE],
    "armv7": [r"vfma\.f32\tq"],
    "riscv64-v": [r"vfma(cc|dd)\.vf\t"],
}


def assembly(x, result, cpu, folder):
    """Return the text of the product's code, and how many multiply-adds a turn of it takes."""
    graph = simplify(Graph({"x": x}, {"y": result}))
    (group,) = fuse(graph, set(graph.outputs.values()))
    lowering = Lowering(group, graph.symbols, ScheduleOptions(), {})
    (built,) = build_kernels([lowering], cpu, lambda *_: None, folder)
    rows, columns = re.search(r"(\d+)x(\d+)", built.plan.launches[-1].schedule).groups()
    registers = int(rows) * int(columns) * 4 // cpu.vector_bytes
    assert registers >= cpu.vector_registers // 2
    steps = 2 if cpu.architecture == "armv7" else 4
    return "".join(path.read_text() for path in folder.glob("*.s")), steps * registers


def assert_tight(text, count, patterns, spill=ON_THE_STACK):
    loops = [body for _, body in LOOP.findall(text)]
    full = [body for body in loops if all(len(re.findall(p, body)) == count for p in patterns)]
    assert full
    assert [line for body in full for line in body.splitlines() if spill.search(line)] == []


@pytest.mark.parametrize("rows", [168, symbol("rows")], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("cpu", portable.PROCESSORS, ids=lambda cpu: cpu.name)
def test_floats(cpu, rows, tmp_path):
    x = Tensor("float32", (rows, 256))
    product = matmul(x, constant(np.ones((256, 192), "f")))
    spill = VECTOR_ON_THE_STACK if cpu.architecture == "armv7" else ON_THE_STACK
    assert_tight(*assembly(x, product, cpu, tmp_path), MULTIPLY_ADDS[cpu.name], spill)


@pytest.mark.parametrize(
    ("cpu", "mattr", "pattern"),
    [
        (portable.AARCH64_DOTPROD, None, r"sdot\tv\d+\.4s, v\d+\.16b, v\d+\.4b\[[0-3]\]"),
        (portable.X86_64_V4, "+avx512vnni", r"vpdpbusd\t.*%zmm"),
    ],
    ids=["sdot", "vnni"],
)
def test_bytes(cpu, mattr, pattern, tmp_path):
    x, weight = Tensor("uint8", (168, 256)), constant(np.full((256, 192), -128, np.int8))
    product = integer_matmul(x, constant(np.uint8(3)), weight, constant(np.int8(0)))
    assert_tight(*assembly(x, product, customize(cpu, mattr=mattr), tmp_path), [pattern])


@pytest.mark.parametrize(
    ("target", "mattr", "precision", "pattern", "count"),
    [
        ("aarch64-i8mm", None, "int8", "smmla", 24),
        ("aarch64-dotprod", None, "float16", r"fmla\tv\d+\.8h, v\d+\.8h, v\d+\.h\[", 128),
        ("aarch64-dotprod", "+bf16", "bfloat16", "bfdot", 80),
        ("x86-64-v4", "+avx512bf16", "bfloat16", r"vdpbf16ps\t.*%zmm", 96),
    ],
    ids=["smmla", "float16", "bfdot", "vdpbf16ps"],
)
def test_fewer_bits(target, mattr, precision, pattern, count, tmp_path):
    loop = inner_loop(target, mattr, precision, re.match(r"\w+", pattern)[0])
    assert len(re.findall(pattern, loop)) >= count
    assert not ON_THE_STACK.search(loop)


def test_avx512_stores_a_ragged_edge_through_a_mask(tmp_path):
    x = Tensor("float32", (168, 256))
    product = matmul(x, constant(np.ones((256, 45), "f")))
    text, _ = assembly(x, product, portable.X86_64_V4, tmp_path)
    assert re.search(r"vmovups\t%zmm\d+, .*\{%k\d\}", text)
    assert "vextract" not in text
