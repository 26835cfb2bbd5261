"""The schedules for few channels, channels first, vectors and short rows, around their tiles."""

from dataclasses import replace
from functools import reduce

import numpy as np
import pytest

from core_cases import HOST, NARROWER, Cases, np_convolve, np_softmax, taps, window
from nnkiln.compiler.ops import elementwise as e
from nnkiln.compiler.ops.arranging import tile
from nnkiln.compiler.ops.broadcasting import stretched
from nnkiln.compiler.ops.convolution import (
    average_pool,
    channels_first,
    channels_last,
    convolve,
    max_pool,
)
from nnkiln.compiler.ops.gathering import gather_elements
from nnkiln.compiler.ops.linear import matmul
from nnkiln.compiler.ops.movement import narrow, pad, reshape, take, transpose
from nnkiln.compiler.ops.ranking import arg_extreme
from nnkiln.compiler.ops.reduction import softmax, standardize
from nnkiln.compiler.ops.scans import running_total
from nnkiln.ir.symbolic import Symbol, reshaped, substitute, symbol
from nnkiln.runtime.description import read_description

CPUS = pytest.mark.parametrize(
    "cpu", [HOST, pytest.param(NARROWER, marks=pytest.mark.slow)], ids=["host", "narrower"]
)
IMAGES = [{"h": h, "w": w} for h, w in ((5, 5), (6, 17), (9, 64), (21, 601))]


def by_planes(c, x, layer, oracle, *operands, **options):
    """Apply a layer for channels last to a feature map with channels first."""
    y = layer(transpose(x, order=channels_last(x)), *operands)

    def planes(x, *others):
        return np.moveaxis(oracle(np.moveaxis(x, 1, -1), *others), -1, 1)

    c.expect(transpose(y, order=channels_first(y)), planes, x, *operands, **options)


@CPUS
def test_planar_convolutions(tmp_path, cpu):
    c = Cases(tmp_path / "m.so", cpu)
    c.algorithm = "planar"
    for shape, filters, kernel, groups in [
        ((2, 3, "h", "w"), 2, window((3, 3), before=1), 1),
        ((1, 1, 19, 85), 9, window((5, 4), (2, 3), (1, 2), (4, 0), (1, 7)), 1),
        ((1, 6, "h", "w"), 12, window((3, 3), 2, before=1), 6),
        ((2, 12, 7, 9), 30, window((1, 1)), 3),
        ((1, 5, "h", "w"), 3, window((1, 1)), 1),
        ((1, 1, 1, 700), 1, window((1, 30), before=(0, 9)), 1),
    ]:
        with c.case(f"{shape}", "planar"):
            weight = c.constant(filters, *kernel.size, shape[1] // groups)
            by_planes(
                *(c, c.input(*shape)),
                lambda x, w, k=kernel, g=groups: e.relu(convolve(x, w, k, g)),
                lambda x, w, k=kernel, g=groups: np.maximum(np_convolve(x, w, k, g), 0),
                weight,
            )
    with c.case("from channels last", "planar"):
        x, weight, kernel = c.input(1, "h", "w", 19), c.input(1, 3, 3, 19), window((3, 3), before=1)
        c.expect(convolve(x, weight, kernel), lambda *x: np_convolve(*x, kernel), x, weight)
    c.check(*IMAGES)


def test_a_bias_and_an_activation_do_not_keep_a_convolution_from_writing_planes(tmp_path):
    kernel = window((3, 3), before=1)

    def steps(add_more):
        c = Cases(tmp_path / f"{add_more.__name__}.so")
        with c.case("edge"):
            x, weight, bias = c.input(1, 3, 40, 70), c.constant(24, 3, 3, 3), c.constant(24)
            y = convolve(transpose(x, order=channels_last(x)), weight, kernel)
            y = e.add(y, bias)
            y = e.multiply(y, e.relu(y))

            def oracle(x, weight, bias):
                y = np_convolve(np.moveaxis(x, 1, -1), weight, kernel) + bias
                return y * np.maximum(y, 0)

            planes = lambda *x: np.moveaxis(oracle(*x), -1, 1)  # noqa: E731
            c.expect(transpose(y, order=channels_first(y)), planes, x, weight, bias)
            add_more(c, y, oracle, x, weight, bias)
        c.check()
        return [step.schedule for step in read_description(c.path).steps]

    def nothing(*_):
        pass

    (only,) = steps(nothing)
    assert "planar" in only
    assert len(steps(Cases.expect)) > 1  # what another output needs is still stored


def test_filters_on_the_fly_leave_small_images_to_a_direct_convolution(tmp_path):
    c, kernel = Cases(tmp_path / "m.so", smallest=True), window((3, 3), before=1)
    for shape, filters in ((1, "h", "w", 160), 70), ((1, 40, 41, 32), 40):
        with c.case(f"{shape}", "on the fly"):
            x, weight = c.input(*shape), c.constant(filters, 3, 3, shape[-1])
            oracle = lambda *x: np_convolve(*x, kernel)  # noqa: E731
            c.expect(convolve(x, weight, kernel), oracle, x, weight, tolerance=2e-5)
    c.check(
        {"h": 1, "w": 1}, {"h": 2, "w": 3}, {"h": 8, "w": 8}, {"h": 5, "w": 13}, {"h": 50, "w": 47}
    )
    description = read_description(c.path)
    assert any(step.schedule.startswith("conv3x3") for step in description.steps)
    assert description.document["weight_bytes"] < 1.5 * 4 * 9 * (160 * 70 + 32 * 40)


@pytest.mark.parametrize(
    ("apart", "direct", "winograd"), [(1, (200, 2, 2), (200, 4, 4)), (12, (9, 19, 19), (1, 96, 96))]
)
def test_nearly_empty_tiles_go_to_a_direct_convolution(tmp_path, apart, direct, winograd):
    c = Cases(tmp_path / "m.so", smallest=apart == 1)
    kernel = window((3, 3), dilation=apart, before=apart)
    with c.case("dynamic", "winograd4", "on the fly"):
        x, weight = c.input("n", "h", "w", 64), c.constant(64, 3, 3, 64)
        oracle = lambda *x: np_convolve(*x, kernel)  # noqa: E731
        c.expect(convolve(x, weight, kernel), oracle, x, weight, tolerance=2e-5)
    c.check(*(dict(zip("nhw", size, strict=True)) for size in (direct, winograd)))
    launches = c.kernels()[0].plan.launches
    for size, name in (direct, "conv3x3"), (winograd, "winograd"):
        extents = dict(zip(map(Symbol, "nhw"), size, strict=True))
        used = [x.schedule for x in launches if substitute(x.tasks, extents)]
        assert used and all(x.startswith(name) for x in used)


def test_a_band_ends_with_a_dynamic_row(tmp_path):
    c = Cases(tmp_path / "m.so")
    c.algorithm = "banded"
    for kernel in window((4, 4), 4), window((3, 5), (1, 2), (1, 2), (1, 4), (2, 9)):
        with c.case(f"{kernel}", "banded"):
            x, weight = c.input(2, "h", "w", 3), c.constant(40, *kernel.size, 3)
            c.expect(
                convolve(x, weight, kernel), lambda *x, k=kernel: np_convolve(*x, k), x, weight
            )
    c.check(*IMAGES, {"h": 4, "w": 2100})


def test_a_reshape_of_dynamic_extents_keeps_its_vectors(tmp_path):
    c = Cases(tmp_path / "m.so")
    with c.case("tokens"):
        x = c.input(2, 24, "h", "w")
        tokens = reshape(x, shape=(2, 24, x.shape[2] * x.shape[3]))
        c.expect(transpose(tokens, order=(0, 2, 1)), lambda x: x.reshape(2, 24, -1).mT, x)
    c.check(*IMAGES, {"h": 0, "w": 3})
    n, w = symbol("n"), symbol("w")
    at = symbol("i"), 0, symbol("j"), symbol("k")  # of which nothing is known
    assert reshaped(at, (n, 1, w, 6), (n, w, 2, 3)) == (at[0], at[2], at[3] // 3, at[3] % 3)


@CPUS
def test_a_dynamic_image_reshaped_to_a_fixed_shape(tmp_path, cpu):
    c = Cases(tmp_path / "m.so", cpu)
    with c.case("channel shuffle"):
        x = c.input("n", "h", "w", 12)
        groups = reshape(transpose(x, order=(0, 3, 1, 2)), shape=(1, 2, 6, 600))
        shuffled = transpose(groups, order=(0, 2, 1, 3))
        c.expect(shuffled, lambda x: np.moveaxis(x, 3, 1).reshape(1, 2, 6, 600).swapaxes(1, 2), x)
    c.check({"n": 1, "h": 20, "w": 30}, {"n": 4, "h": 3, "w": 50}, {"n": 120, "h": 5, "w": 1})


@CPUS
def test_pools(tmp_path, cpu):
    c = Cases(tmp_path / "m.so", cpu)

    def largest(x, kernel):
        lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
        return reduce(np.maximum, (cells for _, cells in taps(x, kernel, lowest)))

    def mean(x, kernel):
        return sum(y for _, y in taps(x, kernel)) / sum(y for _, y in taps(x * 0 + 1, kernel))

    def with_nans(shape):
        return np.where(c.rng.random(shape) < 0.002, np.nan, c.random(shape))

    for shape, kernel, dtype in [
        ((2, 3, "h", "w"), window((3, 3), before=1), "float32"),
        ((1, 2, "h", "w"), window((3, 7), (2, 3), (2, 1), (1, 3), (0, 2)), "int8"),
        ((1, 5, 301), window((9,), 4, before=4), "float16"),
        ((1, 2, 5, 6, 37), window((2, 3, 2), 2, before=(0, 1, 1)), "float32"),
        # Few outputs in a row, so vectors go along the taps.
        ((2, 3, 58), window((58,)), "float32"),
        ((1, 3, "h", "w"), window((2, 7), (1, 7), before=(0, 1)), "float32"),
        ((1, 2, "h", "w"), window((1, 70), (1, 50), before=(0, 33)), "int8"),
        ((1, 2, 700), window((100,), 100), "float16"),
    ]:
        with c.case(f"{shape} {kernel}", "planar"):
            x = c.input(*shape, dtype=dtype, make=with_nans if "float" in dtype else None)
            by_planes(
                c, x, lambda x, k=kernel: max_pool(x, window=k), lambda x, k=kernel: largest(x, k)
            )
            if "float" in dtype:
                by_planes(
                    c,
                    x,
                    lambda x, k=kernel: average_pool(x, window=k),
                    lambda x, k=kernel: mean(x, k),
                )
    with c.case("channels last", "pool5x5"):
        x, kernel = c.input(1, "h", "w", 70, make=with_nans), window((5, 5), (1, 2), before=2)
        c.expect(max_pool(x, window=kernel), lambda x: largest(x, kernel), x)
        c.expect(average_pool(x, window=kernel), lambda x: mean(x, kernel), x)
    c.check(*IMAGES)


@CPUS
def test_transposes_and_irregular_loads(tmp_path, cpu):
    c = Cases(tmp_path / "m.so", cpu)
    for dtype in "bool", "uint8", "float16", "float32", "int64":
        with c.case(dtype):
            x = c.input("h", "w", dtype=dtype)
            c.expect(transpose(x, order=(1, 0)), np.transpose, x)
            x = c.input(41, 50, 3, dtype=dtype)
            c.expect(transpose(x, order=(2, 0, 1)), lambda x: x.transpose(2, 0, 1), x)
            x = c.input(4, 9, 37, dtype=dtype)
            c.expect(transpose(x, order=(1, 2, 0)), lambda x: x.transpose(1, 2, 0), x)
            for shape in (
                (2, 17, 1030),
                (1, 1041, 16),
                (2, "w", 19),
                (1, 35, "w"),
            ):  # tiles that overlap, across tasks too
                x = c.input(*shape, dtype=dtype)
                c.expect(transpose(x, order=(0, 2, 1)), lambda x: x.mT, x)
    with c.case("others"):
        x, y = c.input(2, 270, 5, 7), c.input(2, 5, 7, 270)
        c.expect(
            e.add(transpose(x, order=(0, 2, 3, 1)), y), lambda x, y: np.moveaxis(x, 1, 3) + y, x, y
        )
        x = c.input(3, 9, 61)
        c.expect(transpose(x, order=(1, 2, 0)), lambda x: x.transpose(1, 2, 0), x)
        c.expect(narrow(x, 2, 60, 31, -2), lambda x: x[..., ::-2], x)
        c.expect(tile(x, [1, 2, 3]), lambda x: np.tile(x, [1, 2, 3]), x)
        x, margins = c.input("h", "w"), {"before": (1, 4), "after": (0, 3), "value": 0}
        for mode in "reflect", "edge", "wrap":
            c.expect(
                pad(x, mode=mode, **margins), lambda x, m=mode: np.pad(x, [(1, 0), (4, 3)], m), x
            )
        at = c.input("h", "w", dtype="int32", make=lambda shape: c.rng.integers(-5, 5, shape))
        c.expect(gather_elements(x, at, 1), lambda *x: np.take_along_axis(*x, 1), x, at)
        table, codes = c.constant(256, dtype="int8"), c.input("h", "w", dtype="uint8")
        c.expect(take(table, codes, axis=0), np.take, table, codes)
    c.check(*IMAGES, {"h": 300, "w": 259})


@CPUS
def test_products_with_vectors(tmp_path, cpu):
    c = Cases(tmp_path / "m.so", cpu)
    with c.case("dynamic", "gemv by rows", "gemv by dots", "pack"):
        a, b = c.input("m", "k"), c.input("k", "n")
        c.expect(matmul(a, b), np.matmul, a, b)
    with c.case("transposed", "gemv by dots"):
        a, b = c.input(3, 2, "k"), c.input(3, "n", "k")
        c.expect(matmul(a, transpose(b, order=(0, 2, 1))), lambda a, b: a @ b.mT, a, b)
    with c.case("left transposed", "gemv by rows"):
        a, b = c.input("k", 531), c.input("k", "n")
        c.expect(matmul(transpose(a, order=(1, 0)), b), lambda a, b: a.T @ b, a, b)
        a, b = c.input(2, 43, "n"), c.constant(2, 43, 3)
        c.expect(matmul(transpose(a, order=(0, 2, 1)), b), lambda a, b: a.mT @ b, a, b)
    with c.case("constant", "gemv by dots"):
        a, b = c.input("m", 77), c.constant(77, 3)
        c.expect(matmul(a, b), np.matmul, a, b)
    with c.case("long and flat", "gemv"):
        a, b = (c.given(np.full(shape, 0.7, "float32")) for shape in ((1, 300_000), (300_000, 5)))
        c.expect(matmul(a, b), np.matmul, a, b)
    sizes = (1, 1, 1), (1, 67, 1100), (10, 9, 17), (11, 33, 4), (11, 33, 5), (37, 0, 2), (2, 0, 9)
    c.check(*(dict(zip("mkn", size, strict=True)) for size in sizes))


@CPUS
def test_panels_that_one_task_reads_are_packed_by_it(tmp_path, cpu):
    c = Cases(tmp_path / "m.so", replace(cpu, l2_bytes=256 << 10))  # which gets K sliced
    with c.case("few rows", "matmul"):
        a, b, turned = c.input(13, 1200), c.input(1200, 75), c.input(75, 1200)
        c.expect(matmul(a, b), np.matmul, a, b)
        c.expect(matmul(a, transpose(turned, order=(1, 0))), lambda a, b: a @ b.T, a, turned)
    with c.case("batches of few rows", "matmul"):
        for columns in 6, 70:
            a, b = c.input(40, 17, 150), c.input(40, 150, columns)
            c.expect(matmul(a, b), np.matmul, a, b)
    c.check()
    assert not any(step.schedule == "pack" for step in read_description(c.path).steps)


def test_running_totals_in_strips(tmp_path):
    c = Cases(tmp_path / "m.so")
    with c.case("strips"):
        for x in c.input(2, 5, 3, 700), c.input(1, 3, "h", "w"):
            c.expect(running_total(x, axis=1, combine="sum"), lambda x: x.cumsum(1), x)
    c.check(*IMAGES, {"h": 0, "w": 4}, {"h": 32, "w": 32})


def test_short_dynamic_rows(tmp_path):
    c = Cases(tmp_path / "m.so")
    with c.case("softmax", "rows", "reduction"):
        x = c.input("a", "b")
        c.expect(softmax(x, axis=1), np_softmax, x)
        c.expect(arg_extreme(x, 1, "int64", True), lambda x: x.argmax(1, keepdims=True), x)
    with c.case("broadcast"):
        y = c.input("c", "d")
        c.expect(e.subtract(*stretched([x, y])), np.subtract, x, y)
    sizes = (70, 3, 70, 3), (70, 3, 70, 1), (1, 16, 35, 16), (35, 17, 35, 17), (0, 1, 1, 5)
    sizes += (70, 64, 1, 1), (70, 65, 1, 1), (2, 3001, 1, 1)
    c.check(*(dict(zip("abcd", size, strict=True)) for size in sizes))


def test_a_norm_over_dynamic_axes_goes_row_by_row(tmp_path):
    c = Cases(tmp_path / "m.so")
    with c.case("norm", "rows"):
        x = c.input(2, 5, "h", "w")

        def oracle(x):
            centred = x - x.mean((2, 3), keepdims=True)
            return centred / np.sqrt(x.var((2, 3), keepdims=True) + 1e-5)

        c.expect(standardize(x, (2, 3), 1e-5), oracle, x)
    c.check(*IMAGES)
