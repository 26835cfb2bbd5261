"""GEMMs with dynamic rows call one microkernel between them."""

import re
from dataclasses import replace

import numpy as np
import pytest

from core_cases import HOST, OTHER_CPUS, Cases, np_convolve, window
from nnkiln.compiler.ops import elementwise as e
from nnkiln.compiler.ops.convolution import convolve
from nnkiln.compiler.ops.linear import matmul
from nnkiln.schedules.cpu.shared_microkernel import _MIN_STEPS as MIN_STEPS

CPUS = [HOST, *(pytest.param(cpu, marks=pytest.mark.slow) for cpu in OTHER_CPUS.values())]


@pytest.mark.parametrize("cpu", CPUS, ids=["host", *OTHER_CPUS])
def test_every_height_and_every_caller(tmp_path, cpu):
    c = Cases(tmp_path / "m.so", replace(cpu, l2_bytes=256 << 10))  # which gets K sliced
    for depth, columns in (MIN_STEPS + 3, 37), (2400, 70):
        with c.case(f"{depth}", "matmul"):
            a, b = c.input("n", depth), c.constant(depth, columns)
            c.expect(matmul(a, b), np.matmul, a, b)
    for name, shape, kernel in [
        (
            "conv1x5",
            (2, 1, "n", MIN_STEPS // 2 + 1),
            window((1, 5), dilation=(1, 3), before=(0, 6)),
        ),
        ("conv3x3", (1, 4, "n", MIN_STEPS // 2), window((3, 3), 2, 30, before=30)),
        ("winograd", (1, 1, "n", MIN_STEPS), window((1, 3), before=(0, 1))),
    ]:
        with c.case(name, name):
            x, weight = c.input(*shape), c.constant(96, *kernel.size, shape[-1])
            oracle = lambda *x, k=kernel: np_convolve(*x, k)  # noqa: E731
            c.expect(convolve(x, weight, kernel), oracle, x, weight, tolerance=2e-5)
    c.check(*({"n": n} for n in (*range(1, 36), 700)))
    gemms = [x for x in c.kernels() if re.match("matmul|conv|wino", x.plan.launches[-1].schedule)]
    assert len(gemms) == 5 and all(x.subroutines for x in gemms)


def test_layers_of_other_sizes_and_epilogues_share_one(tmp_path):
    c = Cases(tmp_path / "m.so")
    with c.case("layers"):
        for depth, finish in (MIN_STEPS, e.relu), (MIN_STEPS + 64, e.negative):
            a, b = c.input("n", depth), c.constant(depth, 192)
            c.expect(finish(matmul(a, b)), None)
    first, second = c.kernels()
    assert first.names != second.names
    assert len(first.subroutines) == 1 and first.subroutines == second.subroutines


@pytest.mark.parametrize("cpu", CPUS, ids=["host", *OTHER_CPUS])
def test_a_dynamic_or_long_k_is_summed_in_blocks(tmp_path, cpu):
    c = Cases(tmp_path / "m.so", cpu)
    with c.case("dynamic"):
        a, b = c.input(2, "n", "k"), c.input(2, "k", 70)
        c.expect(matmul(a, b), np.matmul, a, b)
    with c.case("long", "conv"):
        kernel = window((1, 7), before=(0, 3))
        x, weight = c.input(1, 1, "n", 801), c.constant(64, 1, 7, 801)
        c.expect(convolve(x, weight, kernel), lambda *x: np_convolve(*x, kernel), x, weight)
    sizes = [(n, k) for n in (11, 12, 14, 16, 17, 39) for k in (0, 1, 6, 255, 256, 515)]
    c.check(*({"n": n, "k": k} for n, k in [*sizes, (13, 40_003)]))
    assert [{x.is_long for x in kernels.subroutines} for kernels in c.kernels()] == [{True}] * 2
