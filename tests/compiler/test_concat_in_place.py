"""Concatenations whose parts are computed straight into the whole."""

import numpy as np

from core_cases import Cases, np_convolve, np_softmax, taps, window
from nnkiln.compiler.fusion import concat as in_place
from nnkiln.compiler.ops import elementwise as e
from nnkiln.compiler.ops.convolution import convolve, max_pool
from nnkiln.compiler.ops.guards import gather
from nnkiln.compiler.ops.linear import matmul
from nnkiln.compiler.ops.movement import concat, narrow, reshape, transpose
from nnkiln.compiler.ops.reduction import reduce, softmax
from nnkiln.ir.graph import constant

SAME = window((3, 3), before=1)


def check(c, monkeypatch, *extents):
    """Run the cases, with small parts in place too. Return how many results were in place."""
    placed = set()

    class Noted(in_place.Placement):
        def __init__(self, whole, region):
            super().__init__(whole, region)
            placed.add(whole)

    monkeypatch.setattr(in_place, "Placement", Noted)
    monkeypatch.setattr(in_place, "_MIN_PART_SIZE", 0)
    monkeypatch.setattr(in_place, "_MIN_RUN_LENGTH", 0)
    c.check(*extents)
    return len(placed)


def test_a_dense_block(tmp_path):
    c = Cases(tmp_path / "m.so")
    layers = [
        (window((1, 1)), 1, 5),
        (SAME, 1, 3),
        (SAME, 32, 32),
        (window((2, 1), 1, 1, (1, 0), 0), 1, 9),
    ]
    with c.case("block", "winograd", "depthwise"):
        x = c.input(2, 13, 14, 24)
        y, weights = e.relu(x), []
        for shape, groups, filters in layers:
            weights.append(c.constant(filters, *shape.size, y.shape[-1] // groups))
            y = concat(y, convolve(y, weights[-1], shape, groups), axis=3)
        last = c.constant(30, 3, 3, y.shape[-1])

        def oracle(x, *weights):
            y = x.clip(0)
            for (shape, groups, _), weight in zip(layers, weights, strict=True):
                y = np.concatenate([y, np_convolve(y, weight, shape, groups)], 3)
            return y

        c.expect(y, oracle, x, *weights)
        c.expect(
            convolve(y, last, SAME),
            lambda last, *rest: np_convolve(oracle(*rest), last, SAME),
            *(last, x, *weights),
            tolerance=2e-5,
        )
    c.check()


def test_parts_that_others_read(tmp_path, monkeypatch):
    c = Cases(tmp_path / "m.so")
    with c.case("readers", "banded", "winograd", "matmul", "attention"):
        x, y, z = (c.input(2, 9, 10, channels) for channels in (3, 40, 1))
        a, b, d = map(e.negative, (x, y, z))
        c.expect(concat(a, b, d, axis=3), lambda *xs: -np.concatenate(xs, 3), x, y, z)
        for part, source, filters in (a, x, 4), (b, y, 40), (d, z, 1), (d, z, 2):
            w = c.constant(filters, 3, 3, part.shape[-1])
            result = convolve(part, w, SAME)
            c.expect(result, lambda x, w: np_convolve(-x, w, SAME), source, w, tolerance=2e-5)
        pooled = max_pool(a, window=SAME)
        c.expect(pooled, lambda x: np.max([t for _, t in taps(-x, SAME, -np.inf)], 0), x)
        w = c.constant(40, 5)
        c.expect(matmul(b, w), lambda y, w: -y @ w, y, w)
        weights = softmax(matmul(a, transpose(a, order=(0, 1, 3, 2))), axis=3)
        c.expect(matmul(weights, b), lambda x, y: np_softmax(x @ x.swapaxes(2, 3)) @ -y, x, y)
        c.expect(
            reduce(a, axes=(1, 2, 3), reducer="max"),
            lambda x: (-x).max((1, 2, 3), keepdims=True),
            x,
        )
        flat = reshape(narrow(a, 0, 1, 1), shape=(270,))
        c.expect(e.relu(flat), lambda x: (-x[1]).ravel().clip(0), x)
        at = constant(np.array([2, 0]))
        c.expect(gather(a, at, 3), lambda x: -x[..., [2, 0]], x)
    assert check(c, monkeypatch) == 1


def test_parts_that_cannot_be_strided_on_each_axis(tmp_path, monkeypatch):
    c = Cases(tmp_path / "m.so")
    for axis in range(3):
        with c.case(f"axis {axis}"):

            def shape(length, axis=axis):
                return [length if i == axis else n for i, n in enumerate((2, 3, 5))]

            x, y, none = c.input(*shape("n")), c.input(*shape(3)), c.input(*shape(0))
            k, twice, output, viewed = c.constant(*shape(1)), e.relu(x), e.relu(y), e.negative(y)
            inner = concat(twice, k, e.relu(none), viewed, axis=axis)

            def oracle(x, y, k, axis=axis):
                inner = np.concatenate([x.clip(0), k, -y], axis)
                return np.concatenate([x, x.clip(0), inner, y.clip(0), x.clip(0)], axis)

            c.expect(concat(x, twice, inner, output, twice, axis=axis), oracle, x, y, k)
            c.expect(output, lambda y: y.clip(0), y)
            c.expect(reshape(viewed, shape=(viewed.size,)), lambda y: -y.ravel(), y)
    assert check(c, monkeypatch, {"n": 0}, {"n": 1}, {"n": 11}) == 3


def test_nested_concatenations(tmp_path, monkeypatch):
    c = Cases(tmp_path / "m.so")
    with c.case("across another axis, and twice over"):
        x, w = c.input("n", 6), c.constant(6, 7)
        row = concat(matmul(x, w), softmax(x, axis=1), axis=1)
        whole = concat(row, e.negative(row), row, axis=0)

        def oracle(x, w):
            row = np.hstack([x @ w, np_softmax(x)])
            return np.vstack([row, -row, row])

        c.expect(reshape(whole, shape=(whole.size,)), lambda x, w: oracle(x, w).ravel(), x, w)
        c.expect(concat(whole, whole, axis=1), lambda x, w: np.tile(oracle(x, w), 2), x, w)
    with c.case("bytes, and a lone constant"):
        x, k = c.input("n", dtype="int8"), c.constant(1, dtype="int8")
        c.expect(concat(e.negative(x), k, x, axis=0), lambda x, k: np.hstack([-x, k, x]), x, k)
    assert check(c, monkeypatch, {"n": 0}, {"n": 1}, {"n": 37}) == 4


def test_many_single_columns_go_in_place(tmp_path):
    c = Cases(tmp_path / "m.so")
    with c.case("features"):
        xs = [c.input(300, 1) for _ in range(20)]
        c.expect(concat(*map(e.relu, xs), axis=1), lambda *xs: np.hstack(xs).clip(0), *xs)
    c.check()
    assert len(c.kernels()) == len(xs)
