"""Each GPU schedule against NumPy, on every accelerator here, with options chosen at random."""

import os
import random
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from core_cases import Cases, np_convolve, np_gelu, np_softmax, window
from nnkiln.compiler import build
from nnkiln.compiler.build import link_program, lower
from nnkiln.compiler.codegen.kernels import build_kernels
from nnkiln.compiler.ops import elementwise as e
from nnkiln.compiler.ops.arithmetic import gelu
from nnkiln.compiler.ops.convolution import convolve
from nnkiln.compiler.ops.linear import attention, matmul
from nnkiln.compiler.ops.movement import concat, transpose
from nnkiln.compiler.ops.quantized import integer_convolve, integer_matmul
from nnkiln.compiler.ops.reduction import mean, reduce, softmax
from nnkiln.compiler.options import CompileOptions
from nnkiln.ir.graph import Graph, constant
from nnkiln.runtime.drivers import accelerators
from nnkiln.schedules.choices import Choices
from nnkiln.schedules.gpu import dispatch
from nnkiln.targets.catalog import resolve


class ChosenCases(Cases):
    """Sets every knob of a schedule at random."""

    def build(self):
        rng = random.Random(int(os.environ.get("NNKILN_TEST_SEED", 0)))
        lowered, lowerings = lower(self.graph(), self.cpu, self.options.for_schedules), []
        for lowering in lowered.lowerings:
            declared = Choices()
            with self.builder.active():
                dispatch.emit(lowering.computation(), self.cpu, declared)
            # This knob's value decides which others are declared.
            declared.offered.pop("by rows", None)
            config = {knob: rng.choice(labels) for knob, labels in declared.offered.items()}
            lowerings.append(replace(lowering, choices=config))
        kernels = build_kernels(lowerings, self.cpu, lambda *_: None)
        return link_program(lowered.program(kernels), kernels, self.path, self.cpu)


@pytest.fixture(params=["opencl", "cuda"])
def c(request, tmp_path):
    if request.param not in {found.api for found in accelerators()}:
        pytest.skip(
            f"there is no {request.param} device; Debian's pocl-opencl-icd is one for OpenCL"
        )
    return ChosenCases(tmp_path / "m.so", resolve(request.param))


def product(c, left, right, make_right, **tolerance):
    with c.case(f"{left} @ {right} {make_right.__name__}", "matmul"):
        a, b = c.input(*left), make_right(*right)
        c.expect(matmul(a, b), np.matmul, a, b, **tolerance)


def convolution(c, schedule, image, filters, shape, groups=1, make_weight=None, **tolerance):
    with c.case(f"{image} {filters} {shape} {groups}", schedule):
        x, bias = c.input(*image), c.constant(filters)
        w = (make_weight or c.constant)(filters, *shape.size, image[-1] // groups)
        c.expect(
            e.relu(e.add(convolve(x, w, shape, groups), bias)),
            lambda x, w, bias: np.maximum(np_convolve(x, w, shape, groups) + bias, 0),
            *(x, w, bias),
            **tolerance,
        )


def test_matmuls(c):
    product(c, (37, 2100), (2100, 50), c.constant)
    product(c, (2, 1, 7, 12), (3, 12, 9), c.constant)
    product(c, (2, 9, "k"), (2, "k", "n"), c.input)
    with c.case("any count of rows, and an epilogue", "matmul"):
        x, w, b, r = c.input("m", 24), c.constant(24, 20), c.constant(20), c.input(20, "m")
        result = e.add(transpose(gelu(e.add(matmul(x, w), b)), order=(1, 0)), r)
        c.expect(result, lambda x, w, b, r: np_gelu(x @ w + b).T + r, x, w, b, r)
    with c.case("bytes", "matmul"):
        a, zero = c.input(5, 70, dtype="uint8"), c.input(dtype="uint8")
        b = c.constant(70, 12, dtype="int8")
        result = integer_matmul(a, zero, b, constant(np.int8(0)))
        c.expect(result, lambda a, zero, b: (a.astype(int) - zero) @ b.astype(int), a, zero, b)
    rows = [0, 1, 48, 49, 384, 385, 3072, 3073]
    c.check(*({"m": m, "k": i * 37 % 100, "n": m % 45} for i, m in enumerate(rows)))


def test_convolutions(c):
    padded = window((3, 3), before=1)
    convolution(c, "convolution", (1, 7, 7, 128), 40, padded)
    convolution(
        c, "convolution", (1, 9, "w", 3), 10, window((5, 3), (2, 1), (1, 2), (2, 0), (0, 4))
    )
    convolution(c, "convolution", (2, 3, 4, 5, 8), 6, window((2, 3, 2), 2, before=1), 2, c.input)
    convolution(c, "depthwise", (2, 6, "w", 8), 8, window((3, 3), 2, before=1), 8)
    convolution(c, "depthwise", (1, 5, 5, 3), 6, padded, 3)
    with c.case("bytes", "convolution"):
        x, w = c.input(1, 5, 6, 8, dtype="uint8"), c.constant(7, 3, 3, 8, dtype="int8")
        result = integer_convolve(x, constant(np.uint8(201)), w, constant(np.int8(0)), padded)
        c.expect(result, lambda x, w: np_convolve(x.astype(int) - 201, w.astype(int), padded), x, w)
    c.check({"w": 1}, {"w": 2}, {"w": 70})


def test_attention(c):
    def masks(shape):
        mask = np.tril(np.full(shape, -np.inf), -1)  # the last rows are -inf throughout
        mask[:1, 1:2], mask[1:2, -1:] = np.nan, np.inf
        return mask

    def oracle(q, k, v, mask, zero_nans):
        weights = np_softmax(q @ k * 0.3 + mask)
        return (np.nan_to_num(weights) if zero_nans else weights) @ v

    for depth, features, zero_nans in (16, 72, False), (5, 7, True):
        with c.case(f"{depth} {features}", "attention"):
            q, k = c.input(2, "q", depth), c.input(1, depth, "s")
            v, mask = c.input(2, "s", features), c.input("q", "s", make=masks)
            c.expect(
                attention(q, k, v, mask, scale=0.3, zero_nans=zero_nans),
                lambda *xs, zero_nans=zero_nans: oracle(*xs, zero_nans),
                *(q, k, v, mask),
            )
    c.check(*({"q": q, "s": s} for q, s in [(1, 1), (3, 0), (0, 3), (17, 9), (140, 131), (5, 300)]))


def test_reductions_and_rows(c):
    with c.case("rows", "rows"):
        x, fixed = c.input(3, "n"), c.input(5, 100)
        c.expect(softmax(x, axis=1), np_softmax, x)
        c.expect(softmax(fixed, axis=1), np_softmax, fixed)
    with c.case("teams", "reduction"):
        image, y = c.input(2, 49, 20), c.input(3, "n", dtype="int8")
        c.expect(mean(image, [1]), lambda x: x.mean(1, keepdims=True), image)
        largest = reduce(y, axes=(1,), reducer="max")
        c.expect(largest, lambda y: y.max(1, keepdims=True, initial=-128), y)
    with c.case("exact arithmetic", "elementwise"):
        h, f, i = (c.input("n", 4, dtype=dtype) for dtype in ("float16", "float32", "int64"))
        for x in h, f, i:
            result = concat(x, e.add(e.multiply(x, x), x), axis=1)
            c.expect(result, lambda x: np.hstack([x, x * x + x]), x, tolerance=0, widen=False)
    c.check(*({"n": n} for n in (0, 1, 33, 5000)))


@pytest.fixture
def tensor_cores(c, monkeypatch):
    """On OpenCL, `mma.h` stands in for the instruction."""
    if c.cpu.has_tensor_cores:
        return
    if not os.environ.get("NNKILN_TEST_ALL_CASES"):
        pytest.skip("emulating tensor cores takes over a minute; make test-opencl does it")
    c.cpu, real = replace(c.cpu, has_tensor_cores=True), build.build_device_code
    stand_in = Path(__file__).with_name("mma.h").read_text()

    def build_with_stand_in(sources, preamble, gpu):
        start = re.compile(r"__kernel .*\{$", re.MULTILINE)
        sources = {name: start.sub(r"\g<0> BOARD;", text) for name, text in sources.items()}
        return real(sources, preamble + stand_in, gpu)

    monkeypatch.setattr(build, "build_device_code", build_with_stand_in)


def test_tensor_cores(c, tensor_cores):
    """The operands are exact in float16, so that the usual tolerance holds."""
    c.options, usual = CompileOptions(precision="float16"), c.random
    c.random = lambda shape, dtype: usual(shape, "float16").astype(dtype)
    for left, right in ((37, 2100), (2100, 50)), (("m", 72), (72, 130)), ((2, 5, 9), (2, 9, 3)):
        product(c, left, right, c.constant)
    convolution(c, "warps", (1, 7, 7, 128), 40, window((3, 3), before=1))
    convolution(c, "warps", (2, 20, 9, 3), 10, window((5, 3), 2, before=1))
    c.check(*({"m": m} for m in (1, 49, 385, 3073)))


def test_only_the_tile_for_the_tuned_rows_matters(graph_builder, tmp_path):
    c = Cases(tmp_path / "m.so", resolve("opencl"))
    x = c.input("m", 24)
    graph = Graph({"x": x}, {"y": matmul(x, c.constant(24, 20))})
    (lowering,), choices = lower(graph, c.cpu, c.options.for_schedules).lowerings, Choices()
    dispatch.emit(lowering.computation(), c.cpu, choices)
    for rows, near in (1, 16), (48, 16), (49, 128), (3072, 1024), (10**6, 16384):
        declared = [q for q in choices.offered if choices.matters(q, {graph.symbols[0]: rows})]
        assert declared == [f"tile near {near} rows"]
