"""At any extents, kernels stay inside their tensors and scratch, and junk reaches no result."""

import itertools
import mmap
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import nnkiln
from core_cases import HOST, Cases, np_convolve, np_softmax, taps, window
from fences import STRAYED, fenced_builds
from nnkiln.compiler.ops import elementwise as e
from nnkiln.compiler.ops.conv_transpose import convolve_transposed
from nnkiln.compiler.ops.convolution import convolve, max_pool
from nnkiln.compiler.ops.guards import gather
from nnkiln.compiler.ops.linear import matmul
from nnkiln.compiler.ops.movement import broadcast_to, narrow, pad, resolve_shape, transpose
from nnkiln.compiler.ops.procedures import procedure
from nnkiln.compiler.ops.quantized import integer_convolve
from nnkiln.compiler.ops.reduction import reduce, softmax
from nnkiln.compiler.ops.scans import running_total
from nnkiln.ir.graph import Tensor, constant
from nnkiln.ir.operator import Kind, operator

# Winograd's transforms cancel digits that a direct sum keeps.
WINOGRAD_TOLERANCE = 2e-5
# With this padding even an empty image has a result.
FULL, POINT = window((3, 3), before=2), window((1, 1))


class Fenced(Cases):
    def build(self):
        with fenced_builds():
            return super().build()


def every(**extents):
    return [dict(zip(extents, row, strict=True)) for row in itertools.product(*extents.values())]


def np_max_pool(shape, x):
    return np.max([cells for _, cells in taps(x, shape, -np.inf)], 0)


@operator(Kind.OPAQUE)
def stray(x, weight, at):
    """Touches each kind of memory at one of the positions `at`."""

    def write(p, task, x, weight, at, y):
        own = p.array("float32", [4])
        own[at[0]] = x[at[1]]
        y[at[2]] = own[at[0]] + weight[at[3]]

    return procedure([x, weight, at], [Tensor("float32", (4,))], 1, write)[0]


def test_the_fences_catch_a_kernel_that_strays(tmp_path):
    c = Fenced(tmp_path / "m.so")
    with c.case("stray"):
        c.expect(e.relu(stray(e.exp(c.input(4)), c.constant(4), c.input(4, dtype="int64"))), None)
    with nnkiln.load(c.build()) as network:
        for at in *np.eye(4, dtype=np.int64) * 4, *np.eye(4, dtype=np.int64) * -1:
            with pytest.raises(nnkiln.Error, match=STRAYED):
                network.run([np.zeros(4, "f"), at])
        (y,) = network.run([np.zeros(4, "f"), np.full(4, 3)])
    assert y[3] < 100 and not (y[:3] < 1e30).any()


def convolutions(c, schedule, image, *layers):
    with c.case(schedule, schedule):
        x = c.input(*image)
        y, weights = x, []
        for filters, shape, groups in layers:
            weights.append(c.constant(filters, *shape.size, y.shape[-1] // groups))
            y = convolve(y, weights[-1], shape, groups)

        def oracle(x, *weights):
            for (_, shape, groups), weight in zip(layers, weights, strict=True):
                x = np_convolve(x, weight, shape, groups)
            return x

        c.expect(y, oracle, x, *weights, tolerance=WINOGRAD_TOLERANCE)


def test_windows(tmp_path):
    c = Fenced(tmp_path / "m.so", replace(HOST, l2_bytes=64 << 10))
    image = ("n", "h", "w")
    convolutions(c, "winograd", (*image, 33), (17, FULL, 1))
    convolutions(c, "conv2x2", (*image, 17), (9, window((2, 2), before=1), 1))
    convolutions(c, "depthwise", (*image, 3), (3, window((3, 2), before=2), 3))
    convolutions(c, "chain", ("n", 5, 7, 3), (11, POINT, 1), (11, FULL, 11))
    with c.case("bytes", "banded"):
        x, w = c.input(*image, 3, dtype="uint8"), c.constant(5, 3, 3, 3, dtype="int8")
        y = integer_convolve(x, constant(3, "uint8"), w, constant(0, "int8"), FULL)
        c.expect(y, lambda x, w: np_convolve(x.astype("i") - 3, w, FULL), x, w)
    with c.case("pool"):
        x = c.input(*image, 5)
        c.expect(max_pool(x, window=FULL), partial(np_max_pool, FULL), x)
    c.check(*every(n=(0, 2), h=(0, 1, 6), w=(0, 1, 21)))


def test_a_register_of_lanes_that_are_all_past_a_row_is_not_loaded(tmp_path):
    """Given a mask that it can see through, LLVM loads the last quarter of these 32 lanes."""
    c, shape = Fenced(tmp_path / "m.so"), window((3,), before=1)
    with c.case("pool"):
        x = c.input(5, 19, 1)
        c.expect(max_pool(x, window=shape), partial(np_max_pool, shape), x)
    c.check()


def test_wide_windows_and_paddings_are_loops(tmp_path):
    c = Fenced(tmp_path / "m.so")
    convolutions(c, "planar", (1, 1, 2003, 1), (1, window((1, 2000)), 1))
    convolutions(c, "banded", (1, 1, 2003, 1), (16, window((1, 2000)), 1))
    convolutions(c, "depthwise", (1, 1, 30, 4), (4, window((1, 3), before=(0, 9001)), 4))
    c.check()


def test_a_size_that_is_never_stored_must_not_overflow(tmp_path):
    c = Cases(tmp_path / "m.so")
    with c.case("total"):
        shape = c.input("m", 0).shape[:1] + c.input("n", 0).shape[:1]
        c.expect(reduce(broadcast_to(c.input(1), shape=shape), axes=(0, 1), reducer="sum"), None)
    with nnkiln.load(c.build()) as network:

        def total(m, n):
            return network.run([np.ones((m, 0), "f"), np.ones((n, 0), "f"), np.ones(1, "f")])[0]

        for m, n, complaint in (2**32, 2**32, "overflows"), (2**30, 2**30, "total: .* at most"):
            with pytest.raises(nnkiln.Error, match=complaint):
                total(m, n)
        assert total(3, 5) == 15


def test_products_and_reductions(tmp_path):
    c = Fenced(tmp_path / "m.so")
    with c.case("product", "pack", "matmul"):
        a, b, bias = c.input("b", "m", "k"), c.input("b", "k", "n"), c.input("n")
        c.expect(e.add(matmul(a, b), bias), lambda a, b, bias: a @ b + bias, a, b, bias)
    with c.case("attention", "attention"):
        q, v = c.input("b", "m", "k"), c.input("b", "n", 5)
        y = matmul(softmax(matmul(q, b), axis=2), v)
        c.expect(y, lambda q, k, v: np_softmax(q @ k) @ v, q, b, v)
    with c.case("reductions", "rows", "reduction", "procedure"):
        c.expect(softmax(a, axis=2), np_softmax, a)
        y = reduce(a, axes=(1,), reducer="max")
        c.expect(y, lambda a: a.max(1, keepdims=True, initial=-np.inf), a)
        y = reduce(a, axes=(0, 2), reducer="product")
        c.expect(y, lambda a: a.prod((0, 2), keepdims=True), a)
        c.expect(running_total(a, axis=1, combine="sum"), lambda a: a.cumsum(1), a)
    c.check(*every(b=(0, 2), m=(0, 1, 7), k=(0, 9), n=(0, 19)))


def test_fixed_extents_of_zero_that_an_index_is_divided_by(tmp_path):
    c, shape = Cases(tmp_path / "m.so"), window((3,), stride=2)
    with c.case("no filters"):
        x, w = c.input(1, 5, 2), c.constant(0, 3, 2)
        c.expect(convolve(x, w, shape), lambda: np.zeros((1, 2, 0)))
        c.expect(convolve_transposed(x, w, shape), lambda: np.zeros((1, 11, 0)))
    c.check()
    with pytest.raises(nnkiln.Error, match="-1 cannot go with an extent of 0"):
        resolve_shape(Tensor("float32", (0, 0, 24)), [0, 0, -1])


@pytest.mark.parametrize("mode", ["edge", "reflect", "wrap"])
def test_an_empty_axis_can_be_padded_by_nothing(tmp_path, mode):
    c = Cases(tmp_path / "m.so")
    with c.case("pad"):
        x, amount = c.input("n"), c.input("m").shape[0]
        c.expect(pad(x, before=(amount,), after=(0,), mode=mode, value=0), None)
    with nnkiln.load(c.build()) as network:
        with pytest.raises(nnkiln.Error, match=f"{mode} mode"):
            network.run([np.ones(0, "f"), np.ones(1, "f")])
        assert network.run([np.ones(0, "f"), np.ones(0, "f")])[0].shape == (0,)


def test_an_empty_tensor_with_a_vast_axis_takes_no_work(tmp_path):
    c = Cases(tmp_path / "m.so")
    with c.case("rows"):
        x = c.input("rows", "n")
        c.expect(softmax(x, axis=1), None)
        c.expect(running_total(x, axis=1, combine="sum"), None)
    with nnkiln.load(c.build()) as network:
        assert [y.shape for y in network.run([np.zeros((2**50, 0), "f")])] == [(2**50, 0)] * 2


@pytest.mark.parametrize("rows", [2**16 + 3, "rows"])
def test_positions_past_32_bits(tmp_path, rows):
    """Pages that are never touched cost nothing."""
    c, side = Cases(tmp_path / "m.so"), 2**16 + 3
    with c.case("far corner"):
        x = c.input(rows, side, dtype="uint8")
        c.expect(gather(x, c.input(2, dtype="int32"), 0), None)
        corner = narrow(narrow(x, 0, x.shape[0] - 40, 40), 1, side - 50, 50)
        c.expect(reduce(transpose(corner, order=(1, 0)), axes=(1,), reducer="max"), None)
    array = np.frombuffer(mmap.mmap(-1, side * side), np.uint8).reshape(side, side)
    array[-40:, -50:] = c.random((40, 50), "uint8")
    with nnkiln.load(c.build()) as network:
        last, largest = network.run([array, np.int32([-1, side - 2])])
    np.testing.assert_array_equal(last, array[[-1, -2]])
    np.testing.assert_array_equal(largest[:, 0], array[-40:, -50:].max(0))
