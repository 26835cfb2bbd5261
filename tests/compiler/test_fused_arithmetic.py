"""Fusion and simplification keep IEEE arithmetic, and bad data is an error and never a signal."""

import numpy as np
import pytest

import nnkiln
from core_cases import Cases, np_convolve, np_softmax, taps, window
from nnkiln.compiler.ops import elementwise as e
from nnkiln.compiler.ops.arithmetic import clip, divide, remainder
from nnkiln.compiler.ops.convolution import average_pool, convolve, max_pool
from nnkiln.compiler.ops.guards import gather
from nnkiln.compiler.ops.linear import matmul
from nnkiln.compiler.ops.movement import arange
from nnkiln.compiler.ops.reduction import reduce, softmax
from nnkiln.ir.graph import constant
from nnkiln.ir.operator import from_known, number

AWKWARD = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1, -2.5, 1e8, 3e38, 1e-45, 7])


def scalar(value):
    return number(value, "float32")


def test_elementwise_chains_round_as_numpy_does(tmp_path):
    c = Cases(tmp_path / "m.so")
    with c.case("chains"):
        a, b = c.given(AWKWARD[:, None]), c.given(AWKWARD)
        for result, oracle in [
            (e.relu(e.add(a, b)), lambda a, b: np.maximum(a + b, 0)),
            (clip(e.multiply(a, b), -1, 6), lambda a, b: np.clip(a * b, -1, 6)),
            (e.maximum(a, b), np.maximum),
            (e.minimum(a, b), np.minimum),
            (e.maximum(scalar(np.nan), b), lambda a, b: np.maximum(np.nan, b)),
            (e.add(e.multiply(a, scalar(0)), b), lambda a, b: a * 0 + b),
            (e.subtract(e.add(a, b), b), lambda a, b: (a + b) - b),
            (e.add(e.add(b, scalar(1e8)), scalar(-1e8)), lambda a, b: b + 1e8 - 1e8),
            (e.subtract(b, b), lambda a, b: b - b),
            (e.quotient(b, b), lambda a, b: b / b),
            (e.quotient(scalar(1), e.add(b, scalar(0))), lambda a, b: 1 / (b + 0)),
            (e.quotient(e.quotient(b, scalar(3)), scalar(-4)), lambda a, b: b / 3 / -4),
            (e.equal(b, b), lambda a, b: b == b),
            (e.logical_not(e.less(a, b)), lambda a, b: ~(a < b)),
            (e.cast(b, dtype="bool"), lambda a, b: b.astype(bool)),
        ]:
            c.expect(result, oracle, a, b, tolerance=0, widen=False)
    c.check()


def test_nan_and_infinities_at_every_place_of_a_row(tmp_path):
    c = Cases(tmp_path / "m.so", winograd=False)  # which spreads a NaN to its whole tile
    rows = c.random((3 * 37, 37))
    for row in range(len(rows)):
        rows[row, row % 37] = AWKWARD[row // 37]
    with c.case("reductions"):
        x = c.given(rows)
        for name in "max", "min", "sum":
            result = e.relu(reduce(e.negative(x), axes=(1,), reducer=name))
            c.expect(result, lambda x, f=name: getattr(-x, f)(1, keepdims=True).clip(0), x)
        c.expect(softmax(x, axis=1), np_softmax, x)
        w = c.constant(37, 9)
        c.expect(e.relu(matmul(x, w)), lambda x, w: (x @ w).clip(0), x, w)
    with c.case("windows"):
        x, w, shape = c.given(rows.reshape(3, 1, 37, 37)), c.constant(5, 1, 3, 37), window((1, 3))
        for pool, combine in (max_pool, np.max), (average_pool, np.mean):
            c.expect(
                pool(x, window=shape),
                lambda x, f=combine: f([*dict(taps(x, shape)).values()], 0),
                x,
            )
        c.expect(e.relu(convolve(x, w, shape)), lambda x, w: np_convolve(x, w, shape).clip(0), x, w)
    c.check()


def test_without_winograd_a_nan_stays_in_its_windows(tmp_path):
    c = Cases(tmp_path / "m.so", winograd=False)
    image, shape = c.random((1, 16, 16, 32)), window((3, 3), before=1)
    image[0, 5, 6, 7], image[0, 15, 0, 0] = np.nan, np.inf
    with c.case("convolution"):
        x, w = c.given(image), c.constant(32, 3, 3, 32)
        c.expect(convolve(x, w, shape), lambda x, w: np_convolve(x, w, shape), x, w)
    c.check()


def test_constants_that_cancel_after_a_matmul_are_not_merged(tmp_path):
    """Adding and taking away 1.5 * 2**23 is a usual way to round."""
    c = Cases(tmp_path / "m.so")
    with c.case("rounding"):
        x, w = c.input(3, 4), constant(np.eye(4), "float32")
        result = e.add(e.add(matmul(x, w), scalar(1.5 * 2**23)), scalar(-1.5 * 2**23))
        c.expect(result, np.round, x, tolerance=0)
    c.check()


def test_integers_wrap(tmp_path):
    c = Cases(tmp_path / "m.so")
    for dtype in "int8", "int32", "int64":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        with c.case(dtype):
            a = c.given(np.array([low, low, high, 7, -7] * 7, dtype))
            b = c.given(np.array([-1, 1, -1, -2, 2] * 7, dtype))
            quotients = np.array([low, low, -high, -3, -3] * 7, dtype)
            c.expect(divide(a, b), lambda quotients=quotients: quotients)
            c.expect(remainder(a, b), lambda: np.array([0, 0, 0, 1, -1] * 7))
            c.expect(divide(a, number(-1, dtype)), np.negative, a)
            c.expect(e.less(a, e.add(a, number(1, dtype))), lambda a: a < a + 1, a)
    c.check()


def test_positions_are_int64_data_too(tmp_path):
    c, highest = Cases(tmp_path / "m.so"), np.iinfo(np.int64).max
    with c.case("positions"):
        x = c.input("n")
        at, zero = arange(length=x.shape[0]), number(0, "int64")
        hashed = e.multiply(at, number(2**62 + 5, "int64"))
        c.expect(e.less(hashed, zero), lambda x: np.arange(len(x)) * (2**62 + 5) < 0, x)
        shifted = e.subtract(at, number(3, "int64"))
        c.expect(e.less(shifted, number(highest, "int64")), lambda x: x == x, x)
    c.check({"n": 13})


def test_bad_data_names_its_node_and_the_network_goes_on(tmp_path):
    c = Cases(tmp_path / "m.so")
    table = c.constant(10, 9)
    with c.case("embedding"):
        c.expect(e.relu(gather(table, c.input("n", dtype="int64"), 0)), None)
    with c.case("ratio"):
        c.expect(divide(number(12, "int32"), c.input("m", dtype="int32")), None)
    ids, divisors = np.arange(-10, 10), np.arange(1, 40, dtype=np.int32)
    with nnkiln.load(c.build(), 3) as network:
        for bad in 10, -11, 2**32, 2**63 - 1, -(2**63):
            with pytest.raises(nnkiln.Error, match=f"embedding: .* -10 to 9, but is {bad}"):
                network.run([np.append(ids, bad), divisors])
        with pytest.raises(nnkiln.Error, match="ratio: integer division by zero"):
            network.run([ids, divisors - 20])
        rows, ratios = network.run([ids, divisors])
    np.testing.assert_array_equal(rows, table.data[ids].clip(0))
    np.testing.assert_array_equal(ratios, 12 // divisors)


def test_division_by_an_extent_of_zero_is_an_error(tmp_path):
    c = Cases(tmp_path / "m.so")
    with c.case("share"):
        x = c.input("n")
        c.expect(divide(c.input(2, dtype="int64"), from_known(x.shape[0], "int64")), None)
    with nnkiln.load(c.build()) as network:
        assert network.run([np.ones(3, "f"), np.int64([7, -7])])[0].tolist() == [2, -2]
        with pytest.raises(nnkiln.Error, match="share: integer division by zero"):
            network.run([np.ones(0, "f"), np.int64([7, -7])])
