"""A result whose shape depends on data is written straight into its array, if that has room."""

import ctypes

import numpy as np
import pytest

import nnkiln
from small_models import model

SOURCE = """
g (int64 n, int64 first) => (int64[a] y, int64[a] z) {
    one = Constant <value = int64 {1}> ()
    end = Add(first, n)
    y = Range(first, end, one)
    z = Neg(y)
}
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return nnkiln.compile(model(SOURCE), tmp_path_factory.mktemp("late") / "m.so")


def test_results_that_grow_and_shrink_stay_the_callers(library):
    sizes = [50_000, 50_000, 50_001, 40_000, 9000, 9000, 0, 300_000, 300_000, 3, 300_000]
    with nnkiln.load(library) as net:
        kept = [net.run([np.array(n), np.array(first)]) for first, n in enumerate(sizes)]
        given = [np.zeros(300_000, "int64") for _ in range(2)]
        kept.append(net.run([np.array(7), np.array(len(sizes))], given))
    assert np.shares_memory(kept[-1][0], given[0])
    for first, (n, (y, z)) in enumerate(zip([*sizes, 7], kept, strict=True)):
        assert np.array_equal(y, np.arange(first, first + n)) and np.array_equal(z, -y)


def test_only_a_result_that_outgrows_the_last_is_copied(library, monkeypatch):
    copied, memmove = [], ctypes.memmove
    monkeypatch.setattr(ctypes, "memmove", lambda *x: copied.append(x[2]) or memmove(*x))
    with nnkiln.load(library) as net:
        for n in 50_000, 50_000, 40_000, 60_000, 60_000:
            net.run([np.array(n), np.array(0)])
    assert copied == [8 * 50_000] * 2 + [8 * 60_000] * 2


def test_a_failed_run_leaves_the_next_one_right(library):
    with nnkiln.load(library) as net:
        before, _ = net.run([np.array(50_000), np.array(0)])
        with pytest.raises(nnkiln.Error, match="cannot allocate"):
            net.run([np.array(2**50), np.array(0)])
        given = [np.zeros(50_000, "int64") for _ in range(2)]
        net.run([np.array(50_000), np.array(5)], given)
    assert np.array_equal(before, np.arange(50_000)) and np.array_equal(given[0], before + 5)
