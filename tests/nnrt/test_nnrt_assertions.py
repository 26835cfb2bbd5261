"""ASSERT fails a run whatever becomes of its output."""

import numpy as np
import pytest

import nnkiln
from nnkiln import nnrt
from nnrt.harness import run


def test_each_assertion_is_checked(tmp_path):
    b = nnkiln.Builder()
    x, empty = b.input("x", "float32", [-1]), b.input("empty", "int8", [-1])
    flags = [b.input(f"flag{i}", "bool", [1]) for i in range(5)]
    b.output(b.assert_(flags[0], x, summarize=2))
    b.assert_(flags[1], x, summarize=9)
    b.assert_(flags[2], x)
    b.assert_(flags[3], empty, summarize=2)
    b.assert_(flags[4], [[7, 8], [9, 10]], summarize=3)
    b.assert_(True, x)
    endings = ["with 1.5, 2", "with 1.5, 2, 3", "is false", "with ", "with 7, 8, 9"]
    data = [np.array([1.5, 2, 3], "float32"), np.zeros(0, "int8")]
    with nnkiln.load(nnkiln.compile(b, tmp_path / "model.so")) as network:
        for i, ending in enumerate(endings):
            with pytest.raises(nnkiln.Error, match=rf"{i} \(ASSERT\).*{ending}$") as caught:
                network.run([*data, *(np.array([i != j]) for j in range(5))])
            assert caught.value.code == nnrt.ReturnCode.FAILED
        np.testing.assert_array_equal(network.run([*data, *[np.array([True])] * 5])[0], data[0])


def test_a_constant_assertion_fails_the_run_and_not_the_compilation(tmp_path):
    b = nnkiln.Builder()
    b.output(b.add(b.assert_(False, [4.0, 5.0], summarize=1), 1.0))
    path = nnkiln.compile(b, tmp_path / "model.so")
    with nnkiln.load(path) as network, pytest.raises(nnkiln.Error, match=r"starts with 4$"):
        network.run([])


def test_the_condition_is_one_value(tmp_path):
    b = nnkiln.Builder()
    b.output(b.assert_(b.input("flags", "bool", [-1]), [1]))
    with pytest.raises(nnkiln.Error, match=r"input condition is .* must hold one"):
        run(b, [np.ones(2, "bool")], tmp_path)
